import secrets
import shutil
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import httpx
import pytest

from benchmarks.backends import postgresql, postgresql_programs, seaweedfs
from benchmarks.service.requests import Api
from evoprune.service.server import Server
from evoprune.service.settings import Settings
from evoprune.service.storage.backends import backends_at
from tests.support import needs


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


@pytest.fixture(params=["sqlite and a folder", "postgresql and s3"])
def places(request, monkeypatch):
    """Sets the variables that lead to an empty database and store."""
    if request.param.endswith("s3"):
        variables = request.getfixturevalue("s3") | {"EVOPRUNE_STORE_URL": f"s3://evoprune/{secrets.token_hex(6)}"}
        for name, value in (variables | {"EVOPRUNE_DATABASE_URL": request.getfixturevalue("new_database")()}).items():
            monkeypatch.setenv(name, value)


@pytest.fixture
def backends(places, tmp_path):
    with backends_at(tmp_path / "home", Settings()) as backends:
        yield backends


@pytest.fixture
def serving(places, tmp_path):
    """Starts a server on the test's own home, database and store. With no devices it has no scheduler."""

    @contextmanager
    def serve(allow_code=True, devices=("cpu",), **settings):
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
        model = spec["model"] if path == "builtin" else f"{client.upload(Path(path))}:{name}"
        return spec | {"model": model} | {field: client.upload(Path(spec[field])) for field in ("weights", "data")}

    return upload
