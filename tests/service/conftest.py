import json
import os
import secrets
import shutil
import time
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import httpx
import huggingface_hub.constants  # noqa: F401  It reads the variables once, and must not keep those set below.
import pytest

from benchmarks.backends import postgresql, postgresql_programs, seaweedfs
from benchmarks.service.requests import Api
from evoprune import JobSpec
from evoprune.pruning.job.inputs import Inputs
from evoprune.service.scheduler import supervision
from evoprune.service.server import Server
from evoprune.service.settings import Settings
from evoprune.service.storage.backends import backends_at
from evoprune.service.storage.leases import Leases
from evoprune.service.storage.queue import Queue
from evoprune.workers.launch import launch
from evoprune.workers.lifeline import start_child
from tests.forking import fork_children
from tests.service.support import GPUS, HAS_LANDLOCK, SCRIPTED_MODULE
from tests.support import needs

ROOT = Path(__file__).parents[2]
REAL_MODULE = supervision._JOB_MODULE


@pytest.fixture(autouse=True)
def _contained(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Submitting an hf: model would ask the hub for its commit.
    monkeypatch.setattr("evoprune.service.cli.app._start_quickly", lambda: None)  # It retunes the whole process.


@pytest.fixture(scope="session")
def recorded(_job_files, tmp_path_factory):
    """The events and artifacts of one real job, which scripted jobs pass off as their own."""
    folder, events = tmp_path_factory.mktemp("recorded"), []
    files = {"weights": str(_job_files / "weights.safetensors"), "data": str(_job_files / "valid.npz")}
    spec = JobSpec(model="builtin:mlp", **files, budget="accuracy:2pt", generations=3, distill_steps=0, exclude="4.*")
    (folder / "artifacts").mkdir()
    launch(Inputs(spec), ["cpu"], folder / "artifacts", events.append, time.time(), in_process=True)
    (folder / "events.json").write_text(json.dumps([asdict(event) for event in events]))
    return folder


@pytest.fixture
def notes(recorded, tmp_path, monkeypatch):
    """The folder in which scripted jobs note what they were given, and wait for a file named `go`."""
    folder = tmp_path / "notes"
    folder.mkdir()
    monkeypatch.setenv("SCRIPT_NOTES", str(folder))
    monkeypatch.setenv("SCRIPT_RESULT", str(recorded))
    monkeypatch.setenv("EVOPRUNE_JOB_VARIABLES", "SCRIPT_*")
    monkeypatch.setenv("EVOPRUNE_SANDBOX_READ", str(recorded))
    monkeypatch.setenv("EVOPRUNE_SANDBOX_WRITE", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    return folder


@pytest.fixture
def seen(notes):
    """What a scripted job's attempt was given: its `job`, `environment` and `snapshot`."""
    return lambda attempt=1, seed=0: json.loads((notes / f"{seed}-{attempt - 1}.json").read_text())


@pytest.fixture(scope="session")
def new_database():
    needs(postgresql_programs() and find_spec("psycopg"), "PostgreSQL")
    with postgresql() as new:
        yield new


@pytest.fixture(scope="session")
def s3():
    needs(shutil.which("weed"), "SeaweedFS")
    with seaweedfs() as variables:
        yield variables


@pytest.fixture
def places(request, monkeypatch):
    """Sets the variables that lead to an empty database and store."""
    if getattr(request, "param", "").endswith("s3"):
        variables = request.getfixturevalue("s3") | {"EVOPRUNE_STORE_URL": f"s3://evoprune/{secrets.token_hex(6)}"}
        for name, value in (variables | {"EVOPRUNE_DATABASE_URL": request.getfixturevalue("new_database")()}).items():
            monkeypatch.setenv(name, value)


@pytest.fixture
def backends(places, tmp_path):
    with backends_at(tmp_path / "home", Settings()) as backends:
        yield backends


@pytest.fixture
def jobs(backends):
    return backends.jobs("local")


@pytest.fixture
def queue(backends):
    return Queue(backends.engine, backends.settings)


@pytest.fixture
def scheduler(backends):
    """A scheduler's leases, which run nothing."""
    return lambda name="s", devices=GPUS, **settings: Leases(backends.engine, Settings(**settings), name, devices)


@pytest.fixture
def serving(places, notes, tmp_path, monkeypatch):
    """Starts a server on the test's own home, database and store. With no devices it has no scheduler.

    Its jobs are those of `scripted_job`, unless they are `real`. Their processes are forked, unless `fresh`.
    """

    @contextmanager
    def serve(allow_code=True, devices=("cpu",), real=False, fresh=False, **settings):
        settings.setdefault("sandbox", HAS_LANDLOCK)
        monkeypatch.setattr(supervision, "start_child", start_child)
        if devices and not fresh:
            fork_children(monkeypatch, supervision.__name__)
        monkeypatch.setattr(supervision, "_JOB_MODULE", REAL_MODULE if real else SCRIPTED_MODULE)
        options = allow_code, Settings(**settings), bool(devices), list(devices)
        with (
            Server(tmp_path / "home", "127.0.0.1", 0, *options) as server,
            httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http,
        ):
            yield http

    return serve


@pytest.fixture
def http(serving):
    with serving() as http:
        yield http


@pytest.fixture
def uploaded(job):
    """Uploads the job's files, and gives the spec with their ids."""

    def upload(http, **changes):
        spec, client = job | changes, Api(http)
        path, _, name = spec["model"].rpartition(":")
        model = spec["model"] if path in ("builtin", "hf") else f"{client.upload(Path(path))}:{name}"
        return spec | {"model": model} | {field: client.upload(Path(spec[field])) for field in ("weights", "data")}

    return upload
