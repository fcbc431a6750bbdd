import errno
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import inspect, select, text, update

from evoprune import JobSpec, SpecError
from evoprune.pruning.runtime.events import Event
from evoprune.service.scheduler.job_process import read_spec
from evoprune.service.settings import Settings
from evoprune.service.storage import store as store_module
from evoprune.service.storage.backends import backends_at
from evoprune.service.storage.database import VERSION_TABLE, open_database
from evoprune.service.storage.leases import Leases
from evoprune.service.storage.orphans import note_orphan
from evoprune.service.storage.queue import ClaimLostError
from evoprune.service.storage.snapshots import Snapshot, snapshot_prefix
from evoprune.service.storage.store import DiskFullError, Store
from evoprune.service.storage.tables import grants, metadata, orphans
from evoprune.service.storage.tables import jobs as job_rows
from tests.service.support import GPUS, SPEC, on_both_backends, spec_with


@pytest.fixture
def place(places, tmp_path):
    return os.environ.get("EVOPRUNE_DATABASE_URL") or tmp_path / "odd %name?.db"


def claimed(leases):
    """The next job, whose devices are free again at once."""
    claim = leases.claim_job().claim
    leases.release(claim)
    return claim


def expire(backends):
    with backends.engine.begin() as connection:
        for table in (job_rows, grants):
            connection.execute(update(table).values(lease_ends=table.c.lease_ends - 3600))


@on_both_backends
def test_processes_that_start_together_migrate_once_to_the_models_tables(place):
    with ThreadPoolExecutor(3) as threads:
        engine, *others = threads.map(open_database, [place] * 3)
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, metadata) == []
    checks = sorted(each["name"] for each in inspect(engine).get_check_constraints("jobs"))
    assert checks == ["ck_jobs_error", "ck_jobs_report", "ck_jobs_status"]
    for each in (engine, *others):
        each.dispose()


@on_both_backends
def test_a_newer_damaged_or_absent_database_is_refused(place, tmp_path):
    with (engine := open_database(place)).begin() as connection:
        connection.exec_driver_sql("UPDATE evoprune_version SET version_num = '9999'")
    engine.dispose()
    with pytest.raises(SpecError, match="newer evoprune"):
        open_database(place)
    (tmp_path / "junk.db").write_text("not a database" * 100)
    for bad in (tmp_path / "junk.db", f"postgresql://me:hunter2@/none?host={tmp_path}"):
        with pytest.raises(SpecError, match="does not open") as raised:
            open_database(bad)
        assert "hunter2" not in str(raised.value)
    with pytest.raises(SpecError, match="postgresql://"):
        open_database("mysql://db")
    with pytest.raises(SpecError, match="s3://"):
        Store("ftp://store")


def test_a_home_of_the_first_revision_opens_whole_and_its_running_job_goes_on(places, tmp_path):
    (tmp_path / "store/jobs/job_1/1").mkdir(parents=True)
    (tmp_path / "store/jobs/job_1/1/load.py").write_text("old")
    job = (
        "INSERT INTO jobs (id, idempotency_key, name, spec, status, message, progress, attempt, crashes, report) "
        "VALUES (:id, :id, 'n', :spec, :status, 'm', '{}', 1, 0, :report)"
    )
    with (old := open_database(tmp_path / "evoprune.db", "0001")).begin() as connection:
        spec = SPEC.spec.model_dump_json(exclude_defaults=True)
        connection.execute(text(job), {"id": "job_1", "spec": spec, "status": "succeeded", "report": '{"format": 1}'})
        connection.execute(text(job), {"id": "job_2", "spec": spec, "status": "running", "report": None})
        for statement in (
            "files (id, name, size_bytes, sha256) VALUES ('file_0', 'f', 1, 'h')",
            "job_files VALUES ('job_2', 'file_0')",
            "artifacts VALUES ('job_1', 'load.py', 'jobs/job_1/1/load.py', 3, 'h')",
            "events (job_id, attempt, phase, kind, message, data) VALUES ('job_1', 1, 'check', 'phase', 'e', '{}')",
        ):
            connection.exec_driver_sql(f"INSERT INTO {statement}")
    old.dispose()
    with backends_at(tmp_path, Settings()) as backends:
        jobs = backends.jobs("local")
        assert (jobs.get("job_1").report, jobs.events("job_1", 0, 9).data[0].message) == ({"format": 1}, "e")
        assert list(backends.store.read(jobs.artifact("job_1", "load.py").key, 0, 3)) == [b"old"]
        assert (backends.files("local").get("file_0").name, jobs.submit(SPEC, [], "job_1").id) == ("f", "job_1")
        Leases(backends.engine, backends.settings, "new", GPUS).recover()
        assert jobs.get("job_2").status == "queued"
        assert JobSpec(**Leases(backends.engine, backends.settings, "new", GPUS).claim_job().claim.spec) == SPEC.spec
        assert backends.owners.usage("local").stored_bytes == 4


@on_both_backends
def test_a_database_of_release_0_1_0_keeps_its_owners_bytes_and_queue(place, tmp_path):
    place = place if isinstance(place, str) else tmp_path / "evoprune.db"
    job = (
        "INSERT INTO jobs (id, owner, name, spec, status, message, progress, attempt, crashes) "
        "VALUES (:id, :owner, 'Übung', :spec, 'queued', 'm', '{}', 1, 0)"
    )
    spec = spec_with(workers=1, model_args={"padding": "\0"}).spec.model_dump_json(exclude_defaults=True)
    stored = json.dumps({"a.safetensors": {"key": "k", "size_bytes": 20, "sha256": "h"}})
    with (old := open_database(place, "0002")).begin() as connection:
        connection.execute(text(job), [{"id": f"job_{name}", "owner": name, "spec": spec} for name in ("ann", "bob")])
        connection.execute(text("INSERT INTO snapshots VALUES ('job_ann', 1, '{}', :files)"), {"files": stored})
        file = "INSERT INTO files (id, owner, name, size_bytes, sha256) VALUES ('f', 'ann', '', 1, '')"
        connection.execute(text(file))
        connection.execute(text("ALTER TABLE evoprune_version RENAME TO alembic_version"))
        if connection.dialect.name == "postgresql":  # There an index's name is the whole schema's.
            connection.execute(text("ALTER INDEX evoprune_version_pkc RENAME TO alembic_version_pkc"))
    old.dispose()
    with backends_at(tmp_path, Settings(expire_days=1)) as backends:
        assert [backends.owners.usage(name).stored_bytes for name in backends.owners.names()] == [21, 0]
        assert backends.jobs("ann").page(None, 9, search="üBUNG").data[0].has_snapshot
        assert backends.files("ann").get("f").expires_at > datetime.now(UTC)
        leases = Leases(backends.engine, backends.settings, "new", GPUS)
        assert [each.devices for each in iter(leases.claim_job, None)] == [["cuda:0"], ["cuda:1"]]
        backends.jobs("ann").cancel("job_ann")
        assert backends.owners.usage("ann").stored_bytes == 1


@pytest.mark.parametrize("state", [{"format": 1, "job": {"seconds": 7}}, {"format": 2, "seconds": 7}])
def test_the_time_used_is_read_from_either_format_of_snapshot(state):
    assert Snapshot(1, json.dumps(state), {}).seconds == 7


@on_both_backends
def test_each_job_is_claimed_once_and_in_order(jobs, scheduler):
    submitted = [jobs.submit(spec_with(workers=1), []).id for _ in range(40)]

    def claim_all(name):
        leases, claimed = scheduler(name, {f"{name}{n}": f"cuda:{n}" for n in range(40)}), []
        while grant := leases.claim_job():
            claimed.append(grant.claim.job_id)
        return claimed

    with ThreadPoolExecutor(4) as threads:
        claims = list(threads.map(claim_all, "abcd"))
    assert sorted(job_id for each in claims for job_id in each) == sorted(submitted)
    assert all(each == sorted(each, key=submitted.index) for each in claims)


@on_both_backends
def test_no_device_is_granted_twice_and_a_waiting_job_says_why(jobs, scheduler):
    first, second, third = (jobs.submit(spec_with(workers=n), []).id for n in (1, 2, 1))
    assert "none is running" in jobs.get(first).message
    assert abs(jobs.get(first).created_at - datetime.now(UTC)) < timedelta(minutes=5)
    one, other = scheduler("one"), scheduler("other")
    one.renew([])
    claim = one.claim_job().claim
    assert other.claim_job() is None
    assert jobs.get(second).waiting_for == "2 devices, with 1 of 2 free"
    assert jobs.get(third).message.startswith("Waiting for 1 earlier job")
    jobs.cancel(first)
    assert other.claim_job() is None  # Its processes have not ended yet.
    one.release(claim)
    assert other.claim_job().devices == ["cuda:0", "cuda:1"]


@on_both_backends
def test_a_stalled_scheduler_cannot_overwrite_its_replacement(backends, jobs, queue, scheduler):
    job_id, first, second = jobs.submit(SPEC, []).id, scheduler("first"), scheduler("second")
    stalled = first.claim_job().claim
    second.recover()
    assert (first.renew([(job_id, 1)]), second.claim_job()) == ({(job_id, 1)}, None)
    expire(backends)
    second.recover()
    replacement = second.claim_job().claim
    first.release(stalled)
    assert (first.renew([(job_id, 1)]), backends.owners.usage("local").devices) == (set(), 2)
    for write in (
        lambda: queue.record(stalled, Event("search", "phase", "stale"), {}),
        lambda: queue.save_snapshot(stalled, Snapshot(1, "{}", {}), True),
        lambda: queue.retry(stalled, "stale"),
        lambda: queue.finish(stalled, "stale", {}, {"verdict": "unchanged"}, {}),
    ):
        with pytest.raises(ClaimLostError):
            write()
    queue.record(replacement, Event("search", "phase", "odd \0 \ud800"), {})
    queue.finish(replacement, "done", {}, {"verdict": "verified"}, {})
    assert jobs.get(job_id).report == {"verdict": "verified"}
    assert [each.attempt for each in jobs.events(job_id, 0, 10).data] == [1, 2, 2]
    assert [(each.number, each.devices) for each in jobs.attempts(job_id)] == [(1, [*GPUS]), (2, [*GPUS])]


@on_both_backends
def test_attempts_are_capped_unless_they_get_further(backends, jobs, queue, scheduler):
    job_id, leases, most = jobs.submit(SPEC, []).id, scheduler("s"), backends.settings.max_attempts
    for attempt in range(2 * most - 1):
        claim = claimed(leases)
        stored = backends.store.put(f"{snapshot_prefix(job_id)}/{attempt}", io.BytesIO(b"weights"))
        queue.save_snapshot(claim, Snapshot(1, json.dumps({}), {"0": stored}), further=attempt < most)
        assert queue.snapshot(claim).files == {"0": stored}
        queue.retry(claim, "It died.")
    backends.orphans.collect()
    assert (jobs.get(job_id).status, jobs.get(job_id).has_snapshot) == ("failed", True)
    assert stored.key in backends.store.keys("jobs")
    jobs.delete(job_id)
    assert backends.store.keys() == []


@on_both_backends
def test_a_job_pauses_after_a_passing_error_and_others_go_first(backends, jobs, queue, scheduler):
    first, second, leases = jobs.submit(SPEC, []).id, jobs.submit(SPEC, []).id, scheduler("s")
    leases.renew([])
    for seconds in (5, 15, 45, 135, 300, 300):
        queue.retry(claimed(leases), "The hub is busy.", pause=True)
        other = claimed(leases)
        assert other.job_id == second
        queue.hand_back(other)
        assert seconds - 3 < int(jobs.get(first).waiting_for.split()[-2]) <= seconds
        with backends.engine.begin() as connection:
            connection.execute(update(job_rows).values(not_before=0))


@on_both_backends
def test_a_job_keeps_the_defaults_of_its_submission(backends, jobs, scheduler):
    job = jobs.submit(SPEC, [])
    assert job.resolved_spec.keys() == JobSpec.model_fields.keys() and "search" not in job.spec
    with backends.engine.begin() as connection:  # as if a release with another default had taken it
        connection.execute(update(job_rows).values(resolved_spec=job.resolved_spec | {"search": "rules"}))
    claim = claimed(scheduler())
    spec = read_spec({"spec": claim.spec, "given_fields": claim.given_fields})
    assert (spec.search, spec.model_fields_set) == ("rules", {"model", "data", "target"})


@on_both_backends
def test_a_search_ignores_case_in_any_script_and_finds_no_short_word_in_an_id(jobs):
    names = {name: jobs.submit(spec_with(name=name), []).id for name in ("Übung", "ΟΔΟΣ", "Straße 100%", "other")}
    searches = {"übung": "Übung", "οδος": "ΟΔΟΣ", "STRASSE": "Straße 100%", "%": "Straße 100%", "b": "Übung"}
    for search, name in (searches | {names["other"][6:14].upper(): "other"}).items():
        assert [each.name for each in jobs.page(None, 9, search=search).data] == [name]


@on_both_backends
def test_only_what_a_crash_left_behind_is_collected(backends):
    kept = backends.files("local").add("kept", io.BytesIO(b"a"))
    with backends.engine.begin() as connection:
        note_orphan(connection, "jobs/job_1/1", 3600)
    for key in ("jobs/job_1/1/half", "jobs/job_1/10/whole", "someone/else"):
        backends.store.put(key, io.BytesIO(b"a"))
    backends.orphans.collect()
    assert len(backends.store.keys()) == 4
    with backends.engine.begin() as connection:
        connection.execute(update(orphans).values(due=0))
    backends.orphans.collect()
    assert sorted(backends.store.keys()) == [f"files/{kept.id}/content", "jobs/job_1/10/whole", "someone/else"]
    with backends.engine.connect() as connection:
        assert connection.execute(select(orphans)).all() == []


def test_a_full_disk_leaves_nothing(backends, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store_module, "_sync", full)
    with pytest.raises(DiskFullError):
        backends.files("local").add("large", io.BytesIO(b"abc"))
    assert (backends.store.keys(), backends.files("local").page(None, 9).data) == ([], [])
