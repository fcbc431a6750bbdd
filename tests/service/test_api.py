import hashlib
import json
import shutil
import time
from pathlib import Path

import torch

from benchmarks.service.requests import Api
from evoprune import JobSpec
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.models.standalone import load_pruned
from evoprune.workers.launch import launch
from tests import models, texts
from tests.service.support import on_both_backends
from tests.support import MODELS, accuracy, assert_problem, pull, quick, rates


def test_a_zipped_project_from_upload_to_checkpoint(serving, uploaded, job, mlp, data, tmp_path):
    job["distill_steps"] = 0
    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(MODELS, project / "layers.py")
    (project / "net.py").write_text("from layers import mlp")
    with serving(devices=["cpu", "cpu"], real=True, fresh=True) as http:
        client, heard = Api(http), []
        model = f"{client.upload(Path(shutil.make_archive(project, 'zip', project)))}:net.py:mlp"
        job_id = client.submit(**uploaded(http) | {"model": model}, name="<b>first</b>; --")
        done = client.wait(job_id, heard.append)
        assert (done["status"], done["attempt"], done["error"]) == ("succeeded", 1, None)
        assert (done["name"], done["progress"]["generation"]) == ("<b>first</b>; --", 3)

        pull(http, done["id"], tmp_path / "pulled")
        pruned = load_pruned(models.mlp(), tmp_path / "pulled/packed.safetensors")
        assert accuracy(mlp, *data) - accuracy(pruned, *data) <= 0.02
        assert json.loads((tmp_path / "pulled/report.json").read_text()) == done["report"]
        if not torch.cuda.is_available():
            assert rates(done["report"]) == rates(quick(**job, confidence=0.9).report)

        events = http.get(f"/v1/jobs/{job_id}/events").json()["data"]
        assert [each["message"] for each in events] == [each["message"] for each in heard]
        assert [e["phase"] for e in events if e["kind"] == "phase"] == [
            "check",
            "calibrate",
            "search",
            "verify",
            "export",
        ]
        assert [each["generation"] for each in events if each["kind"] == "generation"] == [1, 2, 3]
        page = http.get(f"/v1/jobs/{job_id}/events", params={"after": events[1]["id"], "limit": 2}).json()
        assert page == {"data": events[2:4], "has_more": True}


@on_both_backends
def test_a_result_outlasts_a_restart_and_is_read_in_parts_and_deleted(serving, backends, uploaded, tmp_path):
    with serving() as http:
        job_id = Api(http).submit(**uploaded(http))
        done = Api(http).wait(job_id)
        pull(http, job_id, tmp_path / "pulled")
    with serving(devices=()) as http:
        assert http.get(f"/v1/jobs/{job_id}").json() == done
        assert http.get(f"/v1/jobs/{job_id}/events/stream").headers["x-accel-buffering"] == "no"
        url, whole = f"/v1/jobs/{job_id}/artifacts/model/model.safetensors", tmp_path / "pulled/model/model.safetensors"
        for asked, part in {"5-9": slice(5, 10), "100-": slice(100, None), "-7": slice(-7, None)}.items():
            response = http.get(url, headers={"Range": f"bytes={asked}"})
            assert (response.status_code, response.content) == (206, whole.read_bytes()[part])
        assert http.head(url).headers["content-length"] == str(whole.stat().st_size)
        assert http.get(url, headers={"Range": "bytes=999999-"}).status_code == 416
        assert http.get(url, headers={"If-None-Match": response.headers["etag"]}).status_code == 304
        assert_problem(http.get(f"/v1/jobs/{job_id}/artifacts/..%2F..%2Fevoprune.db"), 404, "It has load.py")
        assert http.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "succeeded"
        assert http.delete(f"/v1/jobs/{job_id}").status_code == 204
        assert_problem(http.get(url), 404, "no job")
        assert backends.store.keys("jobs") == []


@on_both_backends
def test_files_are_stored_listed_and_deleted(http, backends):
    names = ["../../escape", "a b'; DROP TABLE files; --", "名前.npz"]
    files = [http.post("/v1/files", params={"name": name}, content=iter([b"ab", b"c"])) for name in names]
    assert [each.status_code for each in files] == [201] * 3
    first, second, third = (each.json() for each in files)
    assert (first["name"], first["size_bytes"], first["sha256"]) == (names[0], 3, hashlib.sha256(b"abc").hexdigest())
    assert http.get("/v1/files?limit=2").json() == {"data": [third, second], "has_more": True}
    assert http.get("/v1/files", params={"after": second["id"]}).json() == {"data": [first], "has_more": False}
    assert http.delete(f"/v1/files/{first['id']}").status_code == 204
    assert_problem(http.get(f"/v1/files/{first['id']}"), 404, "no file")
    assert len(backends.store.keys()) == 2
    assert_problem(http.post("/v1/files", content=b""), 422, "empty")
    assert_problem(http.post("/v1/files", files={"file": b"abc"}), 415, "--data-binary")


def test_a_bad_spec_is_refused_at_once(http, uploaded, job):
    spec = uploaded(http)
    for change, words in [
        ({"budget": "accuracy:1"}, "needs a unit"),
        ({"bugdet": "accuracy:1pt"}, "Did you mean 'budget'"),
        ({"self": 1}, "Unknown field 'self'"),
        ({"data": "file_00"}, "data: 'file_00' is not the id"),
        ({"model": "file_00:mlp"}, "model: 'file_00' is not the id"),
        ({"data": job["data"]}, "Paths and URLs are never read"),
        ({"model": job["model"]}, "Paths and URLs are never read"),
        ({"model": "nothing"}, "FILE.py:callable"),
        ({"model_args": {"a": float("nan")}}, "NaN"),
        ({"model_args": {"a": "\ud800"}}, "Unicode"),
    ]:
        body = json.dumps(spec | change)
        assert_problem(http.post("/v1/jobs", content=body, headers={"Content-Type": "application/json"}), 422, words)
    for body in ("{", "[]", "3", ""):
        assert_problem(http.post("/v1/jobs", content=body, headers={"Content-Type": "application/json"}), 422, "JSON")
    assert_problem(http.get("/v1/jobs?limit=0"), 422, "limit")
    assert http.get("/v1/jobs").json() == {"data": [], "has_more": False}


def test_code_is_refused_unless_allowed_but_a_builtin_is_taken(serving, uploaded):
    with serving(allow_code=False) as http:
        spec = uploaded(http)
        assert_problem(http.post("/v1/jobs", json=spec), 403, "--allow-code")
        assert_problem(http.post("/v1/jobs", json=spec | {"model": "tests.models:mlp"}), 403, "--allow-code")
        client = Api(http)
        assert client.wait(client.submit(**spec | {"model": "builtin:mlp"}))["status"] == "succeeded"


@on_both_backends
def test_an_idempotency_key_makes_one_job(http, uploaded):
    spec, headers = uploaded(http), {"Idempotency-Key": "once"}
    first, again = (http.post("/v1/jobs", json=spec, headers=headers) for _ in range(2))
    assert (first.status_code, first.json()["id"]) == (201, again.json()["id"])
    assert_problem(http.post("/v1/jobs", json=spec | {"seed": 1}, headers=headers), 409, "another spec")
    assert len(http.get("/v1/jobs").json()["data"]) == 1


def test_probes_and_the_openapi_document_answer(http):
    assert [http.get(path).status_code for path in ("/healthz", "/readyz", "/docs")] == [200] * 3
    assert "budget" in http.get("/openapi.json").json()["components"]["schemas"]["Submission"]["properties"]
    assert "$defs" not in http.get("/openapi.json").text
    assert_problem(http.get("/nowhere"), 404, "Not Found")


def test_parallel_text_reaches_the_job_as_pairs_of_files(serving, seen, tmp_path):
    with serving(allow_code=False) as http:
        client = Api(http)
        ids = [client.upload(Path(path)) for path in texts.parallel_files(tmp_path, "valid", 10, seed=0)]
        spec = {"model": "builtin:luong", "data": ids, "train": ids[::-1], "target": "2x"}
        assert_problem(http.post("/v1/jobs", json=spec | {"data": [ids[0], "valid.xx"]}), 422, "data.target")
        client.wait(client.submit(**spec))
    given = seen()["job"]["spec"]
    assert given["data"] == given["train"][::-1] == [f"{ids[0]}/valid.en", f"{ids[1]}/valid.xx"]


def test_events_name_their_round_as_documented(job, tmp_path):
    spec, events = JobSpec(**job | {"distill_steps": 0}, train=job["data"], rounds=2, epochs=0.5), []
    report = launch(Inputs(spec), ["cpu"], tmp_path, events.append, time.time(), in_process=True).report
    ended = [(event.data["round"], event.data["status"]) for event in events if event.kind == "round"]
    assert ended == [(each["round"], each["status"]) for each in report["rounds"]]
    assert {event.data["round"] for event in events if event.kind in ("generation", "training")} == {1, 2}


def test_a_pretrained_model_cannot_name_a_path_on_the_server(serving, uploaded, tmp_path):
    with serving(allow_code=False, devices=()) as http:
        spec = uploaded(http)
        for change in (
            {"model": str(tmp_path)},
            {"model": f"hf:{tmp_path}"},
            {"model": "hf:../model"},
            {"model": "hf:a/b@../../c"},
            {"model": "timm:local-dir:model"},
            {"model": "timm:resnet18", "model_args": {"checkpoint_path": "model"}},
        ):
            assert http.post("/v1/jobs", json=spec | change).status_code == 422
