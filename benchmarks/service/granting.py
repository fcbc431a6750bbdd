"""How long a scheduler takes to grant a device, with a short queue and with a long one."""

import statistics
import time

from sqlalchemy import delete, insert, select

from benchmarks.service.cluster import cluster
from evoprune.service.storage.backends import Backends
from evoprune.service.storage.leases import Leases
from evoprune.service.storage.queue import Queue
from evoprune.service.storage.tables import jobs, owners
from evoprune.service.submission import Submission

_QUEUES = (100, 1), (100, 100), (10_000, 100)  # jobs, and the owners who share them
_TURNS, _GRANTS = 5, 40


def granting(variables: dict[str, str]) -> str:
    """The whole of it is timed: choosing the job, and the transaction. The queues are measured in turns."""
    times: dict[tuple[int, int], list[float]] = {each: [] for each in _QUEUES}
    with cluster(variables) as running, running.backends() as backends:
        for _ in range(_TURNS):
            for queue, found in times.items():
                _fill(backends, *queue)
                found += _grant_seconds(backends)
    one_owner, short, long = (1000 * statistics.median(each) for each in times.values())
    return (
        f"{long:.1f} ms with 10,000 jobs of 100 owners: {long / short:.2f}x the time with 100 jobs of theirs, and "
        f"{long / one_owner:.2f}x that with 100 jobs of one owner"
    )


def _fill(backends: Backends, count: int, owner_count: int) -> None:
    with backends.engine.begin() as connection:
        for table in (jobs, owners):
            connection.execute(delete(table))
    backends.jobs("owner 0").submit(Submission(model="builtin:mlp", data="file_0", target="2x", workers=1), [])
    with backends.engine.begin() as connection:
        row = {
            name: each for name, each in connection.execute(select(jobs)).one()._asdict().items() if name != "number"
        }
        copies = [row | {"id": f"job_{n}", "owner": f"owner {n % owner_count}"} for n in range(1, count)]
        connection.execute(insert(jobs), copies)
        for number in range(1, owner_count):
            connection.execute(insert(owners).values(name=f"owner {number}"))


def _grant_seconds(backends: Backends) -> list[float]:
    leases, seconds = Leases(backends.engine, backends.settings, "scheduler", {"gpu": "cuda:0"}), []
    for _ in range(_GRANTS):
        started = time.perf_counter()
        grant = leases.claim_job()
        seconds.append(time.perf_counter() - started)
        assert grant is not None
        leases.release(grant.claim)
        Queue(backends.engine, backends.settings).hand_back(grant.claim)
    return seconds
