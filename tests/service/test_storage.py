from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import create_engine, inspect

from evoprune import JobSpec, SpecError
from pruning.events import Event
from service.storage.database import open_database
from service.storage.jobs import Jobs
from service.storage.queue import MOST_CRASHES, ClaimLostError, Queue
from service.storage.store import Store
from service.storage.tables import metadata

SPEC = JobSpec(model="builtin:mlp", data="file_0", target="2x")


@pytest.fixture
def engine(tmp_path):
    engine = open_database(tmp_path / "odd %name?.db")
    yield engine
    engine.dispose()


@pytest.fixture
def jobs(engine, tmp_path):
    return Jobs(engine, Store(tmp_path / "store"))


@pytest.fixture
def queue(engine):
    return Queue(engine)


def test_the_migrations_give_the_tables(engine):
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
    metadata.create_all(direct := create_engine("sqlite://"))
    assert inspect(engine).get_check_constraints("jobs") == inspect(direct).get_check_constraints("jobs")


def test_a_newer_or_damaged_database_is_refused(engine, tmp_path):
    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(SpecError, match="newer evoprune"):
        open_database(tmp_path / "odd %name?.db")
    (tmp_path / "junk.db").write_text("not a database" * 100)
    with pytest.raises(SpecError, match="does not open"):
        open_database(tmp_path / "junk.db")


def test_each_job_is_claimed_once_and_in_order(jobs, queue):
    submitted = [jobs.submit(SPEC, []).id for _ in range(40)]

    def claim_all(_):
        claimed = []
        while head := queue.head():
            claimed += [claim.job_id] if (claim := queue.claim(head[0])) else []
        return claimed

    with ThreadPoolExecutor(4) as threads:
        claims = list(threads.map(claim_all, range(4)))
    assert sorted(job_id for each in claims for job_id in each) == sorted(submitted)
    assert all(each == sorted(each, key=submitted.index) for each in claims)


def test_an_earlier_attempt_cannot_overwrite_a_later_one(jobs, queue):
    job_id = jobs.submit(SPEC, []).id
    stale = queue.claim(job_id)
    queue.recover()
    current = queue.claim(job_id)
    with pytest.raises(ClaimLostError):
        queue.record(stale, Event("search", "phase", "stale"))
    with pytest.raises(ClaimLostError):
        queue.finish(stale, "stale", {"verdict": "unchanged"}, {})
    queue.finish(current, "done", {"verdict": "verified"}, {})
    assert jobs.get(job_id).report == {"verdict": "verified"}
    assert jobs.events(job_id, 0, 10).data == []


def test_a_job_that_keeps_killing_the_server_fails(jobs, queue):
    job_id = jobs.submit(SPEC, []).id
    for _ in range(MOST_CRASHES):
        assert queue.claim(job_id)
        queue.recover()
    assert jobs.get(job_id).status == "failed"
