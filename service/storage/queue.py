"""Jobs as the scheduler sees them. Each transition is one transaction, guarded by the job's id, attempt and status."""

from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, func, insert, select, update

from pruning.events import Event
from service.storage.records import ErrorKind
from service.storage.store import Stored
from service.storage.tables import artifacts, events, jobs

MOST_CRASHES = 3
_REQUEUED = {"status": "queued", "phase": None, "progress": {"generation": 0}}


class ClaimLostError(Exception):
    """The job was cancelled, or has been claimed again."""


@dataclass(frozen=True)
class Claim:
    job_id: str
    attempt: int
    spec: dict[str, Any]


class Queue:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def head(self) -> tuple[str, dict[str, Any]] | None:
        """The id and spec of the job that has waited longest."""
        query = select(jobs.c.id, jobs.c.spec).where(jobs.c.status == "queued").order_by(jobs.c.number).limit(1)
        with self._engine.connect() as connection:
            row = connection.execute(query).first()
        return (row.id, row.spec) if row else None

    def claim(self, job_id: str) -> Claim | None:
        """None if someone else was quicker."""
        values = {"status": "running", "attempt": jobs.c.attempt + 1, "message": "Starting", "started_at": func.now()}
        statement = update(jobs).where(jobs.c.id == job_id, jobs.c.status == "queued").values(values)
        with self._engine.begin() as connection:
            row = connection.execute(statement.returning(jobs.c.attempt, jobs.c.spec)).first()
        return Claim(job_id, row.attempt, row.spec) if row else None

    def check(self, claim: Claim) -> None:
        with self._engine.connect() as connection:
            if connection.scalar(select(jobs.c.id).where(_held(claim))) is None:
                raise ClaimLostError

    def record(self, claim: Claim, event: Event) -> None:
        values: dict[str, Any] = {"phase": event.phase, "message": event.message}
        if event.kind == "generation":
            values["progress"] = {"generation": event.generation, **event.data}
        with self._engine.begin() as connection:
            _change(connection, claim, values)
            connection.execute(insert(events).values(job_id=claim.job_id, attempt=claim.attempt, **asdict(event)))

    def finish(self, claim: Claim, message: str, report: dict[str, Any], stored: dict[str, Stored]) -> None:
        values = {"status": "succeeded", "message": message, "report": report, "finished_at": func.now()}
        with self._engine.begin() as connection:
            _change(connection, claim, values)
            for name, each in stored.items():
                connection.execute(insert(artifacts).values(job_id=claim.job_id, name=name, **asdict(each)))

    def fail(self, claim: Claim, error: str, kind: ErrorKind) -> None:
        with self._engine.begin() as connection:
            _change(connection, claim, _failed(error, kind))

    def hand_back(self, claim: Claim) -> None:
        with self._engine.begin() as connection:
            _change(connection, claim, _REQUEUED | {"message": "Waiting: the server stopped while it ran"})

    def recover(self) -> None:
        """Queue again the jobs that a server which died left running. One that keeps killing it fails."""
        running = update(jobs).where(jobs.c.status == "running")
        hopeless = _failed(f"The server died {MOST_CRASHES} times while this job ran. Check its memory.", "failure")
        again = _REQUEUED | {"message": "Waiting: the server died while it ran", "crashes": jobs.c.crashes + 1}
        with self._engine.begin() as connection:
            connection.execute(running.where(jobs.c.crashes >= MOST_CRASHES - 1).values(hopeless))
            connection.execute(running.values(again))


def _failed(error: str, kind: ErrorKind) -> dict[str, Any]:
    return {"status": "failed", "message": error, "error": error, "error_kind": kind, "finished_at": func.now()}


def _held(claim: Claim) -> ColumnElement[bool]:
    return (jobs.c.id == claim.job_id) & (jobs.c.attempt == claim.attempt) & (jobs.c.status == "running")


def _change(connection: Connection, claim: Claim, values: dict[str, Any]) -> None:
    if not connection.execute(update(jobs).where(_held(claim)).values(values)).rowcount:
        raise ClaimLostError
