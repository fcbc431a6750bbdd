"""Devices, and what becomes of a job when something goes wrong."""

import re
import signal
import time

import httpx
import psutil
import pytest

import evoprune
from benchmarks.service.requests import Api
from evoprune import JobSpec, SpecError
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.runtime.snapshots import Snapshots, read_snapshot
from evoprune.service.server import Server
from evoprune.service.settings import Settings
from evoprune.service.storage.store import Store, StoreError
from evoprune.workers.launch import launch
from tests.service.support import job_processes, on_both_backends, remote, script, started
from tests.support import alive, assert_problem, eventually, quick, rates, troubled

SOON = {"retry_seconds": 0.01}


def get(http, job_id):
    return http.get(f"/v1/jobs/{job_id}").json()


def ended(http, spec):
    return Api(http).wait(Api(http).submit(**spec))


def resumed(http, job):
    http.post(f"/v1/jobs/{job['id']}/resume").raise_for_status()
    return Api(http).wait(job["id"])


@on_both_backends
def test_a_job_waits_for_the_devices_until_the_one_that_holds_them_is_cancelled(serving, backends, uploaded, notes):
    with serving(devices=["cpu", "cpu"], fresh=True) as http:
        client, spec = Api(http), uploaded(http, **script("save member wait"))
        stuck, waiting = client.submit(**spec), client.submit(**spec | script("raise"), workers=1, seed=1)
        eventually(lambda: (notes / "waiting").exists() and get(http, stuck)["has_snapshot"])
        processes = job_processes()
        assert (get(http, stuck)["status"], len(processes)) == ("running", 2)
        assert get(http, waiting)["message"] == "Waiting for 1 device, with 0 of 2 free"
        devices = http.get("/v1/workers").json()["data"]
        assert [(each["status"], each["job_id"]) for each in devices] == [("busy", stuck)] * 2
        metrics = http.get("/metrics").text
        assert 'evoprune_jobs{status="queued"} 1.0' in metrics and 'evoprune_devices{status="busy"} 2.0' in metrics
        assert {http.delete(path).status_code for path in (f"/v1/jobs/{stuck}", f"/v1/files/{spec['data']}")} == {409}

        assert [http.post(f"/v1/jobs/{stuck}/cancel").json()["status"] for _ in range(2)] == ["cancelled"] * 2
        eventually(lambda: not any(map(alive, processes)), seconds=10)
        assert client.wait(waiting)["status"] == "failed"
        assert_problem(http.post(f"/v1/jobs/{stuck}/resume"), 409, "cancelled")
    assert (backends.store.keys("jobs"), list(backends.work.iterdir())) == ([], [])


@pytest.mark.parametrize(
    ("step", "attempts", "kind", "words"),
    [
        ("bad-input", 1, "bad-input", "matches no weight"),
        ("raise", 2, "failure", "KeyError: 'the flux capacitor'"),
        ("die", 3, "failure", "exited with code 7"),
        ("lost", 3, "failure", "A member was killed"),
        ("passing", 3, "failure", "The hub is busy"),
    ],
)
def test_how_often_a_job_is_tried_depends_on_its_error(serving, uploaded, step, attempts, kind, words):
    with serving(max_attempts=3, **SOON) as http:
        job = ended(http, uploaded(http, **script(step)))
    assert (job["status"], job["attempt"], job["error_kind"]) == ("failed", attempts, kind)
    assert words in job["error"]


def test_a_job_that_makes_no_progress_is_stopped(serving, uploaded):
    with serving(progress_seconds=0.3, max_attempts=2) as http:
        job = ended(http, uploaded(http, **script("wait")))
    assert (job["status"], job["attempt"], "no progress" in job["error"]) == ("failed", 2, True)


@on_both_backends
def test_a_job_that_gets_further_outlasts_any_number_of_passing_errors(serving, backends, uploaded, seen):
    with serving(max_attempts=2, **SOON) as http:
        job = ended(http, uploaded(http, **script("save passing", "save lost", "save passing", "")))
        eventually(lambda: not any("snapshot" in key for key in backends.store.keys("jobs")))
    assert (job["status"], job["attempt"], job["has_snapshot"]) == ("succeeded", 4, False)
    assert [seen(4)["snapshot"][f"{number}.safetensors"] for number in (1, 3)] == ["weights 1", "weights 3"]


@pytest.mark.parametrize(("method", "where"), [("read", "files/"), ("put", "/snapshot/"), ("put", "/report.json")])
def test_an_outage_of_the_store_is_waited_out(serving, uploaded, monkeypatch, method, where):
    """While inputs are fetched, a snapshot is saved, or the result is stored."""
    down, pings, works = [], [], getattr(Store, method)

    def fails_once(store, key, *arguments):
        if where in key and not down:
            down.append(True)
            raise StoreError("The object store failed.")
        return works(store, key, *arguments)

    def ping(_):
        pings.append(True)
        if len(pings) < 4:
            raise StoreError("The object store failed.")

    monkeypatch.setattr(Store, method, fails_once)
    monkeypatch.setattr(Store, "ping", ping)
    monkeypatch.setattr("evoprune.service.scheduler.loop._PAUSE_SECONDS", 0.01)
    with serving(max_attempts=2, **SOON) as http:
        spec = uploaded(http, **script("save"))
        first = Api(http).submit(**spec)
        eventually(lambda: pings, seconds=30)  # Any sooner, the second job could start before the store has failed.
        second = Api(http).submit(**spec)
        jobs = [Api(http).wait(each) for each in (first, second)]
    assert [(each["status"], each["attempt"]) for each in jobs] == [("succeeded", 2), ("succeeded", 1)]
    assert len(pings) >= 4  # No job was started until the store answered.


def test_a_job_past_the_memory_limit_goes_on_once_that_is_raised(serving, uploaded, seen):
    with serving(max_job_memory_bytes="150MB", fresh=True) as http:
        job = ended(http, uploaded(http, **script("save swell wait", "swell")))
        assert (job["status"], job["attempt"], job["has_snapshot"]) == ("failed", 1, True)
        assert "EVOPRUNE_MAX_JOB_MEMORY_BYTES" in job["error"]
        assert f"evoprune resume {job['id']}" in remote(http, "status", job["id"]).stderr
    with serving() as http:
        assert remote(http, "resume", job["id"], "--wait").exit_code == 0
        assert (get(http, job["id"])["error"], seen(2)["snapshot"]["1.safetensors"]) == (None, "weights 1")
        assert remote(http, "resume", job["id"]).exit_code == 2


@on_both_backends
def test_a_job_past_the_time_limit_gets_as_long_again(serving, uploaded, notes):
    with serving(max_job_seconds=99) as http, evoprune.Client(str(http.base_url)) as client:
        job = ended(http, uploaded(http, **script("save die", "wait")))  # Its snapshot is of second 100.
        assert (job["attempt"], job["has_snapshot"], "EVOPRUNE_MAX_JOB_SECONDS" in job["error"]) == (2, True, True)
        assert not client.resume(job["id"]).ended and not client.resume(job["id"]).ended
        (notes / "go").touch()
        done = client.wait(job["id"])
    assert (done.status, done.attempt) == ("succeeded", 3)


def test_a_job_whose_file_was_deleted_is_not_resumed(http, uploaded):
    job = ended(http, uploaded(http, **script("bad-input")))
    http.delete(f"/v1/files/{job['spec']['data']}")
    assert_problem(http.post(f"/v1/jobs/{job['id']}/resume"), 409, "data file")


@pytest.mark.parametrize(("pattern", "words"), [("files/{data}/content", "'valid.npz'"), ("jobs/*/snapshot/*", "snap")])
def test_what_changed_in_the_store_is_not_used(http, uploaded, notes, tmp_path, pattern, words):
    job = ended(http, uploaded(http, **script("save bad-input", "")))
    (stored,) = (tmp_path / "home/store").glob(pattern.format(**job["spec"]))
    content = stored.read_bytes()
    stored.write_bytes(content[::-1])
    error = resumed(http, job)["error"]
    assert (words in error, "SHA-256" in error, len(list(notes.iterdir()))) == (True, True, 1)
    stored.write_bytes(content)
    assert resumed(http, job)["status"] == "succeeded"


def test_a_real_job_that_is_killed_ends_as_an_unbroken_one_does(serving, uploaded, job, tmp_path):
    spec = job | troubled("slow", marker=str(tmp_path / "slow")) | {"generations": 20, "workers": 1, "distill_steps": 0}
    with serving(real=True) as http:
        job_id = Api(http).submit(**uploaded(http, **spec))

        def generations(attempt):
            events = http.get(f"/v1/jobs/{job_id}/events").json()["data"]
            return [each["generation"] for each in events if each["generation"] and each["attempt"] == attempt]

        eventually(lambda: len(generations(1)) > 7)
        job_processes()[0].kill()
        (tmp_path / "slow.go").touch()
        done = Api(http).wait(job_id)
        assert (done["status"], done["attempt"], generations(2)[0] > 1) == ("succeeded", 2, True)
    assert rates(done["report"]) == rates(quick(**spec, confidence=0.9).report)


@pytest.mark.parametrize("places", ["postgresql and s3"], indirect=True)
def test_a_killed_server_leaves_no_process_and_its_job_goes_on(serving, uploaded, notes, seen, tmp_path):
    with (
        started("serve", "--home", tmp_path / "home", "--port", "0", "--allow-code") as (server, line),
        httpx.Client(base_url=re.search(r"http://\S+", line)[0], trust_env=False) as http,
    ):
        job_id = Api(http).submit(**uploaded(http, **script("save member wait", "")))
        eventually(lambda: (notes / "waiting").exists() and get(http, job_id)["has_snapshot"])
        processes = job_processes(server.pid)
        assert not any("libtorch" in each.path for each in psutil.Process(server.pid).memory_maps())
        server.kill()
        eventually(lambda: not any(map(alive, processes)), seconds=10)
    with serving() as http:
        done = Api(http).wait(job_id)
    assert (done["status"], done["attempt"], seen(2)["snapshot"]["1.safetensors"]) == ("succeeded", 2, "weights 1")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGSTOP])
def test_a_stopped_or_frozen_schedulers_job_frees_its_device_and_goes_on(serving, uploaded, notes, tmp_path, ending):
    lease = {"EVOPRUNE_LEASE_SECONDS": "2" if ending == signal.SIGSTOP else "600"}
    with (
        started("scheduler", "--allow-code", "--home", tmp_path / "home", **lease) as (scheduler, _),
        serving(devices=()) as http,
    ):
        job_id = Api(http).submit(**uploaded(http, **script("wait"), workers=1))
        eventually((notes / "waiting").exists)
        (process,) = job_processes(scheduler.pid)
        scheduler.send_signal(ending)
        eventually(lambda: not alive(process), seconds=20)
        if ending == signal.SIGTERM:
            assert (scheduler.wait(30), get(http, job_id)["status"]) == (0, "queued")
        else:
            scheduler.send_signal(signal.SIGCONT)
            scheduler.terminate()
            scheduler.wait(30)
    (notes / "go").touch()
    with serving() as http:
        assert Api(http).wait(job_id)["status"] == "succeeded"


def test_a_port_that_is_taken_is_named(http, tmp_path):
    with (
        pytest.raises(SpecError, match="cannot listen"),
        Server(tmp_path / "b", "127.0.0.1", http.base_url.port, False, Settings()),
    ):
        pass


def test_a_real_job_that_always_raises_does_not_pass_for_getting_further(job, tmp_path, monkeypatch):
    """Otherwise the scheduler would try it for ever."""
    monkeypatch.setattr("evoprune.pruning.runtime.snapshots._PERIOD_SECONDS", 0)

    def fail_at_the_end(event):
        if event.phase == "export":
            raise KeyError

    advances, inputs = [], Inputs(JobSpec(**job | {"distill_steps": 0}))
    for _ in range(3):
        with pytest.raises((KeyError, evoprune.JobError)):
            launch(inputs, ["cpu"], tmp_path, fail_at_the_end, time.time(), True, Snapshots(tmp_path / "snapshot"))
        advances.append(read_snapshot(tmp_path / "snapshot").advances)
    assert advances[0] == advances[1] == advances[2] > 0
