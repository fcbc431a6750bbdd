"""The one place where a job's status changes, with all that follows from it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, func, insert, update

from evoprune.pruning.runtime.events import Event, Kind
from evoprune.service.records import ACTIVE, Status
from evoprune.service.settings import Settings
from evoprune.service.storage.hub_tokens import erase_token
from evoprune.service.storage.outbox import add_webhook
from evoprune.service.storage.snapshots import drop_snapshot
from evoprune.service.storage.sql import Now
from evoprune.service.storage.tables import attempts, events, jobs, owners

_COMES_FROM: dict[Status, tuple[Status, ...]] = {
    "queued": ("running", "failed"),
    "running": ("queued",),
    "succeeded": ("running",),
    "failed": ("running",),
    "cancelled": ("queued", "running"),
}


def transition(
    connection: Connection,
    settings: Settings,
    which: ColumnElement[bool],
    status: Status,
    message: str,
    *,
    devices: Sequence[str] = (),
    event_kind: Kind = "status",
    **values: Any,
) -> Row[Any] | None:
    """Gives the job's new row, or None if `which` matches no job that may take that status.

    `values` are further columns. `devices` are the ids of those that a new attempt gets.
    """
    values |= {"status": status, "message": message, "changed_at": Now()}
    values["finished_at"] = None if status in ACTIVE else func.now()
    if status == "running":
        values |= {"attempt": jobs.c.attempt + 1, "started_at": func.coalesce(jobs.c.started_at, func.now())}
    statement = update(jobs).where(which, jobs.c.status.in_(_COMES_FROM[status]))
    job = connection.execute(statement.values(values).returning(jobs)).first()
    if job is None:
        return None

    if status == "running":
        connection.execute(insert(attempts).values(job_id=job.id, number=job.attempt, devices=list(devices)))
        moves_devices = True
    else:
        unfinished = update(attempts).filter_by(job_id=job.id, finished_at=None)
        moves_devices = connection.execute(unfinished.values(finished_at=func.now(), message=message)).rowcount > 0
        event = Event(job.phase or "check", event_kind, message, data={"status": status})
        connection.execute(insert(events).values(job_id=job.id, attempt=job.attempt, **asdict(event)))
    if moves_devices and job.kind == "job":
        connection.execute(update(owners).filter_by(name=job.owner).values(served_at=Now()))
    if status not in ACTIVE:
        _close(connection, settings, job)
    return job


def _close(connection: Connection, settings: Settings, job: Row[Any]) -> None:
    erase_token(connection, job.id)
    if job.status != "failed":  # A failed job can be resumed.
        drop_snapshot(connection, job.id, settings)
    if job.webhook:
        add_webhook(connection, job)
