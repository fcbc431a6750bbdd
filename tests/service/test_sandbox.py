"""What users' code can reach. Every file, process and socket that it tries here is the test's own."""

import json
import logging
import os
import socket
import subprocess
import sys
from dataclasses import asdict

import pytest

from benchmarks.service.requests import Api
from evoprune.pruning.models.cores import core_count
from evoprune.service.scheduler import landlock
from evoprune.service.scheduler.sandbox import Sandbox
from evoprune.service.storage.keys import Keys
from tests.service.support import HAS_LANDLOCK, bearer, script
from tests.service.test_checks import checked
from tests.support import eventually

needs_landlock = pytest.mark.skipif(not HAS_LANDLOCK, reason="The kernel has no Landlock.")
TRYING = """
import json, os, socket
from pathlib import Path

def allowed(tries):
    names = []
    for name, statement in tries.items():
        try:
            exec(statement)
        except PermissionError:
            continue
        names.append(name)
    return names
"""
MODEL = f"""{TRYING}
def net(tries):
    raise ValueError(f"allowed: {{allowed(tries)}}")
"""


def ended(http, spec):
    return Api(http).wait(Api(http).submit(**spec))


def log_in(http, backends, owner):
    http.headers.update(bearer(Keys(backends.engine).create(owner)[1]))


def write(path, text="secret"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def reading(path):
    return f"open({str(path)!r}, 'rb').close()"


@needs_landlock
def test_a_model_reaches_its_own_folder_and_nothing_of_the_servers(serving, backends, uploaded, tmp_path, monkeypatch):
    """The home and the operator's logins lie in a folder that the operator has opened."""
    monkeypatch.setenv("HOME", str(tmp_path / "operator"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "operator/hub"))
    closed = {
        "database": backends.home / "evoprune.db",
        "other job": write(backends.work / "other/job/job.json"),
        "other owner's cache": write(backends.code_cache("bob") / "model"),
        "aws": write(tmp_path / "operator/.aws/credentials"),
        "hub token": write(tmp_path / "operator/hub/token"),
        "environment": f"/proc/{os.getpid()}/environ",
    }
    tries = {name: reading(path) for name, path in closed.items()} | {
        "own folder": "Path('new').write_text(Path('job.json').read_text())",
        "own cache": "Path(os.environ['HF_HOME'], 'new').touch()",
        "opened": reading(write(tmp_path / "vocabulary.txt")),
        "write beside": f"open({str(tmp_path / 'vocabulary.txt')!r}, 'a')",
        "list home": f"os.listdir({str(backends.home)!r})",
        "empty other job": f"os.truncate({str(closed['other job'])!r}, 0)",
        "through a link": f"os.symlink({str(closed['aws'])!r}, 'link'); open('link')",
    }
    with (
        serving(real=True, sandbox_read=[tmp_path]) as http,
        socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX),
        socket.create_server(abstract := f"\0evoprune-test-{os.getpid()}", family=socket.AF_UNIX),
    ):
        by_abi = {
            "api": (landlock.PORTS_ABI, f"socket.create_connection(('127.0.0.1', {http.base_url.port}))"),
            "signal": (landlock.SCOPES_ABI, f"os.kill({os.getpid()}, 0)"),
            "abstract": (landlock.SCOPES_ABI, f"socket.socket(socket.AF_UNIX).connect({abstract!r})"),
            "socket": (landlock.SOCKETS_ABI, f"socket.socket(socket.AF_UNIX).connect({str(tmp_path / 's')!r})"),
        }
        tries |= {name: statement for name, (abi, statement) in by_abi.items() if landlock.abi_version() >= abi}
        log_in(http, backends, "ann")
        spec = uploaded(http, model=f"{write(tmp_path / 'net.py', MODEL)}:net")
        tries["store"] = reading(backends.home / f"store/files/{spec['data']}/content")
        spec["model_args"] = {"tries": tries}
        errors = [ended(http, spec)["error"], checked(http, spec)["error"]]
    assert all("allowed: ['own folder', 'own cache', 'opened']" in each for each in errors), errors


@needs_landlock
def test_a_model_that_reads_a_file_outside_is_told_the_way_out(serving, uploaded, tmp_path, monkeypatch):
    """It is an installed module, in a project that holds the server's home."""
    outside = write(tmp_path / "sizes.txt", "12")
    write(tmp_path / "ours/__init__.py", f"def net():\n    raise ValueError('got ' + open({str(outside)!r}).read())")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with serving(real=True) as http:
        job = ended(http, uploaded(http) | {"model": "ours:net"})
    assert all(words in job["error"] for words in ("sizes.txt", "runs in a sandbox", "EVOPRUNE_SANDBOX_READ"))
    with serving(real=True, sandbox_read=str(outside)) as http:
        http.post(f"/v1/jobs/{job['id']}/resume").raise_for_status()
        assert "got 12" in Api(http).wait(job["id"])["error"]


@needs_landlock
def test_code_has_as_many_cores_as_any_other_job(serving, uploaded):
    """They set the threads with which a result is timed and packed."""
    counts = "from evoprune.pruning.models.cores import core_count; raise SpecError(f'{core_count()} cores')"
    with serving(fresh=True) as http:
        assert ended(http, uploaded(http, model_args={"finally": counts}))["error"] == f"{core_count()} cores"


@needs_landlock
@pytest.mark.parametrize("home", ["elsewhere", "project/home", "project", "."])
def test_members_import_a_project_wherever_the_home_lies_and_read_nothing_beside_it(tmp_path, home):
    home, project = tmp_path / home, tmp_path / "project"
    for module in ("single.py", "package/__init__.py", "namespace/inner.py"):
        write(project / module, "")
    tries = {
        "imports": "import single, package, namespace.inner",
        "package data": reading(write(project / "package/sizes.txt")),
        "beside": reading(write(project / ".env")),
        "data": reading(write(project / "namespace/rows.csv")),
        "database": reading(write(home / "evoprune.db")),
        "list": f"os.listdir({str(write(home / 'store/file').parent)!r})",
        "team": "s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname())",
    }
    (folder := home / "work/job").mkdir(parents=True)
    private = [str(home / name) for name in ("", "store", "work", "evoprune.db")]
    with socket.create_server(("127.0.0.1", 0)) as api:
        if landlock.abi_version() >= landlock.PORTS_ABI:
            tries["api"] = f"socket.create_connection({api.getsockname()})"
        sandbox = Sandbox([], [], private, [], [api.getsockname()[1]], ["cpu", "cpu"])
        member = f"{TRYING}\nprint(json.dumps(allowed({tries!r})))"
        job = (
            "import os, sys; from evoprune.service.scheduler.sandbox import Sandbox; "
            f"Sandbox(**{asdict(sandbox)!r}).enter(); os.execv(sys.executable, [sys.executable, '-Pc', {member!r}])"
        )
        options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(project)}, "stdout": subprocess.PIPE}
        done = subprocess.run([sys.executable, "-Pc", job], check=True, **options)
    assert json.loads(done.stdout) == ["imports", "package data", "team"]


@needs_landlock
def test_code_gets_the_operators_login_only_without_keys_and_never_writes_a_trusted_cache(
    http, backends, uploaded, seen, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "operator"))
    monkeypatch.setenv("HF_TOKEN", "hf_of_the_operator")
    cached = write(tmp_path / "operator/hub/model")
    tries = {"read": reading(cached), "write": f"open({str(cached)!r}, 'a')"}
    report = {"model_args": {"finally": f"{TRYING}\nraise SpecError(str(allowed({tries!r})))"}}
    assert ended(http, uploaded(http, **report))["error"] == "['read']"  # The tests are offline.
    log_in(http, backends, "ann")
    assert ended(http, uploaded(http, **report))["error"] == "[]"
    ended(http, uploaded(http, model="builtin:mlp"))
    keyless, code, no_code = (seen(attempt)["environment"] for attempt in (1, 2, 3))
    assert (keyless["HF_TOKEN"], "HF_TOKEN" in code) == ("hf_of_the_operator", False)
    assert len({each["HF_HOME"] for each in (keyless, code, no_code)}) == 3


@pytest.mark.parametrize(("lacking", "words"), [("landlock", "Linux 6.2"), ("ray", "on Ray")])
def test_without_a_sandbox_code_runs_only_without_keys_or_by_a_setting(
    serving, backends, uploaded, monkeypatch, caplog, lacking, words
):
    devices = ["ray" if lacking == "ray" else "cpu"]  # A scripted job joins no cluster.
    if lacking == "landlock":
        monkeypatch.setattr(landlock, "abi_version", lambda: 0)
    caplog.set_level(logging.WARNING)
    with serving(devices=devices, sandbox=True) as http:
        assert "without a sandbox" in caplog.text and words in caplog.text
        assert ended(http, uploaded(http))["status"] == "succeeded"
        log_in(http, backends, "ann")
        job, key = ended(http, uploaded(http)), http.headers["Authorization"]
        assert (job["error_field"], words in job["error"], "SANDBOX=false" in job["error"]) == ("model", True, True)
        assert ended(http, uploaded(http, model="builtin:mlp"))["status"] == "succeeded"
    with serving(devices=devices, sandbox=True):
        assert "will be refused" in caplog.text
    with serving(devices=devices, sandbox=False) as http:
        http.headers["Authorization"] = key
        http.post(f"/v1/jobs/{job['id']}/resume").raise_for_status()
        assert Api(http).wait(job["id"])["status"] == "succeeded"


def test_a_scheduler_that_runs_no_code_names_the_way_out(serving, uploaded):
    with serving(devices=()) as http:
        job_id = Api(http).submit(**uploaded(http))
    with serving(allow_code=False) as http:
        assert "--allow-code, and then resume" in Api(http).wait(job_id)["error"]


def test_a_job_gets_only_the_listed_variables(serving, uploaded, seen, monkeypatch):
    given = ["CUDA_VISIBLE_DEVICES", "NCCL_DEBUG", "TEAM_SETTING"]
    withheld = ["EVOPRUNE_API_KEY", "PGPASSWORD", "AWS_SESSION_TOKEN", "RAY_AUTH_TOKEN", "ANY_OTHER_SECRET"]
    for name in given + withheld:
        monkeypatch.setenv(name, "")
    with serving(job_variables="SCRIPT_*, TEAM_*") as http:
        ended(http, uploaded(http, **script("")))
    assert [name for name in given + withheld if name in seen()["environment"]] == given


SAVED = "save(Path('snapshot'), 1); state = Path('snapshot/snapshot.json')"
TOLD = "channel.send(snapshot=True)"
MISDEEDS = {
    "os.remove('artifacts/load.py'); os.symlink(SECRET, 'artifacts/load.py')": "load.py cannot be used: it is a link",
    "os.symlink(Path(SECRET).parent, 'artifacts/model/more')": "more cannot be used: it is a link",
    "os.rename('artifacts', 'moved'); os.symlink('moved', 'artifacts')": "in place of a folder",
    "os.mkfifo('artifacts/model.onnx')": "no plain file",
    "os.remove('artifacts/report.html')": "report.html cannot be used: it is missing",
    "Path('artifacts/model/a\\nb').touch()": "its name",
    "os.truncate('artifacts/load.py', 1 << 40)": "EVOPRUNE_MAX_RESULT_BYTES",
    "os.truncate('artifacts/report.json', 1 << 30)": "EVOPRUNE_MAX_REPORT_BYTES",
    "Path('artifacts/report.json').write_text('{')": "report.json cannot be used",
    "Path('artifacts/report.json').write_text('[]')": "report.json cannot be used",
    f"{SAVED}; state.write_text(state.read_text().replace('1.safe', '../1.safe')); {TOLD}": "snapshot.json cannot",
    f"{SAVED}; os.remove('snapshot/1.safetensors'); os.symlink(SECRET, 'snapshot/1.safetensors'); {TOLD}": "a link",
    f"{SAVED}; os.truncate('snapshot/1.safetensors', 1 << 40); {TOLD}": "EVOPRUNE_MAX_RESULT_BYTES",
    "channel._file.write('no JSON\\n')": "message cannot be used",
    "channel._file.write('x' * (5 << 20))": "message cannot be used: it has over",
    "channel.send(event={'phase': 'search', 'kind': 'generation', 'message': ''})": "message cannot be used",
}


def test_what_a_job_leaves_or_says_is_not_trusted(serving, backends, uploaded, tmp_path):
    secret = write(tmp_path / "private/secret")
    with serving(devices=["cpu"] * 4) as http:
        client, spec = Api(http), uploaded(http, workers=1)
        codes = [f"SECRET = {str(secret)!r}; {each}" for each in MISDEEDS]
        ids = [client.submit(**spec, model_args={"finally": code}) for code in codes]
        for job_id, words in zip(ids, MISDEEDS.values(), strict=True):
            job = client.wait(job_id)
            assert (job["status"], job["attempt"]) == ("failed", 1) and words in job["error"], words
        eventually(lambda: not backends.store.keys("jobs"))
