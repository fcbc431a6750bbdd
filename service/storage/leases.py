"""Which scheduler holds which job and which devices, and until when."""

import socket
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from sqlalchemy import Engine, delete, func, insert, select, tuple_, update
from sqlalchemy.exc import IntegrityError

from evoprune.service.settings import Settings
from evoprune.service.storage.queue import READY, Claim, ClaimLostError, Queue
from evoprune.service.storage.sql import Now
from evoprune.service.storage.tables import grants, jobs, schedulers

Held = tuple[str, int]  # a job's id and attempt
_MARGIN = 1.25  # A job's process gives up after one lease without a heartbeat, and so before its lease has ended.


class Leases:
    """One scheduler's. `devices` maps the ids that all schedulers share to the names that torch knows."""

    def __init__(self, engine: Engine, settings: Settings, scheduler_id: str, devices: dict[str, str]) -> None:
        self._engine, self._id, self._devices = engine, scheduler_id, devices
        self._queue, self._ends = Queue(engine, settings), Now() + _MARGIN * settings.lease_seconds

    def next_job(self) -> tuple[str, dict[str, Any]] | None:
        """The id and spec of the job that has waited longest, and is not pausing after an error."""
        query = select(jobs.c.id, jobs.c.spec).where(READY).order_by(jobs.c.number).limit(1)
        with self._engine.connect() as connection:
            row = connection.execute(query).first()
        return (row.id, row.spec) if row else None

    def free(self) -> list[str]:
        with self._engine.connect() as connection:
            taken = set(connection.scalars(select(grants.c.device_id)))
        return [device_id for device_id in self._devices if device_id not in taken]

    def claim(self, job_id: str, device_ids: Collection[str]) -> Claim | None:
        """The job and all these devices, or None if someone was quicker for any."""
        lease = {"scheduler_id": self._id, "lease_ends": self._ends}
        values = {"status": "running", "attempt": jobs.c.attempt + 1, "message": "Starting", **lease}
        statement = update(jobs).where(jobs.c.id == job_id, READY)
        statement = statement.values(**values, started_at=func.coalesce(jobs.c.started_at, func.now()))
        try:
            with self._engine.begin() as connection:
                row = connection.execute(statement.returning(jobs)).first()
                for device_id in sorted(device_ids) if row else ():
                    assert row is not None
                    grant = {"device_id": device_id, "job_id": job_id, "attempt": row.attempt}
                    connection.execute(insert(grants).values(**grant, **lease))
        except IntegrityError:
            return None
        return Claim.of(row) if row else None

    def held(self) -> set[Held]:
        query = select(jobs.c.id, jobs.c.attempt).filter_by(status="running", scheduler_id=self._id)
        with self._engine.connect() as connection:
            return {(row.id, row.attempt) for row in connection.execute(query)}

    def renew(self, running: Collection[Held]) -> set[Held]:
        """The heartbeat. Gives those that are still held. A lease that has ended is never renewed."""
        renewed = set()
        with self._engine.begin() as connection:
            alive = {"heartbeat": Now(), "lease_ends": self._ends}
            if not connection.execute(update(schedulers).filter_by(id=self._id).values(alive)).rowcount:
                facts = {"id": self._id, "host": socket.gethostname(), "devices": self._devices}
                connection.execute(insert(schedulers).values(**facts, **alive))
            if running:
                ours = tuple_(jobs.c.id, jobs.c.attempt).in_(list(running)) & (jobs.c.lease_ends > Now())
                statement = update(jobs).filter_by(status="running").where(ours).values(lease_ends=self._ends)
                renewed = {
                    (row.id, row.attempt) for row in connection.execute(statement.returning(jobs.c.id, jobs.c.attempt))
                }
                granted = tuple_(grants.c.job_id, grants.c.attempt).in_(list(running))
                connection.execute(update(grants).where(granted).values(lease_ends=self._ends))
        return renewed

    def release(self, claim: Claim) -> None:
        """Its devices, once its processes have ended."""
        with self._engine.begin() as connection:
            connection.execute(delete(grants).filter_by(job_id=claim.job_id, attempt=claim.attempt))

    def expire(self, scheduler_id: str) -> None:
        """For a scheduler that is known to have ended."""
        with self._engine.begin() as connection:
            connection.execute(delete(schedulers).filter_by(id=scheduler_id))
            connection.execute(update(jobs).filter_by(status="running", scheduler_id=scheduler_id).values(lease_ends=0))
            connection.execute(delete(grants).filter_by(scheduler_id=scheduler_id))

    def recover(self) -> None:
        """Take back what any scheduler's leases have stopped covering."""
        ended = jobs.c.lease_ends <= Now()
        with self._engine.connect() as connection:
            rows = connection.execute(select(jobs).filter_by(status="running").where(ended)).all()
        for row in rows:
            with suppress(ClaimLostError):
                self._queue.retry(Claim.of(row), "Its scheduler died or lost the database.", lapsed=ended)
        for table in (grants, schedulers):
            with self._engine.begin() as connection:
                connection.execute(delete(table).where(table.c.lease_ends <= Now()))
