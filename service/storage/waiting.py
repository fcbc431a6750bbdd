"""The queue as the scheduling policy sees it, and why each job in it waits."""

import math
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, func, select

from evoprune.service.fairness import Waiting, in_turn, place_of
from evoprune.service.records import Job, Usage
from evoprune.service.settings import Settings
from evoprune.service.storage.devices import largest_offer, list_devices
from evoprune.service.storage.owners import held_devices, usage_of
from evoprune.service.storage.sql import Now, prefer_indexes
from evoprune.service.storage.tables import jobs, owners

READY = (jobs.c.status == "queued") & (jobs.c.not_before <= Now())
_QUEUED = (jobs.c.kind == "job") & (jobs.c.status == "queued")
_OWN_ORDER = jobs.c.priority.desc(), jobs.c.number
_HAS_BEGUN = jobs.c.attempt > 0


def _next_of_each_owner(*conditions: ColumnElement[bool]) -> Select[*tuple[Any, ...]]:
    """One look-up in an index for each owner, so its time does not grow with the queue."""
    own = select(jobs.c.number).where(jobs.c.kind == "job", READY, jobs.c.owner == owners.c.name, *conditions)
    first = own.order_by(*_OWN_ORDER).limit(1).correlate(owners).scalar_subquery()
    job = jobs.alias("next")
    return select(
        *(owners.c[name] for name in ("name", "stored_bytes", "max_stored_bytes", "max_devices", "served_at")),
        *(job.c[name] for name in ("id", "number", "workers", "fixed_devices", "changed_at")),
        Now().label("now"),
    ).join_from(owners, job, job.c.number == first)


_NEXT, _NEXT_BEGUN = _next_of_each_owner(), _next_of_each_owner(_HAS_BEGUN)


def waiting_jobs(connection: Connection, settings: Settings) -> list[Waiting]:
    """Each owner's next job, in turn. An owner who is over their quota only goes on with those that have begun."""
    prefer_indexes(connection)
    rows, over_quota = [], []
    for row in connection.execute(_NEXT).all():
        owner, stored_bytes, own_quota = row[:3]
        quota = settings.max_stored_bytes if own_quota is None else own_quota
        if quota is not None and stored_bytes > quota:
            over_quota.append(owner)
        else:
            rows.append(row)
    if over_quota:
        rows += connection.execute(_NEXT_BEGUN.where(owners.c.name.in_(over_quota))).all()
    held = held_devices(connection) if rows else {}
    return in_turn(_waiting(row, held, settings) for row in rows)


def _waiting(row: Sequence[Any], held: dict[str, int], settings: Settings) -> Waiting:
    # By position: with a hundred owners, reading the columns by name makes a grant a third slower.
    owner, _, _, own_limit, served_at, job_id, number, workers, fixed, queued_at, now = row
    limit, waited_seconds = own_limit or settings.max_devices, now - max(queued_at, served_at)
    return Waiting(
        owner, job_id, number, fixed or workers, held.get(owner, 0), limit, served_at, waited_seconds, bool(fixed)
    )


def explain_waiting(
    connection: Connection, settings: Settings, owner: str, queued: Sequence[Job], are_checks: bool
) -> None:
    """Set the `place` and `waiting_for` of that owner's jobs, and add the second to their messages."""
    if not queued:
        return
    # The pauses first: a job whose pause ends between the queries is then in both, rather than in neither.
    pausing = select(jobs.c.id, jobs.c.not_before - Now()).where(jobs.c.id.in_([job.id for job in queued]), ~READY)
    pauses = {job_id: seconds for job_id, seconds in connection.execute(pausing) if seconds > 0}
    usage = usage_of(connection, owner, settings)
    startable = select(jobs.c.id).where(_QUEUED, READY, jobs.c.owner == owner).order_by(*_OWN_ORDER)
    if usage.is_over_quota:
        startable = startable.where(_HAS_BEGUN)
    ahead = {job_id: count for count, job_id in enumerate(connection.scalars(startable))}
    rows = connection.execute(select(jobs.c.owner, func.count()).where(_QUEUED).group_by(jobs.c.owner))
    counts = {name: count for name, count in rows}  # noqa: C416
    waiting, devices = waiting_jobs(connection, settings), list_devices(connection)
    free, largest = sum(each.status == "free" for each in devices), largest_offer(connection)
    next_own = next((each for each in waiting if each.owner == owner), None)
    for job in queued:
        if job.id in ahead and next_own:
            job.place = place_of(owner, ahead[job.id], waiting, counts)
        if not devices:
            job.waiting_for = "a scheduler, since none is running"
        elif job.id in pauses:
            job.waiting_for = f"its next attempt, in {math.ceil(pauses[job.id])} s"
        elif are_checks:
            job.waiting_for = "a scheduler, each of which runs one check at a time"
        else:
            job.waiting_for = _obstacle(job.place, next_own, usage, free, len(devices), largest)
        earlier = "" if job.message.startswith("Waiting") else f". {job.message}"
        job.message = f"Waiting for {job.waiting_for}{earlier}"


def _obstacle(place: int | None, next_own: Waiting | None, usage: Usage, free: int, total: int, largest: int) -> str:
    if next_own is None or place is None:
        if usage.is_over_quota:
            return f"room, since you store {usage.stored_bytes:,} bytes and your limit is {usage.max_stored_bytes:,}"
        return "its start"  # It has left the queue this moment.
    wanted = next_own.needs(largest)
    if next_own.takes(largest) < wanted:
        return f"your other jobs, which hold {usage.devices} of the {usage.max_devices} devices that you may have"
    if place > 1:
        return f"{place - 1:,} earlier job{'s' * (place > 2)}, with {free} of {total} devices free"
    return f"{wanted} device{'s' * (wanted > 1)}, with {free} of {total} free"
