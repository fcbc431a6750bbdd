"""Keys, owners and limits."""

import json
import shutil
import socket
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.service.requests import Api
from evoprune import SpecError
from evoprune.service.api.bodies import json_depth
from evoprune.service.server import Server
from evoprune.service.settings import Settings
from evoprune.service.storage.keys import Keys
from tests.support import MODELS, assert_problem, command, eventually, on_one_backend, troubled


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_each_owner_sees_only_their_own(serving, backends, uploaded):
    keys = Keys(backends.engine)
    with serving(devices=()) as http:
        before = Api(http).submit(**uploaded(http))
        (record, first), (_, second), (_, local) = map(keys.create, ("first", "second", "local"))
        for path in ("/v1/jobs", "/v1/files", "/v1/workers", "/metrics"):
            assert_problem(http.get(path), 401, "needs an API key")
        assert_problem(http.get("/v1/jobs", headers=bearer("evp_0")), 401, "unknown or revoked")
        assert http.get("/readyz", headers={"Host": "team.example"}).status_code == 200
        assert http.get(f"/v1/jobs/{before}", headers=bearer(local)).status_code == 200

        http.headers.update(bearer(first) | {"Idempotency-Key": "same"})
        job_id = Api(http).submit(**(spec := uploaded(http)))
        http.headers.update(bearer(second))
        assert [http.get(path).json()["data"] for path in ("/v1/jobs", "/v1/files")] == [[], []]
        job, file = f"/v1/jobs/{job_id}", f"/v1/files/{spec['data']}"
        reads = [job, file, f"/v1/jobs?after={job_id}", *(f"{job}/{end}" for end in ("events", "events/stream"))]
        answers = [*map(http.get, [*reads, f"{job}/artifacts/load.py"]), *map(http.delete, (job, file))]
        assert {each.status_code for each in [*answers, http.post(f"{job}/cancel")]} == {404}
        assert_problem(http.post("/v1/jobs", json=spec), 422, "not the id of an uploaded file")
        assert Api(http).submit(**uploaded(http)) != job_id
        assert http.get(job, headers=bearer(first)).json()["status"] == "queued"

        keys.revoke(record.id), keys.revoke(second), keys.revoke(local)
        assert {http.get("/v1/jobs", headers=each).status_code for each in map(bearer, (first, local))} == {401}
    with serving(devices=()) as http:
        assert http.get("/v1/jobs").status_code == 401


def test_keys_are_made_listed_and_revoked_and_never_stored(tmp_path):
    with pytest.raises(SpecError, match="keys create"), Server(tmp_path, "192.0.2.1", 0, False, Settings()):
        pass
    key = command("keys", "create", "[b]team", "--home", tmp_path).stdout.strip()
    assert key.startswith("evp_") and not any(key.encode() in each.read_bytes() for each in tmp_path.glob("*.db*"))
    assert "[b]team" in command("keys", "list", "--home", tmp_path).stdout
    assert json.loads(command("keys", "revoke", key, "--home", tmp_path, "--json").stdout)["revoked_at"]
    assert command("keys", "revoke", "key_0", "--home", tmp_path).returncode == 2


def test_past_a_limit_the_answer_is_a_refusal_that_names_it(serving, backends, uploaded):
    limits = {"upload_bytes": "100KB", "json_bytes": 2000, "json_depth": 4, "population": 8, "generations": 9}
    limits |= {"job_seconds": 60, "queued_jobs": 2, "model_bytes": 20_000}
    with serving(devices=(), **{f"max_{name}": value for name, value in limits.items()}) as http:
        spec = uploaded(http)
        for content in (bytes(100_001), iter([bytes(60_000)] * 2)):
            assert_problem(http.post("/v1/files", content=content), 413, "100,000 (EVOPRUNE_MAX_UPLOAD_BYTES)")
        for change, status, name in [
            ({"name": "n" * 2000}, 413, "JSON_BYTES"),
            ({"model_args": {"a": [[[1]]]}}, 422, "JSON_DEPTH"),
            ({"model_args": '{"a": [[[1]]]}'}, 422, "JSON_DEPTH"),
            ({"population": 9}, 422, "POPULATION"),
            ({"generations": 10}, 422, "GENERATIONS"),
            ({"time_limit": "2m"}, 422, "JOB_SECONDS"),
            ({"weights": spec["data"]}, 422, "MODEL_BYTES"),
        ]:
            assert_problem(http.post("/v1/jobs", json=spec | change), status, f"EVOPRUNE_MAX_{name}")
        assert [http.post("/v1/jobs", json=spec).status_code for _ in range(3)] == [201, 201, 429]
        assert_problem(http.get("/v1/jobs/a%00b"), 422, "NUL")
        assert http.get(f"/v1/jobs/{http.get('/v1/jobs').json()['data'][0]['id']}/events?after={2**62}").is_success
    assert len(backends.store.keys()) == 3


@on_one_backend
@pytest.mark.parametrize("limit", ["max_job_memory_bytes", "max_job_seconds", "max_unpacked_bytes"])
def test_a_job_past_a_limit_fails_and_is_not_tried_again(serving, uploaded, tmp_path, limit):
    (tmp_path / "project").mkdir()
    shutil.copy(MODELS, tmp_path / "project")
    zipped = shutil.make_archive(tmp_path / "project", "zip", tmp_path / "project")
    with serving(**{limit: 1}) as http:
        client = Api(http)
        job = client.wait(client.submit(**uploaded(http, model=f"{zipped}:mlp")))
    assert (job["status"], job["attempt"], job["error_kind"]) == ("failed", 1, "bad-input")
    assert ("would unpack" if "unpacked" in limit else limit.upper()) in job["error"]


def test_a_zipped_project_runs_and_inherits_no_secret(http, uploaded, tmp_path, monkeypatch):
    for name in ("EVOPRUNE_API_KEY", "PGPASSWORD", "AWS_SESSION_TOKEN", "HARMLESS"):
        monkeypatch.setenv(name, "1")
    (project := tmp_path / "project").mkdir()
    shutil.copy(MODELS, project / "layers.py")
    telling = f"pathlib.Path({str(tmp_path / 'env')!r}).write_text(str([*os.environ]))"
    (project / "net.py").write_text(f"import os, pathlib\nfrom layers import mlp\n{telling}")
    spec, client = uploaded(http), Api(http)
    spec["model"] = f"{client.upload(Path(shutil.make_archive(project, 'zip', project)))}:net.py:mlp"
    assert client.wait(client.submit(**spec))["status"] == "succeeded"
    seen = (tmp_path / "env").read_text()
    assert "HARMLESS" in seen and not any(word in seen for word in ("EVOPRUNE_", "PGPASSWORD", "AWS_"))


def test_a_broken_upload_leaves_nothing(serving, backends):
    with serving(devices=()) as http:
        with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
            connection.sendall(b"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n\r\nhalf")
        eventually(lambda: 'route="/v1/files",status="400"' in http.get("/metrics").text)
        assert (http.get("/v1/files").json()["data"], backends.store.keys(), list(backends.work.iterdir())) == (
            [],
            [],
            [],
        )


@on_one_backend
def test_a_job_that_makes_no_progress_is_stopped(serving, uploaded, tmp_path):
    with serving(progress_seconds=0.3, max_attempts=2) as http:
        client = Api(http)
        job = client.wait(client.submit(**uploaded(http, **troubled("hang", marker=str(tmp_path / "busy")))))
    assert (job["status"], job["attempt"], "no progress" in job["error"]) == ("failed", 2, True)


def test_a_setting_that_does_not_read_is_named(monkeypatch):
    monkeypatch.setenv("EVOPRUNE_MAX_UPLOAD_BYTES", "lots")
    with pytest.raises(SpecError, match="EVOPRUNE_MAX_UPLOAD_BYTES"):
        Settings()


def depth(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(depth, inner), default=0)


TEXT = st.text('[]{}"\\a')


@given(st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8))
def test_the_depth_of_json_is_told_without_parsing_it(value):
    assert json_depth(json.dumps(value).encode()) == depth(value)
