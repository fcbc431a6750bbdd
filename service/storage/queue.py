"""An attempt's writes. Each is one transaction, guarded by the job's id, attempt and status."""

from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, Row, insert, update

from evoprune.pruning.runtime.events import Event
from evoprune.service.records import ErrorKind, Status
from evoprune.service.settings import Settings
from evoprune.service.storage.orphans import adopt
from evoprune.service.storage.owners import set_job_bytes
from evoprune.service.storage.snapshots import Snapshot, read_snapshot, write_snapshot
from evoprune.service.storage.sql import Now
from evoprune.service.storage.store import Stored
from evoprune.service.storage.tables import artifacts, events, jobs
from evoprune.service.storage.transitions import transition

_FAILURE_WEIGHT = 4  # A failed attempt adds this to the job's `crashes`, and a lapsed lease adds 1.


class ClaimLostError(Exception):
    """The job was cancelled, or has been claimed again."""


@dataclass(frozen=True)
class Claim:
    job_id: str
    attempt: int
    owner: str
    spec: dict[str, Any]  # with the defaults and the hub commit of its submission
    given_fields: list[str]  # those that its owner set
    resumed_after_seconds: float
    is_check: bool

    @classmethod
    def of(cls, job: Row[Any]) -> "Claim":
        spec = job.resolved_spec or job.spec  # A job from before revision 0003 takes today's defaults.
        return cls(job.id, job.attempt, job.owner, spec, list(job.spec), job.resumed_after_seconds, job.kind == "check")

    @property
    def prefix(self) -> str:
        """Of its artifacts in the store."""
        return f"jobs/{self.job_id}/{self.attempt}"

    @property
    def held(self) -> ColumnElement[bool]:
        """Matches its job for as long as this attempt is the one that runs."""
        return (jobs.c.id == self.job_id) & (jobs.c.attempt == self.attempt) & (jobs.c.status == "running")


class Queue:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings

    def record(self, claim: Claim, event: Event, progress: dict[str, Any]) -> None:
        values = {"phase": event.phase, "message": event.message, "progress": progress}
        with self._engine.begin() as connection:
            _change(connection, claim, values)
            connection.execute(insert(events).values(job_id=claim.job_id, attempt=claim.attempt, **asdict(event)))

    def snapshot(self, claim: Claim) -> Snapshot | None:
        with self._engine.connect() as connection:
            return read_snapshot(connection, claim.job_id)

    def save_snapshot(self, claim: Claim, snapshot: Snapshot, further: bool) -> None:
        """A job that has got `further` is forgiven its earlier failures."""
        with self._engine.begin() as connection:
            _change(connection, claim, {"crashes": 0 if further else jobs.c.crashes})
            write_snapshot(connection, claim.job_id, snapshot)

    def finish(
        self, claim: Claim, message: str, progress: dict[str, Any], report: dict[str, Any], stored: dict[str, Stored]
    ) -> None:
        with self._engine.begin() as connection:
            self._end(connection, claim, "succeeded", message, progress=progress, report=report)
            if stored:
                adopt(connection, claim.prefix)
            for name, each in stored.items():
                connection.execute(insert(artifacts).values(job_id=claim.job_id, name=name, **asdict(each)))
            set_job_bytes(connection, claim.job_id, sum(each.size_bytes for each in stored.values()))

    def fail(self, claim: Claim, error: str, kind: ErrorKind, field: str | None = None) -> None:
        with self._engine.begin() as connection:
            self._end(connection, claim, "failed", error, error=error, error_kind=kind, error_field=field)

    def retry(
        self,
        claim: Claim,
        error: str,
        *,
        once: bool = False,
        pause: bool = False,
        lapsed: ColumnElement[bool] | None = None,
    ) -> None:
        """Queue the job again, or fail it after too many attempts in a row that got no further.

        With `once`, the error is likely to recur, and gets one more attempt at most. With `pause`, it needs time to
        pass, and other jobs go first meanwhile. With `lapsed`, the condition that its lease has ended, the job is
        seldom to blame, and the attempt counts for less.
        """
        most = min(self._settings.max_attempts, 2) if once else self._settings.max_attempts
        if claim.is_check:  # Someone is waiting for it.
            most = 1
        if lapsed is None:
            counted = update(jobs).where(claim.held).values(crashes=jobs.c.crashes + _FAILURE_WEIGHT)
        else:
            counted = update(jobs).where(claim.held, lapsed).values(crashes=jobs.c.crashes + 1)
        with self._engine.begin() as connection:
            if (crashes := connection.scalar(counted.returning(jobs.c.crashes))) is None:
                raise ClaimLostError
            if crashes >= _FAILURE_WEIGHT * most:
                error += "" if claim.is_check else f" That was attempt {claim.attempt}, the last."
                self._end(connection, claim, "failed", error, error=error, error_kind="failure")
                return
            if pause:
                pause_seconds = self._settings.pause_seconds(crashes // _FAILURE_WEIGHT)
                _change(connection, claim, {"not_before": Now() + pause_seconds})
            self._end(connection, claim, "queued", f"Attempt {claim.attempt} ended: {error}", event_kind="warning")

    def hand_back(self, claim: Claim) -> None:
        message = f"Attempt {claim.attempt} ended: its scheduler was stopped."
        with self._engine.begin() as connection:
            self._end(connection, claim, "queued", message, event_kind="warning")

    def _end(self, connection: Connection, claim: Claim, status: Status, message: str, **values: Any) -> None:
        if transition(connection, self._settings, claim.held, status, message, **values) is None:
            raise ClaimLostError


def _change(connection: Connection, claim: Claim, values: dict[str, Any]) -> None:
    if not connection.execute(update(jobs).where(claim.held).values(values)).rowcount:
        raise ClaimLostError
