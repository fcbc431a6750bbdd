"""Today's server on the home that release 71ab13a left when its machine went down, in the middle of a job."""

import hashlib
import json
import os
import socket
import subprocess

import httpx
import pytest

import evoprune
from tests.compatibility import surface
from tests.compatibility.stored import STORED, assert_same_rounds, read, unpack
from tests.support import COMMAND, command, eventually

THEN = read("server/answers.json")  # what that release's API answered at that moment
IDS = {name: job["id"] for name, job in THEN["jobs"].items()}
KEY = THEN["keys"]["owner"]


def bearing(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    unpack("server/home.tar.xz", folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*COMMAND, "serve", f"--home={folder / 'home'}", f"--port={port}"]
    with (
        subprocess.Popen(arguments, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=bearing(KEY), trust_env=False, timeout=60) as http,
    ):

        def ready():
            assert server.poll() is None, "The server did not start."
            try:
                return http.get("/readyz").is_success
            except httpx.TransportError:
                return False

        try:
            eventually(ready)
            yield http
        finally:
            server.terminate()


@pytest.fixture
def client(http):
    with evoprune.Client(str(http.base_url), KEY) as client:
        yield client


def get(http, path, **params):
    return http.get(path, params=params).raise_for_status().json()


def events(http, name):
    return get(http, f"/v1/jobs/{IDS[name]}/events", limit=1000)["data"]


def like(now, then):
    """`now` without the fields that were added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: like(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [like(*pair) for pair in zip(now, then, strict=True)]
    return now


def test_each_key_opens_what_it_opened(http):
    assert [job["id"] for job in get(http, "/v1/jobs")["data"]] == list(IDS.values())
    assert http.get("/v1/jobs", headers=bearing(THEN["keys"]["other owner"])).json()["data"] == []
    assert http.get("/v1/jobs", headers=bearing(THEN["keys"]["revoked"])).status_code == 401


def test_uploads_are_listed_and_not_sent_again(http, client):
    assert like(get(http, "/v1/files")["data"], THEN["files"]) == THEN["files"]
    for file in THEN["files"]:
        assert client.upload(STORED / "inputs" / file["name"]) == file["id"]


@pytest.mark.parametrize("name", ["succeeded", "failed"])
def test_a_job_that_had_ended_reads_as_it_did(http, name):
    job, its_events = THEN["jobs"][name], THEN["events"][name]
    assert job["status"] == name
    assert like(get(http, f"/v1/jobs/{job['id']}"), job) == job
    assert like(events(http, name), its_events) == its_events


def test_an_old_result_has_a_summary_and_is_pulled_whole(http, tmp_path):
    job = THEN["jobs"]["succeeded"]
    compression = f"{job['report']['size']['compression']:.1f}x"
    assert compression in json.dumps(get(http, f"/v1/jobs/{job['id']}/summary"))
    variables = os.environ | {"EVOPRUNE_SERVER": str(http.base_url), "EVOPRUNE_API_KEY": KEY}
    status = command("status", job["id"], env=variables)
    assert status.returncode == 0 and compression in status.stdout
    assert command("pull", job["id"], "--out", tmp_path, env=variables).returncode == 0
    assert len(job["artifacts"]) == 5
    for each in job["artifacts"]:
        assert hashlib.sha256((tmp_path / each["name"]).read_bytes()).hexdigest() == each["sha256"]


def test_the_queued_job_runs(client, tmp_path):
    assert THEN["jobs"]["queued"]["status"] == "queued"
    job = client.wait(IDS["queued"], timeout=300)
    assert (job.status, job.error) == ("succeeded", None)
    assert job.report["verdict"] == "verified"
    assert (client.pull(job, tmp_path) / "packed.safetensors").stat().st_size == job.report["size"]["pruned"]["bytes"]


def test_the_job_that_was_cut_off_keeps_its_finished_rounds(http, client):
    assert THEN["jobs"]["cut off"]["status"] == "running"
    job = client.wait(IDS["cut off"], timeout=300)
    assert (job.status, job.error, job.attempt) == ("succeeded", None, 2)
    assert job.report["size"]["prunable"]["nonzero"] == 1824 // 20
    assert_same_rounds(job.report["rounds"], THEN["rounds"])
    told, earlier = events(http, "cut off"), THEN["events"]["cut off"]
    assert like(told[: len(earlier)], earlier) == earlier
    trained = {each["data"]["round"] for each in told[len(earlier) :] if each["kind"] == "training"}
    assert trained == set(range(len(THEN["rounds"]) + 1, 5))


def test_the_bytes_that_were_stored_are_counted(http, client):
    jobs = [client.wait(each, timeout=300) for each in IDS.values()]
    artifacts = [each.size_bytes for job in jobs for each in job.artifacts]
    assert client.usage().stored_bytes == sum(artifacts) + sum(each["size_bytes"] for each in THEN["files"])
    assert client.jobs(search=jobs[0].name.upper())[0].id == jobs[0].id


def test_every_route_is_still_there_with_its_parameters_and_fields(http):
    assert set(read("surface.json")["routes"]) - set(surface.routes(get(http, "/openapi.json"))) == set()
    for path in ("/", "/docs", "/healthz", "/readyz", "/metrics", "/v1/workers"):
        assert http.get(path).status_code == 200
    assert http.head(f"/v1/jobs/{IDS['succeeded']}/artifacts/load.py").status_code == 200
