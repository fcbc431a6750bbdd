"""The API with many jobs, many clients, large files and odd requests."""

import hashlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import repeat
from pathlib import Path

import httpx
from sqlalchemy import insert, select

from benchmarks.service.cluster import Cluster, cluster
from benchmarks.service.requests import Api
from evoprune.service.storage.database import open_database
from evoprune.service.storage.tables import jobs

_CLIENTS, _STREAMED_MEGABYTES = 50, 2000


def _finished_job(running: Cluster) -> str:
    client = Api(running.http)
    return client.wait(client.submit(**running.small_job(), target="2x", search="rules", workers=1))["id"]


def _milliseconds(http: httpx.Client, path: str) -> float:
    times = []
    for _ in range(40):
        started = time.perf_counter()
        http.get(path).raise_for_status()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def listing(variables: dict[str, str]) -> str:
    """The stored jobs are copies of a real one, with its report."""
    with cluster(variables) as running:
        running.serve()
        job_id, timings = _finished_job(running), []
        paths = {"list": "/v1/jobs?limit=50", "filtered list": "/v1/jobs?status=failed", "status": f"/v1/jobs/{job_id}"}
        engine = open_database(variables.get("EVOPRUNE_DATABASE_URL") or running.home / "evoprune.db")
        for numbers in (range(1, 100), range(100, 100_000)):
            with engine.begin() as connection:
                row = {
                    k: v for k, v in connection.execute(select(jobs).limit(1)).one()._asdict().items() if k != "number"
                }
                for start in range(0, len(numbers), 5000):
                    connection.execute(insert(jobs), [row | {"id": f"job_{n}"} for n in numbers[start : start + 5000]])
            timings.append({name: _milliseconds(running.http, path) for name, path in paths.items()})
        engine.dispose()
    ratios = (f"{name} {timings[1][name] / timings[0][name]:.2f}x ({timings[1][name]:.1f} ms)" for name in paths)
    return f"100,000 jobs against 100: {', '.join(ratios)}"


def starting(variables: dict[str, str]) -> str:
    """Whole commands of the client, from their start to their end, beside an interpreter that only imports torch."""
    with cluster(variables) as running, tempfile.TemporaryDirectory() as out:
        running.serve()
        job_id, server = _finished_job(running), f"--server={running.http.base_url}"
        commands = {name: [name, job_id] for name in ("status", "cancel")} | {"jobs": ["jobs"]}
        commands["pull"] = ["pull", job_id, f"--out={out}"]
        lines = {name: [sys.executable, "-m", "evoprune", *each, server] for name, each in commands.items()}
        lines["import torch"] = [sys.executable, "-c", "import torch"]
        run = partial(subprocess.run, check=True, capture_output=True)
        seconds = {name: timeit.repeat(partial(run, line), number=1, repeat=9) for name, line in lines.items()}
    return ", ".join(f"{name} {statistics.median(each):.2f} s" for name, each in seconds.items())


def polling(variables: dict[str, str]) -> str:
    with cluster(variables) as running, ThreadPoolExecutor(_CLIENTS) as threads:
        running.serve()
        job_id = Api(running.http).submit(**running.small_job(), target="3x", generations=200, workers=1)

        def poll(_: int) -> list[bool]:
            answers, status = [], "queued"
            while status in ("queued", "running"):
                try:
                    running.http.get(f"/v1/jobs/{job_id}/events?limit=20").raise_for_status()
                    status = running.http.get(f"/v1/jobs/{job_id}").raise_for_status().json()["status"]
                    answers.append(True)
                except httpx.HTTPError:
                    answers.append(False)
                time.sleep(0.1)
            return answers

        answers = [answer for each in threads.map(poll, range(_CLIENTS)) for answer in each]
        status = running.jobs()[0]["status"]
    return f"{_CLIENTS} clients: {answers.count(False)} errors in {len(answers):,} polls; the job {status}"


def streaming(variables: dict[str, str]) -> str:
    """The upload is then downloaded in the place of an artifact."""
    with cluster(variables) as running:
        status = Path(f"/proc/{running.serve().pid}/status")
        job_id, digest = _finished_job(running), hashlib.sha256()
        before = int(re.findall(r"VmRSS:\s*(\d+)", status.read_text())[0])
        file = running.http.post("/v1/files", content=repeat(bytes(range(250)) * 4000, _STREAMED_MEGABYTES)).json()
        engine = open_database(variables.get("EVOPRUNE_DATABASE_URL") or running.home / "evoprune.db")
        with engine.begin() as connection:
            values = f"'{job_id}', 'large', 'files/{file['id']}/content', {file['size_bytes']}, '{file['sha256']}'"
            connection.exec_driver_sql(f"INSERT INTO artifacts VALUES ({values})")
        engine.dispose()
        with running.http.stream("GET", f"/v1/jobs/{job_id}/artifacts/large") as response:
            for chunk in response.iter_bytes():
                digest.update(chunk)
        grown = int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) - before
    whole = "whole" if digest.hexdigest() == file["sha256"] else "DAMAGED"
    return f"{file['size_bytes'] / 1e9:.0f} GB up and down, {whole}: the API's memory grew by {grown / 1000:.0f} MB"


def fuzzing(variables: dict[str, str]) -> str:
    with cluster(variables) as running:
        server = running.serve()
        _finished_job(running)
        server.terminate()
        server.wait()
        running.serve("--no-scheduler")  # A generated spec may name a model on the hub, and is not to be run.
        program, url = Path(sys.executable).with_name("schemathesis"), f"{running.http.base_url}/openapi.json"
        flags = "--checks=not_a_server_error", "--max-examples=50", "--seed=0", "--exclude-path-regex=stream$"
        done = subprocess.run([program, "run", url, *flags], cwd=running.home, capture_output=True, text=True)
        counts = re.findall(r'request_seconds_count\{.*status="(\d)\d\d"\} (\S+)', running.http.get("/metrics").text)
    print(done.stdout, file=sys.stderr)
    failed = sum(float(count) for digit, count in counts if digit == "5")
    return f"Schemathesis: {failed:.0f} answers with 5xx in {sum(float(count) for _, count in counts):,.0f} requests"
