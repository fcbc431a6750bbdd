import json
import os
import subprocess

import httpx
import numpy as np
import pytest
import yaml

import evoprune
from benchmarks.backends import free_ports
from evoprune.pruning.spec.files import Unpacker
from evoprune.service.client.bundles import code_bundle, folder_bundle, shards_bundle, write_zip
from evoprune.service.server import Server
from evoprune.service.settings import Settings
from evoprune.service.storage.keys import Keys
from tests.service.support import SCRIPTED_MODULE, on_both_backends, remote, script
from tests.support import COMMAND, MODELS, command, eventually, flags


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def test_a_project_is_submitted_followed_and_pulled_with_a_key(http, backends, job, seen, tmp_path):
    files = {"net/__init__.py": "", "net/build.py": "from .parts import mlp", "net/parts.py": MODELS.read_text()}
    write(tmp_path, files | {"job.yaml": yaml.safe_dump(job | {"model": "net/build.py:mlp"})})
    refused = remote(http, "jobs", EVOPRUNE_API_KEY=Keys(backends.engine).create("a")[1] + "x")
    assert (refused.exit_code, "EVOPRUNE_API_KEY" in refused.stderr) == (2, True)
    key = {"EVOPRUNE_API_KEY": Keys(backends.engine).create("b")[1]}

    done = remote(http, "submit", tmp_path / "job.yaml", "--wait", "--out", tmp_path / "out", "--json", **key)
    assert done.exit_code == 0, done.stderr
    first = json.loads(done.stdout)
    assert first["report"] == json.loads((tmp_path / "out/report.json").read_text())
    assert (first["name"], first["progress"]["done"], done.stderr.count("Uploading")) == ("mlp", 1, 3)
    assert "[verify]" in done.stderr

    (tmp_path / "point.json").write_text(json.dumps(first["report"]["frontier"][0]))
    again = remote(http, "submit", tmp_path / "job.yaml", "--rates", tmp_path / "point.json", "--name=[b]\x1bc", **key)
    assert (again.stderr.count("already has"), again.stderr.count("Uploading")) == (3, 1)
    second = again.stdout.strip()
    pulled = json.loads(remote(http, "pull", second, "--wait", "--out", tmp_path / "point", "--json", **key).stdout)
    assert pulled["report"] == json.loads((tmp_path / "point/report.json").read_text())
    assert seen(2)["job"]["spec"]["rates"].endswith("/point.json")
    taken = remote(http, "pull", second, "--out", tmp_path / "out", **key)
    assert (taken.exit_code, "already holds" in taken.stderr) == (2, True)
    assert f"{second}  succeeded  [b]?c" in remote(http, "jobs", "--search", "[B]", **key).stdout
    assert first["message"] in " ".join(remote(http, "status", first["id"], **key).stdout.split())


def test_exit_codes_are_those_of_run(http, job, tmp_path):
    bad = remote(http, "submit", *flags(**job, **script("bad-input"), out=tmp_path / "out"), "--json")
    assert (bad.exit_code, "matches no weight" in json.loads(bad.stdout)["error"]) == (2, True)
    for arguments, words in (
        (["submit", *flags(**job | {"data": "missing.npz"})], "'missing.npz' does not exist"),
        (["status", "job_0"], "There is no job"),
        (["cancel", "../files"], "is no job's id"),
        (["jobs", "--server", "ftp://127.0.0.1"], "is no address"),
    ):
        done = remote(http, *arguments, "--json")
        assert (done.exit_code, words in json.loads(done.stdout)["error"], "Traceback" in done.stderr) == (
            2,
            True,
            False,
        )
    assert not (tmp_path / "out").exists()


@on_both_backends
def test_jobs_are_searched_paged_and_cancelled(serving, job, monkeypatch):
    monkeypatch.setattr("evoprune.service.client.client._PAGE", 2)
    with serving(devices=()) as http, evoprune.Client(str(http.base_url)) as client:
        made = [client.submit(**job, name=name) for name in ("100% a_b", "100 axb", "Other", "other", "x")]
        assert len(http.get("/v1/files").json()["data"]) == 3
        assert [each.id for each in client.jobs()] == [each.id for each in reversed(made)]
        for search, names in {"% a_": ["100% a_b"], "OTHER": ["other", "Other"], made[4].id[-8:]: ["x"]}.items():
            assert [each.name for each in client.jobs(search=search)] == names
        assert client.cancel(made[0]).status == client.wait(made[0].id).status == "cancelled"
        assert len(client.jobs("queued", limit=3)) == 3
        with pytest.raises(evoprune.JobError, match="still queued"):
            client.wait(made[1], timeout=0)
        with pytest.raises(evoprune.SpecError, match="has no files: its status is queued"):
            client.pull(made[1], "unused")


def test_keywords_replace_a_job_files_goal_as_flags_do(serving, job, tmp_path):
    def goal(in_file, **fields):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"budget": None} | in_file))
        spec = client.submit(tmp_path / "job.yaml", **fields).spec
        return {name for name in ("budget", "target", "rates", "trunk") if spec.get(name)}

    budget, point = {"budget": "accuracy:1pt"}, {"rates": {"0.weight": 0.6}, "trunk": {"0.weight": 0.5}}
    with serving(devices=()) as http, evoprune.Client(str(http.base_url)) as client:
        assert goal(budget, target="2x") == {"target"}
        assert goal(budget, target=None) == goal({"target": "2x"}, **budget) == {"budget"}
        assert goal({"target": "2x"}, rates=point["rates"]) == goal(point, rates=point["rates"]) == {"rates"}
        assert goal(point | budget, rates=None) == {"budget"}
        for field in ("mean", "budget"):
            with pytest.raises(evoprune.SpecError, match=f"^{field}"):
                goal(budget, **{field: np.ones(3)})


def test_waiting_rides_out_a_restart(job, notes, tmp_path, monkeypatch):
    monkeypatch.setattr("evoprune.service.scheduler.supervision._JOB_MODULE", SCRIPTED_MODULE)
    (port,) = free_ports(1)
    arguments = [*COMMAND, "submit", *flags(**job, server=f"127.0.0.1:{port}", out=tmp_path / "out")]

    def server(schedules):
        return Server(tmp_path / "home", "127.0.0.1", port, True, Settings(), schedules, ["cpu"])

    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as waiting:
        with server(schedules=False):
            eventually(lambda: "Waiting for a scheduler" in waiting.stderr.readline())
        assert "Trying again" in waiting.stderr.readline()
        with server(schedules=True) as second:
            assert waiting.wait(200) == 0
            assert len(second.backends.jobs("local").page(None, 10).data) == 1
    assert (tmp_path / "out/packed.safetensors").exists()


def test_a_server_that_is_not_there_is_named():
    (port,) = free_ports(1)
    with evoprune.Client(f"127.0.0.1:{port}", retry_seconds=0.3) as client, pytest.raises(evoprune.JobError) as caught:
        client.jobs()
    assert f"http://127.0.0.1:{port} cannot be reached" in str(caught.value)


def test_lost_answers_and_broken_downloads_are_made_good(http, job, tmp_path, monkeypatch):
    asked, lose, send = [], {"/v1/files", "/v1/jobs"}, httpx.HTTPTransport.handle_request

    class Cut(httpx.SyncByteStream):
        def __iter__(self):
            yield whole[:1000]
            raise httpx.ReadError("cut")

    def faulty(transport, request):
        response, name = send(transport, request), request.url.path.rpartition("artifacts/")[2]
        asked.append((name, request.headers.get("range")))
        if request.method == "POST" and name in lose:
            lose.remove(name)
            response.close()
            raise httpx.ReadError("lost")
        if asked[-1] == ("packed.safetensors", None) and whole:
            response.close()
            return httpx.Response(200, stream=Cut())
        return response

    whole = b""
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", faulty)
    with evoprune.Client(str(http.base_url)) as client:
        done = client.wait(client.submit(**job))
        assert [len(http.get(f"/v1/{kind}").json()["data"]) for kind in ("files", "jobs")] == [3, 1] and not lose
        whole = http.get(f"/v1/jobs/{done.id}/artifacts/packed.safetensors").content
        write(tmp_path / "out", {"load.py.part": "left by another job"})
        client.pull(done, tmp_path / "out")
        assert ("packed.safetensors", "bytes=1000-") in asked
        assert (tmp_path / "out/packed.safetensors").read_bytes() == whole
        assert "def load_pruned" in (tmp_path / "out/load.py").read_text() and not list(tmp_path.rglob("*.part"))

        asked.clear()
        (tmp_path / "out/load.py").write_text("changed")
        client.pull(done, tmp_path / "out")
        assert [name for name, _ in asked] == ["load.py"]

        with pytest.raises(evoprune.SpecError, match="not from this job"):
            client.pull(client.wait(client.submit(**job)), tmp_path / "out")

        (stored,) = (tmp_path / "home").rglob(f"{done.id}/*/report.html")
        stored.write_bytes(stored.read_bytes()[::-1])
        with pytest.raises(evoprune.JobError, match="report.html does not match its checksum"):
            client.pull(done, tmp_path / "damaged")
        assert not (tmp_path / "damaged/packed.safetensors").exists()

        done.artifacts[0].name = "model/../../escaped"
        monkeypatch.setattr(client, "status", lambda _: done)
        with pytest.raises(evoprune.JobError, match="does not know"):
            client.pull(done, tmp_path / "other")


def test_only_what_a_file_needs_travels_with_it(tmp_path):
    files = {"net.py": "import torch, blocks.conv\nfrom util import x", "util.py": "import net", "secret.py": ""}
    files |= {"blocks/conv.py": "from . import norm", "blocks/norm.py": "", "blocks/unused.py": "", ".env": ""}
    write(tmp_path, files | {"w.index.json": '{"weight_map": {"a": "1.bin"}}', "1.bin": "", "2.bin": ""})
    assert sorted(code_bundle(tmp_path / "net.py")) == ["blocks/conv.py", "blocks/norm.py", "net.py", "util.py"]
    assert list(shards_bundle(tmp_path / "w.index.json")) == ["w.index.json", "1.bin"]

    (tmp_path / "empty class").mkdir()
    zips = [tmp_path.with_suffix(f".{number}.zip") for number in (1, 2)]
    for number, path in enumerate(zips):
        os.utime(tmp_path / "net.py", (number, number))
        write_zip(folder_bundle(tmp_path), path)
    assert zips[0].read_bytes() == zips[1].read_bytes()
    unpacker = Unpacker()
    unpacked = unpacker.open(zips[0], "data")
    assert (unpacked / "empty class").is_dir() and b".env" not in zips[0].read_bytes()


def test_the_client_imports_nothing_heavy(serving, job):
    with serving(devices=()) as http:
        for arguments in (["submit", *flags(**job)], ["jobs"]):
            done = command(*arguments, "--server", http.base_url, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
            imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
            assert done.returncode == 0 and "httpx" in imported
            assert not imported & {"torch", "numpy", "sqlalchemy", "fastapi", "plotly"}
