"""Which scheduler holds which job and which devices, and until when."""

import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Engine, delete, insert, select, tuple_, update

from evoprune.service.fairness import Waiting, for_scheduler, must_give_way, next_grant
from evoprune.service.settings import Settings
from evoprune.service.storage.devices import largest_offer
from evoprune.service.storage.owners import held_devices
from evoprune.service.storage.queue import Claim, ClaimLostError, Queue
from evoprune.service.storage.sql import Now, take_turns
from evoprune.service.storage.tables import grants, jobs, reservations, schedulers, tickets
from evoprune.service.storage.transitions import transition
from evoprune.service.storage.waiting import READY, waiting_jobs
from evoprune.workers.devices import grant

Held = tuple[str, int]  # a job's id and attempt
_Choice = tuple[str, list[str]]  # a job's id and the ids of its devices
_MARGIN = 1.25  # A job's process gives up after one lease without a heartbeat, and so before its lease has ended.
_GAVE_WAY = "It gave way to an owner who had no device, and will go on from its snapshot."


@dataclass(frozen=True)
class Grant:
    claim: Claim
    devices: list[str]  # as torch names them


class Leases:
    """One scheduler's. `devices` maps the ids that all schedulers share to the names that torch knows."""

    def __init__(self, engine: Engine, settings: Settings, scheduler_id: str, devices: dict[str, str]) -> None:
        self._engine, self._settings, self._id, self._devices = engine, settings, scheduler_id, devices
        self._queue, self._ends = Queue(engine, settings), Now() + _MARGIN * settings.lease_seconds

    def claim_job(self, before: Callable[[], None] = lambda: None) -> Grant | None:
        """The job whose turn it is, if one can start here. `before` is called once there is one."""
        return self._claim(self._next_job, before)

    def claim_check(self) -> Grant | None:
        """The oldest. It borrows a GPU that no job waits for, and otherwise runs beside the jobs, on no device."""
        return self._claim(self._next_check, lambda: None)

    def give_way(self, claim: Claim, devices: int, needs_as_many: bool) -> bool:
        """Queue the job again if the policy says so. It keeps its devices until they are released."""
        with self._engine.connect() as connection:
            if not self._must_give_way(connection, claim, devices):
                return False
        with self._engine.begin() as connection:
            take_turns(connection, "scheduling")
            if not self._must_give_way(connection, claim, devices):
                return False
            fixed = devices if needs_as_many else None
            return bool(transition(connection, self._settings, claim.held, "queued", _GAVE_WAY, fixed_devices=fixed))

    def _claim(self, choose: Callable[[Connection], _Choice | None], before: Callable[[], None]) -> Grant | None:
        with self._engine.connect() as connection:  # As a rule there is none, which needs no lock.
            if choose(connection) is None:
                return None
        before()
        with self._engine.begin() as connection:
            take_turns(connection, "scheduling")  # Otherwise two schedulers could each give an owner their last device.
            if (choice := choose(connection)) is None:
                return None
            job_id, ids = choice
            lease: dict[str, Any] = {"scheduler_id": self._id, "lease_ends": self._ends}
            job = transition(
                connection, self._settings, jobs.c.id == job_id, "running", "Starting", devices=ids, **lease
            )
            if job is None:  # It has just been cancelled.
                return None
            for device_id in ids:
                values = {"device_id": device_id, "job_id": job_id, "attempt": job.attempt}
                connection.execute(insert(grants).values(**values, **lease))
        return Grant(Claim.of(job), [self._devices[each] for each in ids])

    def _next_job(self, connection: Connection) -> _Choice | None:
        if not (free := self._free(connection)):
            return None
        waiting, total = self._waiting(connection), len(self._devices)
        if (chosen := next_grant(waiting, len(free), total, self._settings.turn_seconds)) is None:
            return None
        job, share = chosen
        spec = connection.scalar(select(jobs.c.spec).filter_by(id=job.job_id)) or {}  # It may just have been deleted.
        usable = grant([self._devices[each] for each in free[:share]], job.workers and share, spec.get("population"))
        return job.job_id, free[: len(usable)]

    def _next_check(self, connection: Connection) -> _Choice | None:
        query = select(jobs.c.id).where(jobs.c.kind == "check", READY).order_by(jobs.c.changed_at).limit(1)
        if (job_id := connection.scalar(query)) is None:
            return None
        total = len(self._devices)
        if any(each.needs(total) <= each.takes(total) for each in self._waiting(connection)):
            return job_id, []  # A wide job would wait for this one GPU, with all the others idle.
        return job_id, [each for each in self._free(connection) if self._devices[each].startswith("cuda")][:1]

    def _must_give_way(self, connection: Connection, claim: Claim, devices: int) -> bool:
        running = (jobs.c.id == grants.c.job_id) & (jobs.c.attempt == grants.c.attempt) & (jobs.c.status == "running")
        busy = set(connection.scalars(select(grants.c.device_id).join(jobs, running & (jobs.c.kind != "check"))))
        free, total = len(self._devices.keys() - busy), len(self._devices)
        held, waiting = held_devices(connection), self._waiting(connection)
        return must_give_way(claim.owner, devices, held, waiting, free, total, self._settings.turn_seconds)

    def _waiting(self, connection: Connection) -> list[Waiting]:
        waiting = waiting_jobs(connection, self._settings)
        if not any(each.is_fixed for each in waiting):  # As a rule, which saves a query.
            return waiting
        return for_scheduler(waiting, len(self._devices), largest_offer(connection))

    def _free(self, connection: Connection) -> list[str]:
        taken = set(connection.scalars(select(grants.c.device_id)))
        return [device_id for device_id in self._devices if device_id not in taken]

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
        """Take back what leases have stopped covering, whoever held them."""
        ended = jobs.c.lease_ends <= Now()
        with self._engine.connect() as connection:
            rows = connection.execute(select(jobs).filter_by(status="running").where(ended)).all()
        for row in rows:
            with suppress(ClaimLostError):
                self._queue.retry(Claim.of(row), "Its scheduler died or lost the database.", lapsed=ended)
        for table in (grants, schedulers, reservations, tickets):
            with self._engine.begin() as connection:
                connection.execute(delete(table).where(table.c.lease_ends <= Now()))
