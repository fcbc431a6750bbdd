"""A real PostgreSQL and a real S3 server for a while, on loopback. The tests use them too."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httpx
from sqlalchemy import create_engine

_START_SECONDS = 90


def postgresql_programs() -> Path | None:
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]  # type: ignore[list-item]
    return Path(found[-1]).parent if found[-1] else None


@contextmanager
def postgresql() -> Iterator[Callable[[], str]]:
    """Gives a function that makes an empty database and returns its URL."""
    programs, options = postgresql_programs(), dict[str, Any](check=True, capture_output=True)
    assert programs is not None, "PostgreSQL is not installed."
    with tempfile.TemporaryDirectory(prefix="evoprune-pg-", dir="/tmp") as folder:  # A socket's path must be short.
        options["cwd"] = folder
        if os.geteuid() == 0:
            shutil.chown(folder, "postgres")
            options["user"] = "postgres"
        subprocess.run(
            [programs / "initdb", "-D", "data", "-U", "evoprune", "-A", "trust", "-E", "UTF8", "-N"], **options
        )
        control = [str(programs / "pg_ctl"), "-D", "data", "-l", "log", "-w"]
        settings = f"-k {folder} -c listen_addresses= -c timezone=Asia/Tokyo -c max_connections=200"
        subprocess.run([*control, "-o", settings, "start"], **options)
        admin = create_engine(f"postgresql+psycopg://evoprune@/postgres?host={folder}", isolation_level="AUTOCOMMIT")

        def database() -> str:
            with admin.connect() as connection:
                connection.exec_driver_sql(f"CREATE DATABASE {(name := f'd{secrets.token_hex(6)}')}")
            return f"postgresql://evoprune@/{name}?host={folder}"

        try:
            yield database
        finally:
            admin.dispose()
            subprocess.run([*control, "-m", "immediate", "stop"], **options)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def seaweedfs(key: str = "evoprune", secret: str = "evoprune") -> Iterator[dict[str, str]]:
    """Gives the AWS_ variables that lead to it. It makes a bucket at the first write."""
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    with tempfile.TemporaryDirectory(prefix="evoprune-s3-", dir="/tmp") as folder:
        identity = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}]}
        identities = {"identities": [identity | {"actions": ["Admin", "Read", "Write", "List"]}]}
        Path(folder, "s3.json").write_text(json.dumps(identities))
        flags = (
            f"-dir={folder} -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none "
            "-master.volumeSizeLimitMB=256 -volume.max=32 -volume.preStopSeconds=0 -filer -s3 -s3.port.iceberg=0 "
            f"-filer.localSocket={folder}/f.sock -s3.localSocket={folder}/s.sock -s3.config={folder}/s3.json"
        )
        command = ["weed", "server", *flags.split(), *(f"-{name}={port}" for name, port in ports.items())]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                wait_for_http(f"{(endpoint := f'http://127.0.0.1:{ports[names[0]]}')}/healthz", server)
                credentials = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
                yield credentials | {"AWS_ENDPOINT_URL": endpoint, "AWS_REGION": "us-east-1"}
            finally:
                server.kill()


def wait_for_http(url: str, process: "subprocess.Popen[Any]") -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if httpx.get(url, trust_env=False).is_success:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.1)
    raise RuntimeError(f"{url} never answered.")
