"""The devices that schedulers offer, who holds them, and so why a job waits."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime

from sqlalchemy import Connection, select

from evoprune.service.records import Job, WorkerRecord
from evoprune.service.storage.queue import READY
from evoprune.service.storage.sql import Now
from evoprune.service.storage.tables import grants, jobs, schedulers

_COUNTED = 100  # jobs ahead


def list_workers(connection: Connection, owner: str | None = None) -> list[WorkerRecord]:
    """Each device once. A job is named only to its owner."""
    query = select(grants.c.device_id, grants.c.job_id, jobs.c.owner).outerjoin(jobs, jobs.c.id == grants.c.job_id)
    held, workers = {row.device_id: row for row in connection.execute(query)}, {}
    for row in connection.execute(select(schedulers).where(schedulers.c.lease_ends > Now()).order_by("heartbeat")):
        for device_id, device in row.devices.items():
            grant, heartbeat = held.get(device_id), datetime.fromtimestamp(row.heartbeat, UTC)
            workers[device_id] = WorkerRecord(
                id=device_id,
                host=row.host,
                device=device,
                status="busy" if grant else "free",
                job_id=grant.job_id if grant and grant.owner == owner else None,
                scheduler_id=row.id,
                heartbeat_at=heartbeat,
            )
    return [workers[device_id] for device_id in sorted(workers)]


def explain_waiting(connection: Connection, queued: Sequence[Job]) -> None:
    """Set each one's `waiting_for`, and add it to the message."""
    if not queued:
        return
    workers = list_workers(connection)
    free = sum(each.status == "free" for each in workers)
    # The pauses first: a job whose pause ends between the two queries is then in both, rather than in neither.
    pausing = select(jobs.c.id, jobs.c.not_before - Now()).where(jobs.c.id.in_([job.id for job in queued]), ~READY)
    pauses = {job_id: seconds for job_id, seconds in connection.execute(pausing) if seconds > 0}
    first = list(connection.scalars(select(jobs.c.id).where(READY).order_by("number").limit(_COUNTED)))
    for job in queued:
        ahead, wanted = first.index(job.id) if job.id in first else None, min(job.spec.get("workers", 1), len(workers))
        if not workers:
            job.waiting_for = "a scheduler, since none is running"
        elif job.id in pauses:
            job.waiting_for = f"its next attempt, in {math.ceil(pauses[job.id])} s"
        elif ahead is None:
            job.waiting_for = f"{_COUNTED} or more earlier jobs"
        elif ahead:
            job.waiting_for = f"{ahead} earlier job{'s' * (ahead > 1)}, with {free} of {len(workers)} devices free"
        else:
            job.waiting_for = f"{wanted} device{'s' * (wanted > 1)}, with {free} of {len(workers)} free"
        earlier = "" if job.message.startswith("Waiting") else f". {job.message}"
        job.message = f"Waiting for {job.waiting_for}{earlier}"
