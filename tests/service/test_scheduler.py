import os
import re
import signal
import subprocess
import time
from contextlib import contextmanager

import httpx
import psutil
import pytest

from benchmarks.service.requests import Api
from evoprune import SpecError
from evoprune.service.server import Server
from evoprune.service.settings import Settings
from tests.support import COMMAND, alive, eventually, on_one_backend, quick, rates, troubled

TWO = ("cpu", "cpu")


def status(http, job_id):
    return http.get(f"/v1/jobs/{job_id}").json()["status"]


def job_processes(parent=None):
    children = psutil.Process(parent).children()
    return [each for each in children if alive(each) and "job_process" in " ".join(each.cmdline())]


@contextmanager
def started(*arguments, **variables):
    """Also the first line of its log."""
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True, env=os.environ | variables) as it:
        try:
            yield it, next(line for line in it.stderr if "Serving on" in line or "Scheduling on" in line)
        finally:
            it.kill()


def test_a_job_waits_for_the_devices_until_the_one_that_holds_them_is_cancelled(serving, backends, uploaded, tmp_path):
    with serving(devices=TWO) as http:
        client, spec = Api(http), uploaded(http, **troubled("hang", marker=str(tmp_path / "busy")))
        stuck, waiting = client.submit(**spec), client.submit(**uploaded(http, **troubled("raise"), workers=1))
        eventually((tmp_path / "busy").exists)
        processes = [job := job_processes()[0], *job.children()]
        assert (status(http, stuck), len(processes)) == ("running", 3)
        assert http.get(f"/v1/jobs/{waiting}").json()["message"] == "Waiting for 1 device, with 0 of 2 free"
        assert [(each["status"], each["job_id"]) for each in http.get("/v1/workers").json()["data"]] == [
            ("busy", stuck)
        ] * 2
        metrics = http.get("/metrics").text
        assert 'evoprune_jobs{status="queued"} 1.0' in metrics and 'evoprune_devices{status="busy"} 2.0' in metrics
        assert (
            http.delete(f"/v1/jobs/{stuck}").status_code == http.delete(f"/v1/files/{spec['data']}").status_code == 409
        )

        assert [http.post(f"/v1/jobs/{stuck}/cancel").json()["status"] for _ in range(2)] == ["cancelled"] * 2
        eventually(lambda: not any(map(alive, processes)), seconds=10)
        failed = client.wait(waiting)
        assert (failed["status"], failed["error_kind"], failed["attempt"]) == ("failed", "failure", 2)
        assert "KeyError: 'the flux capacitor'" in failed["error"]
        assert status(http, stuck) == "cancelled"
    assert (backends.store.keys("jobs"), list(backends.work.iterdir())) == ([], [])


@on_one_backend
def test_a_job_whose_process_always_dies_fails(serving, uploaded, tmp_path):
    (tmp_path / "net.py").write_text("import os\nos._exit(7)")
    with serving(max_attempts=2) as http:
        job = Api(http).wait(Api(http).submit(**uploaded(http, model=f"{tmp_path}/net.py:f")))
    assert (job["attempt"], "exited with code 7" in job["error"]) == (2, True)


@pytest.mark.parametrize("places", ["postgresql and s3"], indirect=True)
def test_a_job_goes_on_from_its_snapshot_whatever_is_killed(serving, backends, uploaded, job, tmp_path):
    """A member, the job's process and then the whole server, each time after a newer snapshot."""
    spec = job | troubled("slow", marker=str(tmp_path / "slow")) | {"generations": 120, "workers": 2}
    with (
        started("serve", "--home", tmp_path / "home", "--port", "0", "--allow-code") as (server, line),
        httpx.Client(base_url=re.search(r"http://\S+", line)[0], trust_env=False) as http,
    ):
        job_id = Api(http).submit(**uploaded(http, **spec))

        def generations(attempt):
            events = http.get(f"/v1/jobs/{job_id}/events").json()["data"]
            return [each["generation"] for each in events if each["generation"] and each["attempt"] == attempt]

        for attempt, part in enumerate(["member", "job", "server"], 1):
            eventually(lambda attempt=attempt: len(generations(attempt)) > 9)
            assert attempt == 1 or generations(attempt)[0] > generations(attempt - 1)[0]
            processes = [process := job_processes(server.pid)[0], *process.children()]
            assert not any("libtorch" in each.path for each in psutil.Process(server.pid).memory_maps())
            {"member": processes[-1], "job": process, "server": server}[part].kill()
            eventually(lambda processes=processes: not any(map(alive, processes)), seconds=10)
    (tmp_path / "slow.go").touch()
    with serving(devices=["cpu"]) as http:
        done = Api(http).wait(job_id)
    assert (done["status"], done["attempt"]) == ("succeeded", 4)
    assert rates(done["report"]) == rates(quick(**spec | {"workers": 1}).report)
    assert not any("snapshot" in key for key in backends.store.keys("jobs"))


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGSTOP])
def test_a_stopped_or_frozen_schedulers_job_frees_its_device_and_goes_on(serving, uploaded, tmp_path, ending):
    lease = {"EVOPRUNE_LEASE_SECONDS": "4" if ending == signal.SIGSTOP else "600"}
    with started("scheduler", "--home", tmp_path / "home", **lease) as (scheduler, _), serving(devices=()) as http:
        job_id = Api(http).submit(**uploaded(http, **troubled("hang", marker=str(tmp_path / "busy")), workers=1))
        eventually((tmp_path / "busy").exists)
        (process,) = job_processes(scheduler.pid)
        scheduler.send_signal(ending)
        eventually(lambda: not alive(process), seconds=20)
        if ending == signal.SIGTERM:
            assert (scheduler.wait(30), status(http, job_id)) == (0, "queued")
        else:
            scheduler.send_signal(signal.SIGCONT)
            scheduler.terminate()
            scheduler.wait(30)
    (tmp_path / "busy.go").touch()
    with serving() as http:
        assert Api(http).wait(job_id)["status"] == "succeeded"


@on_one_backend
def test_a_port_that_is_taken_is_named(http, tmp_path):
    with (
        pytest.raises(SpecError, match="cannot listen"),
        Server(tmp_path / "b", "127.0.0.1", http.base_url.port, False, Settings()),
    ):
        pass


@on_one_backend
def test_an_outage_of_the_store_does_not_use_up_the_queues_attempts(serving, uploaded, tmp_path):
    with serving(devices=()) as http:
        ids = [Api(http).submit(**uploaded(http)) for _ in range(2)]
    (files := tmp_path / "home/store/files").rename(tmp_path / "away")
    with serving() as http:
        eventually(lambda: "object store failed" in http.get(f"/v1/jobs/{ids[0]}").json()["message"])
        time.sleep(1)
        (tmp_path / "away").rename(files)
        ended = [Api(http).wait(each) for each in ids]
    assert [each["status"] for each in ended] == ["succeeded"] * 2 and ended[1]["attempt"] == 1
