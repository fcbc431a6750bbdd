"""No job is lost, changed or run twice, no webhook is lost, and no byte is miscounted."""

import json
import random
import subprocess
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from typing import Any

import psutil

from benchmarks.service.cluster import Cluster, cluster
from benchmarks.service.receiver import Received, receiver
from benchmarks.service.requests import Api
from evoprune.service.storage.backends import Backends
from evoprune.service.storage.keys import Keys

_JOBS, _OWNERS, _LONG_EVERY = 200, 4, 25
_SETTINGS = {
    "EVOPRUNE_LEASE_SECONDS": "8",
    "EVOPRUNE_MAX_ATTEMPTS": "50",  # Kills can come faster than a job starts, and it would rightly give up then.
    "EVOPRUNE_TURN_SECONDS": "2",
    "EVOPRUNE_RETRY_SECONDS": "0.2",
    "EVOPRUNE_ORPHAN_SECONDS": "20",
    "EVOPRUNE_MAX_STORED_BYTES": "10GB",
    "EVOPRUNE_WEBHOOK_HOSTS": "127.0.0.1",
}
_SETTLING_SECONDS = 120  # for the last webhooks, and for what killed writers left in the store


def kills(variables: dict[str, str]) -> str:
    """A whole server and a further scheduler share four owners' jobs. The webhooks' host refuses one in five."""
    chance = random.Random(0)
    with (
        receiver(lambda: 503 if chance.random() < 0.2 else 204) as (url, received),
        cluster(variables | _SETTINGS) as running,
        running.backends() as backends,
    ):
        keys = {f"owner {n}": Keys(backends.engine).create(f"owner {n}")[1] for n in range(_OWNERS)}
        server, specs = running.serve(), {}
        for owner, key in keys.items():
            running.http.headers["Authorization"] = f"Bearer {key}"
            small = running.small_job() | {"workers": 1, "webhook": url}
            specs[owner] = {
                "short": small | {"target": "2x", "search": "rules", "method": "magnitude"},
                "long": small | {"budget": "accuracy:2pt", "generations": 600},
            }
        api = Api(running.http)
        unbroken = {name: _checkpoint(api.wait(api.submit(**spec))) for name, spec in specs[owner].items()}
        submitted = {}
        for number in range(_JOBS):
            owner, name = f"owner {number % _OWNERS}", "short" if number % _LONG_EVERY else "long"
            running.http.headers["Authorization"] = f"Bearer {keys[owner]}"
            submitted[api.submit(**specs[owner][name])] = owner, name
        killed = _kill_until_all_have_ended(running, backends, list(keys), server, chance)

        deadline = time.monotonic() + _SETTLING_SECONDS
        while time.monotonic() < deadline and (submitted.keys() - _told(received) or _miscounted_bytes(backends)):
            time.sleep(2)
        jobs = {job_id: backends.jobs(owner).get(job_id).model_dump() for job_id, (owner, _) in submitted.items()}
        same = sum(_checkpoint(jobs[job_id]) == unbroken[name] for job_id, (_, name) in submitted.items())
        once = sum(_ran_once(backends, owner, job_id) for job_id, (owner, _) in submitted.items())
        attempts = [each for job_id, (owner, _) in submitted.items() for each in backends.jobs(owner).attempts(job_id)]
        return (
            f"{killed.total()} kills {dict(killed)}. Of {_JOBS} jobs, {once} succeeded exactly once, {same} have the "
            f"unbroken run's checkpoint and {len(submitted.keys() & _told(received))} had their webhook delivered. "
            f"{len(attempts)} attempts, of which {sum('gave way' in str(each.message) for each in attempts)} gave way. "
            f"Bytes counted less those stored: {_miscounted_bytes(backends)}. "
            f"Errors: {[job['error'] for job in jobs.values() if job['error']]}"
        )


def _kill_until_all_have_ended(
    running: Cluster, backends: Backends, owners: list[str], server: "subprocess.Popen[bytes]", chance: random.Random
) -> Counter[str]:
    """What is killed is started again."""
    killed, scheduler = Counter[str](), running.start("scheduler")
    statuses: Any = "queued", "running", "queued"
    while any(backends.jobs(owner).page(None, 1, status).data for status in statuses for owner in owners):
        time.sleep(chance.uniform(0.2, 15))
        with suppress(psutil.Error):  # A process may end at any moment.
            jobs = [child for each in (server, scheduler) for child in psutil.Process(each.pid).children()]
            parts = {"server": [server], "scheduler": [scheduler], "job's process": jobs}
            part = chance.choice([name for name, processes in parts.items() if processes])
            chance.choice(parts[part]).kill()
            killed[part] += 1
            if part == "server":
                server.wait()
                server = running.serve()
            elif part == "scheduler":
                scheduler.wait()
                scheduler = running.start("scheduler")
    return killed


def _checkpoint(job: dict[str, Any]) -> list[str]:
    return [each["sha256"] for each in job["artifacts"] if each["name"] == "packed.safetensors"]


def _ran_once(backends: Backends, owner: str, job_id: str) -> bool:
    """No attempt wrote after the next had begun, and only one ended the job."""
    events = backends.jobs(owner).events(job_id, 0, 10**6).data
    ends = [
        each.data["status"]
        for each in events
        if each.data.get("status", "queued") != "queued" and each.kind == "status"
    ]
    return ends == ["succeeded"] and all(one.attempt <= other.attempt for one, other in pairwise(events))


def _told(received: list[Received]) -> set[str]:
    return {json.loads(each.body)["data"]["id"] for each in received if each.status < 300}


def _miscounted_bytes(backends: Backends) -> int:
    counted = sum(backends.owners.usage(name).stored_bytes for name in backends.owners.names())
    return counted - sum(backends.store.sizes().values())
