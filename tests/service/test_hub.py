"""Whose Hugging Face login a job uses, and which commit. The hub is a stand-in, and its client the real one."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import evoprune
from benchmarks.service.requests import Api
from evoprune.service.hub import job_environment
from evoprune.service.storage.keys import Keys
from tests.service.support import bearer, on_both_backends, remote, script
from tests.support import assert_problem, eventually, flags

OPERATOR, OWNER = "hf_of_the_operator", "hf_of_the_owner"
FIRST, SECOND = "1" * 40, "2" * 40
FILES = {"config.json": "a" * 40, "model.safetensors": "b" * 40}  # with their hashes


class Hub(BaseHTTPRequestHandler):
    """Has one private model, which either token opens."""

    def do_GET(self):
        hub, token = self.server, self.headers.get("Authorization", "").removeprefix("Bearer ")
        commit = next((each for each in (FIRST, SECOND) if each in self.path), hub.main)
        if "/team/private" not in self.path:
            return self.answer(404, {})
        hub.asked.append((token, commit))
        if hub.outage or token not in (OPERATOR, OWNER):
            return self.answer(hub.outage or 401, {})
        if "/tree/" in self.path:
            return self.answer(200, [{"type": "file", "path": name, "size": 2, "oid": FILES[name]} for name in FILES])
        if "/revision/" in self.path:
            return self.answer(
                200, {"id": "team/private", "sha": commit, "siblings": [{"rfilename": f} for f in FILES]}
            )
        return self.answer(200, {}, {"X-Repo-Commit": commit, "ETag": FILES[self.path.rpartition("/")[2]]})

    do_HEAD = do_GET

    def answer(self, status, value, headers=None):
        body = json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, text)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The server's process is logged in to it as the operator."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.main, hub.outage, hub.asked = FIRST, None, []
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.delenv("HF_HUB_OFFLINE")
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "127.0.0.1"}
        variables |= {"HF_HOME": str(tmp_path / "operator"), "HF_TOKEN": OPERATOR, "HF_HUB_DISABLE_TELEMETRY": "1"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield hub
        hub.shutdown()


@pytest.fixture
def submit(uploaded):
    def submit(http, token=None, steps=("download",), model="hf:team/private"):
        spec = uploaded(http, model=model, **script(*steps))
        return http.post("/v1/jobs", json=spec, headers={"Hub-Token": token} if token else {}).raise_for_status().json()

    return submit


def log_in(http, backends, owner):
    http.headers.update(bearer(Keys(backends.engine).create(owner)[1]))


def test_with_keys_an_owner_gets_only_what_their_own_token_opens(hub, http, backends, submit):
    assert Api(http).wait(submit(http)["id"])["status"] == "succeeded"  # without keys, into the operator's cache
    hub.asked.clear()
    log_in(http, backends, "first")
    assert Api(http).wait(submit(http, OWNER)["id"])["status"] == "succeeded"
    assert {token for token, _ in hub.asked} == {OWNER}

    log_in(http, backends, "second")
    for model in ("hf:team/private", f"hf:team/private@{FIRST}"):  # A cached commit is taken without asking the hub.
        job = Api(http).wait(submit(http, model=model)["id"])
        assert (job["status"], job["error_kind"], job["resolved_spec"]["model"]) == ("failed", "bad-input", model)
        assert "--send-hub-token" in job["error"]
    assert OPERATOR not in {token for token, _ in hub.asked}


def test_the_operators_login_is_shared_by_a_setting(hub, serving, backends, submit, seen, tmp_path):
    with serving(share_hub_login=True) as http:
        log_in(http, backends, "first")
        Api(http).wait(submit(http, OWNER)["id"])
        assert not list(tmp_path.glob("operator/hub/models--*"))  # Others would find the owner's model there.
        assert Api(http).wait(submit(http)["id"])["status"] == "succeeded"
    assert [seen(attempt)["environment"]["HF_TOKEN"] for attempt in (1, 2)] == [OWNER, OPERATOR]


def test_no_variable_leads_an_owners_job_to_the_operators_login_or_cache(tmp_path):
    logins = ["HF_TOKEN", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN", "HF_HOME", "NETRC"]
    caches = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "HF_XET_CACHE"]
    kept = ["HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_ETAG_TIMEOUT", "PATH"]
    environment = job_environment(dict.fromkeys(logins + caches + kept, "operator's"), None, tmp_path)
    assert [name for name, value in environment.items() if value == "operator's"] == kept


@on_both_backends
def test_a_token_is_never_shown_logged_or_stored_whole(http, backends, submit, notes, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "evoprune")
    job_id = submit(http, OWNER, steps=["wait leak"])["id"]
    eventually((notes / "waiting").exists)
    assert not any(OWNER.encode() in path.read_bytes() for path in (tmp_path / "home").rglob("*") if path.is_file())
    (notes / "go").touch()
    assert "[hub token] was refused" in Api(http).wait(job_id)["error"]
    eventually(lambda: "Using [hub token]" in caplog.text and not backends.store.keys("jobs"))
    answers = [http.get(path).text for path in ("/v1/jobs", f"/v1/jobs/{job_id}/events", "/metrics")]
    assert OWNER not in "".join([*answers, caplog.text])

    refused = http.post(f"/v1/jobs/{job_id}/resume", headers={"Hub-Token": f"{OWNER} and more"})
    assert_problem(refused, 422, "hub_token")
    assert OWNER not in refused.text


def test_the_client_sends_a_token_only_when_told_to_and_only_for_a_hub_model(serving, backends, job, monkeypatch):
    def tokens():
        return sum("token" in key for key in backends.store.keys("jobs"))

    monkeypatch.setenv("HF_TOKEN", OWNER)
    private = job | {"model": "hf:team/private"}
    with serving(devices=()) as http, evoprune.Client(str(http.base_url), hub_token=OWNER) as client:
        assert remote(http, "submit", *flags(**private)).exit_code == 0
        client.submit(**job)
        assert tokens() == 0
        remote(http, "submit", *flags(**private), "--send-hub-token")
        submitted = client.submit(**private)
        assert tokens() == 2
        client.cancel(submitted)
        backends.orphans.collect()
        assert tokens() == 1
        monkeypatch.setattr("evoprune.service.hub.own_token", lambda: None)
        assert "Set HF_TOKEN" in remote(http, "submit", *flags(**private), "--send-hub-token").stderr


def test_a_job_keeps_the_commit_of_its_submission_through_an_outage_of_the_hub(hub, serving, submit):
    with serving(devices=()) as http:
        job = submit(http)
    assert (job["name"], job["spec"]["model"]) == ("private", "hf:team/private")
    assert job["resolved_spec"]["model"] == f"hf:team/private@{FIRST}"
    hub.main, hub.outage = SECOND, 503
    with serving(retry_seconds=0.2) as http:
        eventually(lambda: "could not be fetched just now" in http.get(f"/v1/jobs/{job['id']}").json()["message"])
        hub.outage = None
        assert Api(http).wait(job["id"])["status"] == "succeeded"
    assert {commit for _, commit in hub.asked} == {FIRST}


def test_a_job_is_taken_while_the_hub_is_down(hub, serving, submit):
    hub.outage = 503
    with serving(devices=()) as http:
        assert submit(http, model="hf:team/private@v1")["resolved_spec"]["model"] == "hf:team/private@v1"
