from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from service.client import Client
from service.server import Server


@contextmanager
def _serving(home, allow_code=True, devices=("cpu",)):
    with (
        Server(home, "127.0.0.1", 0, allow_code, list(devices)) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http,
    ):
        yield http


@pytest.fixture
def serving(tmp_path):
    """Starts a server on the test's own home folder."""
    return lambda **options: _serving(tmp_path / "home", **options)


@pytest.fixture
def http(serving):
    with serving() as http:
        yield http


@pytest.fixture
def uploaded(job):
    """Uploads the job's files, and gives the spec with their ids."""

    def upload(http, **changes):
        spec, client = job | changes, Client(http)
        path, _, name = spec["model"].rpartition(":")
        model = spec["model"] if path == "builtin" else f"{client.upload(Path(path))}:{name}"
        return spec | {"model": model} | {field: client.upload(Path(spec[field])) for field in ("weights", "data")}

    return upload
