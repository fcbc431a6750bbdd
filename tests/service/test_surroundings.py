"""Databases, stores and systems that differ from the usual ones."""

import io
import os
import sqlite3
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sqlalchemy import create_engine, inspect, make_url

import evoprune
from evoprune import SpecError
from evoprune.__main__ import main
from evoprune.pruning.runtime import cgroups
from evoprune.service.settings import Settings
from evoprune.service.storage import store as store_module
from evoprune.service.storage.database import open_database
from evoprune.service.storage.store import Store, StoreError


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    return f"sqlite:///{tmp_path}/d.db" if request.param == "sqlite" else request.getfixturevalue("new_database")()


def run_sql(url, *statements):
    """As another application would. Gives the last statement's rows, and the names of the tables."""
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        result = [connection.exec_driver_sql(each) for each in statements][-1]
        found = (result.all() if result.returns_rows else []), inspect(connection).get_table_names()
    engine.dispose()
    return found


def usual_version_table(revision):
    return (
        "CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)",
        f"INSERT INTO alembic_version VALUES ('{revision}')",
    )


@pytest.mark.parametrize("theirs", ["ae1027a6acf", "0002"])
def test_another_applications_revision_is_neither_read_nor_changed(url, theirs):
    run_sql(url, *usual_version_table(theirs))
    for _ in range(2):
        open_database(url).dispose()
    rows, tables = run_sql(url, "SELECT * FROM alembic_version")
    assert rows == [(theirs,)] and {"files", "owners"} <= set(tables)


def test_another_applications_table_with_one_of_our_names_is_named(url):
    run_sql(url, *usual_version_table("0002"), "CREATE TABLE jobs (id INTEGER)")
    with pytest.raises(SpecError, match="another application's tables .*: jobs"):
        open_database(url)
    assert sorted(run_sql(url, "SELECT 1")[1]) == ["alembic_version", "jobs"]


def test_a_database_with_its_revision_in_alembics_usual_table_is_upgraded(url):
    open_database(url, "0002").dispose()
    key = "INSERT INTO keys (id, owner, sha256) VALUES ('key_1', 'ann', 'h')"
    run_sql(url, "DROP TABLE evoprune_version", *usual_version_table("0002"), key)
    for _ in range(2):
        open_database(url).dispose()
    rows, tables = run_sql(url, "SELECT owner FROM keys")
    assert rows == [("ann",)] and "owners" in tables and "alembic_version" not in tables


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_that_is_not_utf8_is_refused(new_database, encoding):
    name = make_url(url := new_database()).database
    run_sql(url, f"CREATE DATABASE {name}x ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    with pytest.raises(SpecError, match=f"encoding {encoding}.*createdb"):
        open_database(url.replace(name, f"{name}x"))


def test_an_old_sqlite_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(SpecError, match="3.35 or later.*PostgreSQL"):
        open_database(tmp_path / "d.db")


class Bucket(BaseHTTPRequestHandler):
    """It has no bulk delete."""

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.slow_downs:
            self.server.slow_downs -= 1
            return self.answer(503, "<Error><Code>SlowDown</Code></Error>")
        self.server.keys.add(self.path.removeprefix("/bucket/"))
        return self.answer(200)

    def do_GET(self):
        entry = "<Contents><Key>{}</Key><Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
        self.answer(200, f"<ListBucketResult>{''.join(map(entry.format, self.server.keys))}</ListBucketResult>")

    def do_DELETE(self):
        if self.server.deletes:
            self.server.keys.discard(self.path.removeprefix("/bucket/"))
        self.answer(204 if self.server.deletes else 403)

    def answer(self, status, body=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.keys, server.slow_downs, server.deletes = set(), 0, True
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        variables = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        for name, value in (variables | {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}).items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


def test_retries_last_as_long_as_they_should(bucket, monkeypatch):
    monkeypatch.setattr(store_module, "_RETRY_SECONDS", 1.0)
    store, began = Store("s3://bucket"), time.monotonic()
    bucket.slow_downs = 10**6
    with pytest.raises(StoreError):
        store.put("a", io.BytesIO(b"a"))
    assert time.monotonic() - began >= 1.0
    bucket.slow_downs = 1
    store.put("a", io.BytesIO(b"a"))
    assert bucket.keys == {"a"}


def test_a_store_needs_no_bulk_delete_but_must_allow_deleting(bucket):
    store = Store("s3://bucket")
    for key in ("jobs/1/a", "jobs/1/b"):
        store.put(key, io.BytesIO(b"a"))
    store.delete("jobs/1")
    assert bucket.keys == set()
    bucket.deletes = False
    with pytest.raises(SpecError, match="s3:DeleteObject"):
        Store("s3://bucket")


def test_a_profile_is_refused_unless_keys_outrank_it(bucket, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "research")
    Store("s3://bucket")
    monkeypatch.setattr(store_module, "S3Store", None)  # No client may be made without credentials.
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(SpecError, match="^AWS_PROFILE.*export-credentials --profile research"):
        Store("s3://bucket")


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/", {"memory.max": 1000}),
        ("0::/pods/one", {"pods/one/memory.max": "max", "pods/memory.max": 1000}),
        ("4:memory:/docker/one\n0::/", {"memory/memory.limit_in_bytes": 1000}),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 1000, "memory/memory.limit_in_bytes": 2**63 - 4096}),
    ],
)
def test_the_memory_limit_follows_the_containers(tmp_path, monkeypatch, own, limits):
    for name, text in (limits | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_GROUPS", tmp_path)
    assert Settings().max_job_memory_bytes == 900


def test_windows_is_told_what_is_supported(monkeypatch, capsys):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    monkeypatch.setattr(sys, "argv", ["evoprune", "demo"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "WSL 2" in capsys.readouterr().err
    with pytest.raises(SpecError, match="evoprune.prune needs Linux or macOS"):
        evoprune.__getattr__("prune")


def test_the_client_and_the_help_import_nothing_that_windows_lacks():
    code = (
        "import subprocess, sys; sys.modules.update(fcntl=None); "
        "sys.modules['evoprune.pruning.runtime.memory'] = None; "  # It opens the C library.
        "from evoprune import Client; from evoprune.__main__ import main; main()"
    )
    done = subprocess.run([sys.executable, "-Pc", code, "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and "submit" in done.stdout, done.stderr
