"""An attempt's writes. Each is one transaction, guarded by the job's id, attempt and status."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, Row, delete, func, insert, select, update

from evoprune.pruning.runtime.events import Event
from evoprune.service.records import ErrorKind
from evoprune.service.settings import Settings
from evoprune.service.storage.hub_tokens import erase_token
from evoprune.service.storage.orphans import adopt, note_orphan
from evoprune.service.storage.sql import Now
from evoprune.service.storage.store import Stored
from evoprune.service.storage.tables import artifacts, events, jobs, snapshots

READY = (jobs.c.status == "queued") & (jobs.c.not_before <= Now())
REQUEUED = {"status": "queued", "scheduler_id": None}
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

    @classmethod
    def of(cls, job: Row[Any]) -> "Claim":
        spec = job.resolved_spec or job.spec  # A job from before revision 0003 takes today's defaults.
        return cls(job.id, job.attempt, job.owner, spec, list(job.spec), job.resumed_after_seconds)

    @property
    def prefix(self) -> str:
        """Of its artifacts in the store."""
        return f"jobs/{self.job_id}/{self.attempt}"


@dataclass(frozen=True)
class Snapshot:
    advances: int  # It grows whenever the job gets further.
    state: str  # snapshot.json
    files: dict[str, Stored]

    @property
    def seconds(self) -> float:
        """How long the job had run, over all its attempts."""
        state = json.loads(self.state)
        return float(state["job"]["seconds"] if state["format"] == 1 else state["seconds"])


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
            connection.execute(delete(snapshots).filter_by(job_id=claim.job_id))
            connection.execute(insert(snapshots).values(job_id=claim.job_id, **asdict(snapshot)))

    def finish(
        self, claim: Claim, message: str, progress: dict[str, Any], report: dict[str, Any], stored: dict[str, Stored]
    ) -> None:
        values = {"status": "succeeded", "message": message, "progress": progress, "report": report}
        with self._engine.begin() as connection:
            _change(connection, claim, values | {"finished_at": func.now()})
            drop_snapshot(connection, claim.job_id, self._settings)
            erase_token(connection, claim.job_id)
            if stored:
                adopt(connection, claim.prefix)
            for name, each in stored.items():
                connection.execute(insert(artifacts).values(job_id=claim.job_id, name=name, **asdict(each)))

    def fail(self, claim: Claim, error: str, kind: ErrorKind) -> None:
        with self._engine.begin() as connection:
            _fail(connection, claim, error, kind)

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
        counted = update(jobs).where(_held(claim), *[] if lapsed is None else [lapsed])
        with self._engine.begin() as connection:
            counted = counted.values(crashes=jobs.c.crashes + (_FAILURE_WEIGHT if lapsed is None else 1))
            if (crashes := connection.scalar(counted.returning(jobs.c.crashes))) is None:
                raise ClaimLostError
            if crashes >= _FAILURE_WEIGHT * most:
                _fail(connection, claim, f"{error} That was attempt {claim.attempt}, the last.", "failure")
                return
            if pause:
                pause_seconds = self._settings.pause_seconds(crashes // _FAILURE_WEIGHT)
                _change(connection, claim, {"not_before": Now() + pause_seconds})
            _requeue(connection, claim, f"Attempt {claim.attempt} ended: {error}")

    def hand_back(self, claim: Claim) -> None:
        with self._engine.begin() as connection:
            _requeue(connection, claim, f"Attempt {claim.attempt} ended: its scheduler was stopped.")


def read_snapshot(connection: Connection, job_id: str) -> Snapshot | None:
    row = connection.execute(select(snapshots).filter_by(job_id=job_id)).first()
    return Snapshot(row.advances, row.state, {k: Stored(**v) for k, v in row.files.items()}) if row else None


def drop_snapshot(connection: Connection, job_id: str, settings: Settings) -> None:
    """Its files are removed now, and once more when an attempt that was cut off can no longer be writing."""
    connection.execute(delete(snapshots).filter_by(job_id=job_id))
    for seconds in (0, settings.orphan_seconds):
        note_orphan(connection, snapshot_prefix(job_id), seconds)


def snapshot_prefix(job_id: str) -> str:
    return f"jobs/{job_id}/snapshot"


def _requeue(connection: Connection, claim: Claim, message: str) -> None:
    phase = _change(connection, claim, REQUEUED | {"message": message})
    event = Event(phase or "check", "warning", message)
    connection.execute(insert(events).values(job_id=claim.job_id, attempt=claim.attempt, **asdict(event)))


def _fail(connection: Connection, claim: Claim, error: str, kind: ErrorKind) -> None:
    """Its snapshot stays, so that it can be resumed."""
    values = {"status": "failed", "message": error, "error": error, "error_kind": kind, "finished_at": func.now()}
    _change(connection, claim, values)
    erase_token(connection, claim.job_id)


def _held(claim: Claim) -> ColumnElement[bool]:
    return (jobs.c.id == claim.job_id) & (jobs.c.attempt == claim.attempt) & (jobs.c.status == "running")


def _change(connection: Connection, claim: Claim, values: dict[str, Any]) -> Any:
    """Gives the job's phase."""
    row = connection.execute(update(jobs).where(_held(claim)).values(values).returning(jobs.c.phase)).first()
    if row is None:
        raise ClaimLostError
    return row.phase
