import re
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from evoprune import SpecError
from service.client import Client
from service.server import Server
from tests.support import COMMAND, MODELS, alive, eventually


def troubled(trouble, **arguments):
    return {"model": f"{MODELS}:Troubled", "model_args": {"trouble": trouble, **arguments}}


def status(http, job_id):
    return http.get(f"/v1/jobs/{job_id}").json()["status"]


def test_a_job_waits_for_the_device_until_the_one_that_holds_it_is_cancelled(http, uploaded, tmp_path):
    client, before = Client(http), set(psutil.Process().children(recursive=True))
    spec = uploaded(http, **troubled("hang", marker=str(tmp_path / "busy")))
    stuck, waiting = client.submit(**spec), client.submit(**uploaded(http, **troubled("raise")))
    eventually((tmp_path / "busy").exists)
    processes = set(psutil.Process().children(recursive=True)) - before
    assert (status(http, stuck), status(http, waiting), len(processes)) == ("running", "queued", 2)
    assert http.delete(f"/v1/jobs/{stuck}").status_code == 409
    assert http.delete(f"/v1/files/{spec['data']}").status_code == 409

    assert [http.post(f"/v1/jobs/{stuck}/cancel").json()["status"] for _ in range(2)] == ["cancelled"] * 2
    eventually(lambda: not any(map(alive, processes)), seconds=10)
    failed = client.wait(waiting)
    assert (failed["status"], failed["error_kind"]) == ("failed", "failure")
    assert "KeyError: 'the flux capacitor'" in failed["error"]
    assert status(http, stuck) == "cancelled"


def test_a_job_whose_process_dies_fails(http, uploaded, tmp_path):
    (tmp_path / "net.py").write_text("import os\nos._exit(7)")
    client = Client(http)
    assert "exited with code 7" in client.wait(client.submit(**uploaded(http, model=f"{tmp_path}/net.py:f")))["error"]


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_server_takes_its_processes_along_and_the_next_one_finishes_the_job(serving, uploaded, tmp_path, ending):
    arguments = ["serve", "--home", tmp_path / "home", "--port", "0", "--allow-code"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stderr.readline())[0]
            with httpx.Client(base_url=url, trust_env=False) as http:
                job_id = Client(http).submit(**uploaded(http, **troubled("hang", marker=str(tmp_path / "busy"))))
            eventually((tmp_path / "busy").exists)
            assert not any("libtorch" in each.path for each in psutil.Process(server.pid).memory_maps())
            processes = psutil.Process(server.pid).children(recursive=True)
            getattr(server, ending)()
            eventually(lambda: not any(map(alive, processes)), seconds=10)
            assert server.wait(30) == (0 if ending == "terminate" else -9)
        finally:
            server.kill()
    Path(tmp_path / "busy.go").touch()
    with serving() as http:
        done = Client(http).wait(job_id)
    assert (done["status"], done["attempt"]) == ("succeeded", 2)


def test_a_server_refuses_what_it_cannot_do_safely(http, tmp_path):
    with pytest.raises(SpecError, match="not a loopback address"):
        Server(tmp_path / "other", "0.0.0.0", 0, allow_code=False)
    with pytest.raises(SpecError, match="another server is using"), Server(tmp_path / "home", "127.0.0.1", 0, False):
        pass
    with (
        pytest.raises(SpecError, match="cannot listen"),
        Server(tmp_path / "b", "127.0.0.1", http.base_url.port, False),
    ):
        pass
