"""Keys, owners and limits."""

import json
import os
import shutil
import socket
import stat
import subprocess
import sys

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.service.requests import Api
from evoprune import SpecError
from evoprune.service.api import peers
from evoprune.service.api.bodies import json_depth
from evoprune.service.server import Server
from evoprune.service.settings import Settings
from evoprune.service.storage.backends import backends_at
from evoprune.service.storage.keys import Keys
from evoprune.service.storage.tables import tickets
from tests.service.support import bearer, invoke, on_both_backends
from tests.support import MODELS, assert_problem, eventually

NOBODY = 65534
# Passes one connection on to the port that it is given, and adds no header.
RELAY = """
import socket, sys
with socket.create_server(("127.0.0.1", 0)) as listener:
    print(listener.getsockname()[1], flush=True)
    with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as server:
        server.sendall(client.recv(65536))
        while chunk := server.recv(65536):
            client.sendall(chunk)
"""


@pytest.fixture(params=["by the kernel", "by the list of processes"])
def keyless(request, serving, monkeypatch):
    """The second way is that of systems other than Linux."""
    if "processes" in request.param:
        monkeypatch.setattr(peers, "_ask_kernel", lambda *_: None)
    with serving(devices=()) as http:
        yield http


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("curl"), reason="needs root, to run curl as another user")
def test_without_keys_only_the_servers_own_user_gets_in(keyless, backends):
    def status(*options, user=None):
        command = ["curl", "-qs", "--noproxy", "*", "-w", "%{http_code}", *options, f"{keyless.base_url}/v1/jobs"]
        return int(subprocess.run(command, capture_output=True, user=user, cwd="/").stdout[-3:])

    assert status() == status("-H", "Host: localhost") == 200
    assert status(user=NOBODY) == status("-H", "Host: localhost", user=NOBODY) == 403
    _, key = Keys(backends.engine).create("colleague")
    assert status("-H", f"Authorization: Bearer {key}", "-H", "X-Forwarded-For: 127.0.0.1", user=NOBODY) == 200


def test_without_keys_a_proxy_of_the_same_user_does_not_get_in(keyless, tmp_path):
    (tmp_path / "socat").symlink_to(sys.executable)  # A proxy that adds no header is known by its name.
    command = [tmp_path / "socat", "-c", RELAY, str(keyless.base_url.port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as relay:
        url = f"http://127.0.0.1:{int(relay.stdout.readline())}/v1/jobs"
        assert_problem(httpx.get(url, headers={"Connection": "close"}, trust_env=False), 403, "forwarded by a proxy")
    assert keyless.get("/v1/jobs").status_code == 200


def test_without_keys_forwarded_requests_and_other_sites_pages_do_not_get_in(serving):
    with serving(devices=()) as http:
        for name in ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP"):
            assert_problem(http.get("/v1/jobs", headers={name: "127.0.0.1"}), 403, "evoprune keys create")
        for headers in ({"Host": "other.example"}, {"Origin": "https://other.example"}, {"Origin": "null"}):
            assert_problem(http.post("/v1/files", content=b"x", headers=headers), 403, "another site")
        with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
            connection.sendall(b"GET /v1/jobs HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")  # as nginx sends it by default
            assert connection.recv(12).endswith(b"403")
        assert http.get("/readyz", headers={"Via": "1.1 balancer"}).status_code == 200


@pytest.mark.parametrize("shared", [False, True])
def test_the_home_is_closed_to_other_users_also_where_it_was_open(tmp_path, shared):
    home = tmp_path / "home"

    def open_entries():
        with backends_at(home, Settings()):
            paths = [home, *home.iterdir()]
            return {path.name for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077}

    assert open_entries() == set()
    if shared:  # A folder that holds other things keeps its own permissions.
        (home / "notes.txt").touch()
    for path in (home, *home.rglob("*")):
        path.chmod(0o755)
    assert open_entries() == ({"home", "notes.txt"} if shared else set())


@on_both_backends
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
        assert {each.status_code for each in [*answers, http.post(f"{job}/cancel"), http.post(f"{job}/resume")]} == {
            404
        }
        assert_problem(http.post("/v1/jobs", json=spec), 422, "not the id of an uploaded file")
        assert Api(http).submit(**uploaded(http)) != job_id
        assert http.get(job, headers=bearer(first)).json()["status"] == "queued"

        keys.revoke(record.id), keys.revoke(second), keys.revoke(local)
        assert {http.get("/v1/jobs", headers=each).status_code for each in map(bearer, (first, local))} == {401}
    with serving(devices=()) as http:
        assert http.get("/v1/jobs").status_code == 401


def test_keys_are_made_listed_and_revoked_and_never_stored(tmp_path):
    with pytest.raises(SpecError, match="keys create"), Server(tmp_path, "0.0.0.0", 0, False, Settings()):
        pass
    key = invoke("keys", "create", "[b]team", "--home", tmp_path).stdout.strip()
    assert key.startswith("evp_") and not any(key.encode() in each.read_bytes() for each in tmp_path.glob("*.db*"))
    assert "[b]team" in invoke("keys", "list", "--home", tmp_path).stdout
    assert json.loads(invoke("keys", "revoke", key, "--home", tmp_path, "--json").stdout)["revoked_at"]
    assert invoke("keys", "revoke", "key_0", "--home", tmp_path).exit_code == 2


@on_both_backends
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


def test_a_zip_past_its_limit_fails_the_job_and_is_not_tried_again(serving, uploaded, tmp_path):
    (tmp_path / "project").mkdir()
    shutil.copy(MODELS, tmp_path / "project")
    zipped = shutil.make_archive(tmp_path / "project", "zip", tmp_path / "project")
    with serving(real=True, max_unpacked_bytes=1) as http:
        client = Api(http)
        job = client.wait(client.submit(**uploaded(http, model=f"{zipped}:mlp")))
    assert (job["status"], job["attempt"], job["error_kind"]) == ("failed", 1, "bad-input")
    assert "would unpack" in job["error"] and "project.zip" in job["error"] and str(tmp_path) not in job["error"]


def test_a_broken_upload_leaves_nothing(serving, backends):
    with serving(devices=()) as http:
        with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
            connection.sendall(b"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n")
            connection.sendall(b"Expect: 100-continue\r\n\r\n")
            assert b"100 Continue" in connection.recv(100)
            connection.sendall(b"half")
        eventually(lambda: 'route="/v1/files",status="400"' in http.get("/metrics").text)
        assert (http.get("/v1/files").json()["data"], backends.store.keys(), list(backends.work.iterdir())) == (
            [],
            [],
            [],
        )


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


def test_a_ticket_opens_one_download_for_a_short_time(serving, backends, uploaded):
    key = bearer(Keys(backends.engine).create("ann")[1])
    with serving() as http:
        http.headers.update(key)
        job = f"/v1/jobs/{Api(http).wait(Api(http).submit(**uploaded(http)))['id']}"
        ticket = http.post(path := f"{job}/artifacts/model/model.safetensors").json()
        del http.headers["Authorization"]
        assert http.get(path, params=ticket).content == http.get(path, headers=key).content
        others = ("GET", f"{job}/artifacts/load.py"), ("GET", job), ("POST", path)
        assert {http.request(*each, params=ticket).status_code for each in others} == {401}
        with backends.engine.begin() as connection:
            connection.execute(tickets.update().values(lease_ends=0))
        assert http.get(path, params=ticket).status_code == 401
