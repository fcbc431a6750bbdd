"""Stored bytes: counting them, limiting them, and letting them expire."""

import io
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest
from sqlalchemy import update

from benchmarks.service.requests import Api
from evoprune.service.settings import Settings
from evoprune.service.storage import tables
from evoprune.service.storage.expiry import expire
from evoprune.service.storage.rows import QuotaError
from evoprune.service.storage.snapshots import Snapshot
from evoprune.service.storage.store import Stored
from tests.service.support import SPEC, on_both_backends, remote, script, spec_with
from tests.support import assert_problem, eventually

DAY = 86400


def add(backends, name="file", owner="local"):
    return backends.files(owner).add(name, io.BytesIO(b"12345")).id


def let_days_pass(backends, days):
    with backends.engine.begin() as connection:
        connection.execute(update(tables.jobs).values(changed_at=tables.jobs.c.changed_at - days * DAY))
        connection.execute(update(tables.files).values(used_at=tables.files.c.used_at - days * DAY))


def left(backends):
    expire(backends)
    return {each.name for kind in (backends.jobs, backends.files) for each in kind("local").page(None, 99).data}


@on_both_backends
def test_the_bytes_counted_are_those_in_the_store(serving, backends, uploaded, notes):
    def are_equal():
        backends.orphans.collect()
        return http.get("/v1/usage").json()["stored_bytes"] == sum(backends.store.sizes().values()) > 0

    with serving(retry_seconds=0.01) as http:
        api, spec = Api(http), uploaded(http)
        failed = api.submit(**spec | script("save wait lost", "save bad-input"))
        eventually(lambda: http.get(f"/v1/jobs/{failed}").json()["has_snapshot"])
        backends.store.put(f"jobs/{failed}/snapshot/1-never-named.safetensors", io.BytesIO(b"cut off"))
        (notes / "go").touch()
        assert api.wait(failed)["stored_bytes"] == len("weights 1weights 2")
        succeeded = api.wait(api.submit(**spec | script("save"), seed=1))["id"]
        eventually(are_equal, seconds=10)
        assert remote(http, "delete", failed, succeeded, spec["data"]).exit_code == 0
        assert are_equal() and spec["data"] not in remote(http, "files").stdout
        assert "weights.safetensors" in remote(http, "files").stdout


def test_an_upload_over_the_quota_is_refused_before_it_starts(serving, job):
    with serving(devices=(), max_stored_bytes=1000) as http:
        kept = http.post("/v1/files", content=bytes(600)).json()["id"]
        with socket.create_connection(("127.0.0.1", http.base_url.port)) as raw:
            raw.sendall(b"POST /v1/files HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 401\r\n\r\n")
            assert raw.recv(12) == b"HTTP/1.1 413"
        undeclared = http.post("/v1/files", content=iter([bytes(300)] * 2))
        assert_problem(undeclared, 413, "your limit is 1,000")
        assert undeclared.json()["code"] == "quota"
        refused = remote(http, "submit", *(f"--{name}={job[name]}" for name in ("model", "weights", "data", "budget")))
        assert (refused.exit_code, "Uploading" in refused.stderr, "1,000" in refused.stderr) == (2, False, True)
        assert "stores 600 bytes of 1" in remote(http, "usage").stdout
        assert http.post("/v1/files", content=bytes(400)).is_success
        http.delete(f"/v1/files/{kept}")
        assert http.post("/v1/files", content=bytes(600)).is_success


def test_an_upload_holds_its_bytes_until_it_breaks_off(serving):
    with serving(devices=(), max_stored_bytes=1000) as http:
        with socket.create_connection(("127.0.0.1", http.base_url.port)) as raw:
            raw.sendall(b"POST /v1/files HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 900\r\n\r\nhalf")
            eventually(lambda: "900 more being uploaded" in http.get("/v1/files/room?size_bytes=200").text)
        eventually(lambda: http.get("/v1/files/room?size_bytes=1000").is_success)


def test_an_upload_keeps_its_reservation_when_a_result_takes_the_room(backends, jobs, queue, scheduler):
    owners = backends.owners
    owners.set_limits("local", max_stored_bytes=10)
    jobs.submit(SPEC, [])
    owners.reserve("local", "upload", 5)
    queue.save_snapshot(scheduler().claim_job().claim, Snapshot(1, "{}", {"a": Stored("key", 9, "hash")}), True)
    owners.reserve("local", "upload", 5)
    with pytest.raises(QuotaError):
        owners.reserve("local", "upload", 6)
    assert backends.files("local").add("file", io.BytesIO(b"12345"), "upload").size_bytes == 5


@on_both_backends
def test_uploads_that_race_never_pass_the_quota_together(backends):
    limited = replace(backends, settings=Settings(max_stored_bytes=23))

    def upload(_):
        with suppress(QuotaError):
            return add(limited)

    with ThreadPoolExecutor(6) as threads:
        assert sum(map(bool, threads.map(upload, range(12)))) == 4
    assert sum(backends.store.sizes().values()) == backends.owners.usage("local").stored_bytes == 20
    assert add(limited, owner="other")


def test_a_result_is_kept_over_the_quota_but_no_new_job_starts(serving, backends, uploaded, notes):
    with serving() as http:
        api, spec = Api(http), uploaded(http)
        backends.owners.set_limits("local", max_stored_bytes=backends.owners.usage("local").stored_bytes)
        # The second may start while the first one's result is being stored.
        first, _, last = (api.submit(**spec | script(steps)) for steps in ("wait", "bad-input", ""))
        (notes / "go").touch()
        assert api.wait(first)["artifacts"]
        assert http.get(f"/v1/jobs/{last}").json()["waiting_for"].startswith("room, since you store")
        assert_problem(http.post("/v1/jobs", json=spec), 413, "your limit is")
        http.delete(f"/v1/jobs/{first}")
        assert api.wait(last)["status"] == "succeeded"


@on_both_backends
def test_over_the_quota_a_job_that_has_begun_passes_those_that_may_not_start(backends, jobs, queue, scheduler):
    add(backends)
    leases, begun = scheduler(), jobs.submit(spec_with(workers=1), []).id
    queue.hand_back(leases.claim_job().claim)
    new = [jobs.submit(spec_with(priority=each), []).id for each in (1, -1)]
    backends.owners.set_limits("local", max_stored_bytes=4)
    leases.renew([])
    assert [jobs.get(each).place for each in (begun, *new)] == [1, None, None]
    assert all(jobs.get(each).waiting_for.startswith("room") for each in new)
    assert leases.claim_job().claim.job_id == begun


@on_both_backends
def test_only_what_is_old_unpinned_and_not_needed_expires(backends, jobs):
    files = {name: add(backends, name) for name in ("loose", "pinned", "reused", "queued's", "kept's", "ended's")}
    ids = {name: jobs.submit(spec_with(name=name), [files[f"{name}'s"]]).id for name in ("queued", "kept", "ended")}
    for name in ("kept", "ended"):
        jobs.cancel(ids[name])
    jobs.change(ids["kept"], pinned=True)
    backends.files("local").pin(files["pinned"], True)
    let_days_pass(backends, 1000)
    assert len(left(backends)) == 9 and jobs.get(ids["ended"]).expires_at is None  # It is off by default.

    expiring = replace(backends, settings=Settings(expire_days=30))
    assert [each.name for each in expiring.files("local").page(None, 9).data if each.expires_at] == ["reused", "loose"]
    assert [each.name for each in expiring.jobs("local").page(None, 9).data if each.expires_at] == ["ended"]
    backends.files("local").pin(files["reused"], False)
    assert left(expiring) == {"pinned", "reused", "queued", "queued's", "kept", "kept's"}
    jobs.change(ids["kept"], pinned=False)
    let_days_pass(backends, 29)
    assert len(left(expiring)) == 6
    let_days_pass(backends, 2)
    assert left(expiring) == {"pinned", "queued", "queued's"}
    assert sum(backends.store.sizes().values()) == backends.owners.usage("local").stored_bytes == 10


@pytest.mark.parametrize("use", ["found by its content", "its job is deleted"])
def test_a_file_that_is_about_to_be_used_again_does_not_expire(backends, jobs, use):
    files, file_id = backends.files("local"), add(backends)
    job = jobs.cancel(jobs.submit(SPEC, [file_id] if use == "its job is deleted" else []).id)
    let_days_pass(backends, 31)
    if use == "its job is deleted":
        jobs.delete(job.id)
    else:
        files.page(None, 1, sha256=files.get(file_id).sha256)
    assert left(replace(backends, settings=Settings(expire_days=30))) == {"file"}


def test_a_running_server_expires_what_is_not_pinned(serving):
    with serving(expire_days=1.5 / DAY) as http:
        pinned, loose = (http.post("/v1/files", content=b"1").json()["id"] for _ in range(2))
        assert remote(http, "pin", pinned).exit_code == 0
        eventually(lambda: http.get(f"/v1/files/{loose}").status_code == 404)
        assert "(pinned)" in remote(http, "files").stdout
