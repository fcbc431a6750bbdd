"""What the database's rows look like to the rest of the service, and over HTTP."""

import secrets
from datetime import UTC, datetime
from typing import Annotated, Any, Generic, Literal, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict
from sqlalchemy import Connection, Select, Table, select

from pruning.errors import EvopruneError
from service.storage.sql import prefer_indexes

Time = Annotated[datetime, AfterValidator(lambda time: time.replace(tzinfo=UTC))]  # SQLite drops the zone.
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
STATUSES = get_args(Status)
ErrorKind = Literal["bad-input", "failure"]
T = TypeVar("T")


class NotFoundError(EvopruneError):
    pass


class ConflictError(EvopruneError):
    pass


class QueueFullError(EvopruneError):
    pass


class Record(BaseModel):
    model_config = ConfigDict(from_attributes=True)


class FileRecord(Record):
    id: str
    name: str
    size_bytes: int
    sha256: str
    created_at: Time


class ArtifactRecord(Record):
    name: str
    size_bytes: int
    sha256: str


class JobRecord(Record):
    id: str
    name: str
    status: Status
    phase: str | None
    message: str
    waiting_for: str | None = None
    progress: dict[str, Any]
    attempt: int
    error: str | None
    error_kind: ErrorKind | None
    spec: dict[str, Any]
    report: dict[str, Any] | None
    artifacts: list[ArtifactRecord] = []
    created_at: Time
    started_at: Time | None
    finished_at: Time | None


class EventRecord(Record):
    id: int
    attempt: int
    phase: str
    kind: str
    message: str
    generation: int | None
    data: dict[str, Any]
    created_at: Time


class KeyRecord(Record):
    id: str
    owner: str
    created_at: Time
    revoked_at: Time | None


class WorkerRecord(Record):
    id: str
    host: str
    device: str
    status: Literal["free", "busy"]
    job_id: str | None
    scheduler_id: str
    heartbeat_at: Time


class Page(BaseModel, Generic[T]):
    data: list[T]
    has_more: bool


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(10)}"


def newest_first(connection: Connection, table: Table, owner: str, after: str | None, limit: int) -> Select[Any]:
    """A page of the owner's rows, and one row more to tell whether there is another."""
    prefer_indexes(connection)
    query = select(table).filter_by(owner=owner).order_by(table.c.number.desc()).limit(limit + 1)
    if after is None:
        return query
    number = connection.scalar(select(table.c.number).where(table.c.id == after, table.c.owner == owner))
    if number is None:
        raise NotFoundError(f"after: '{after}' is not among the {table.name}. Give the last id of the page before.")
    return query.where(table.c.number < number)
