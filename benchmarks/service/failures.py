"""No job is lost, changed or run twice."""

import random
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import psutil

from benchmarks.service.cluster import cluster
from benchmarks.service.requests import Api

_KILLS, _JOBS, _SCHEDULERS = 50, 200, 4


def _result(job: dict[str, Any]) -> tuple[str, ...]:
    return job["status"], *(each["sha256"] for each in job["artifacts"] if each["name"] == "packed.safetensors")


def kills(variables: dict[str, str]) -> str:
    """A whole server and a further scheduler share the work. What is killed is started again.

    The cap on attempts is lifted: kills come faster than a job starts, and it would rightly give up on such a job.
    """
    chance, killed = random.Random(0), Counter[str]()
    with cluster(variables | {"EVOPRUNE_LEASE_SECONDS": "8", "EVOPRUNE_MAX_ATTEMPTS": str(_KILLS + 1)}) as running:
        server, client = running.serve(), Api(running.http)
        small = running.small_job() | {"budget": "accuracy:2pt", "workers": 2}
        specs = [small | {"generations": 300}, small | {"generations": 60, "rounds": 3, "epochs": 30}]
        for spec in specs:
            client.submit(**spec)
        unbroken, scheduler, kinds = list(map(_result, running.drain())), running.start("scheduler"), list[int]()
        while killed.total() < _KILLS:
            if not running.active():
                kinds.append(len(kinds) % len(specs))
                client.submit(**specs[kinds[-1]])
            time.sleep(chance.uniform(0.2, 9))
            with suppress(psutil.Error):  # A process may end at any moment.
                jobs = [child for each in (server, scheduler) for child in psutil.Process(each.pid).children()]
                parts = {"server": [server], "scheduler": [scheduler], "job's process": jobs}
                parts["member"] = [member for job in jobs for member in job.children()]
                part = chance.choice([name for name, processes in parts.items() if processes])
                chance.choice(parts[part]).kill()
                killed[part] += 1
                if part == "server":
                    server.wait()
                    server = running.serve()
                elif part == "scheduler":
                    scheduler.wait()
                    scheduler = running.start("scheduler")
        ended = running.drain()[len(specs) :]
    same = sum(_result(job) == unbroken[kind] for job, kind in zip(ended, kinds, strict=True))
    succeeded, attempts = sum(job["status"] == "succeeded" for job in ended), sum(job["attempt"] for job in ended)
    return (
        f"{killed.total()} kills {dict(killed)}: {succeeded} of {len(ended)} jobs succeeded, in {attempts} attempts; "
        f"{same} have the unbroken run's checkpoint; errors: {[job['error'] for job in ended if job['error']]}"
    )


def once(variables: dict[str, str]) -> str:
    with cluster(variables) as running:
        running.serve("--no-scheduler")
        spec = running.small_job() | {"target": "2x", "search": "rules", "method": "magnitude", "workers": 1}
        for _ in range(_SCHEDULERS):
            running.start("scheduler")
        for _ in range(_JOBS):
            Api(running.http).submit(**spec)
        jobs = running.drain()
        events = (running.http.get(f"/v1/jobs/{job['id']}/events").json()["data"] for job in jobs)
        starts = [sum(event["message"].startswith("Loading") for event in each) for each in events]
    single = sum((job["status"], job["attempt"], n) == ("succeeded", 1, 1) for job, n in zip(jobs, starts, strict=True))
    return f"{_SCHEDULERS} schedulers: {single} of {_JOBS} jobs succeeded and started exactly once"
