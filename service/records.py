"""What the API answers with, and what the client returns."""

from datetime import UTC, datetime
from typing import Annotated, Any, Generic, Literal, Self, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator

from evoprune.pruning.report.verdict import JobOutcome, outcome_of

Time = Annotated[datetime, AfterValidator(lambda time: time.replace(tzinfo=UTC))]  # SQLite drops the zone.
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
STATUSES = get_args(Status)
ACTIVE = ("queued", "running")
ErrorKind = Literal["bad-input", "failure"]
T = TypeVar("T")


class Record(BaseModel):
    model_config = ConfigDict(from_attributes=True, defer_build=True)


class FileRecord(Record):
    id: str
    name: str
    size_bytes: int
    sha256: str
    created_at: Time
    pinned: bool = False
    expires_at: Time | None = None


class ArtifactRecord(Record):
    name: str
    size_bytes: int
    sha256: str


class Job(Record):
    """A job on a server, as it was when it was asked for. docs/http.md describes the fields."""

    id: str
    name: str
    status: Status
    outcome: JobOutcome | None = None
    phase: str | None
    message: str
    waiting_for: str | None = None
    place: int | None = None
    progress: dict[str, Any]
    attempt: int
    error: str | None
    error_kind: ErrorKind | None
    error_field: str | None = None
    has_snapshot: bool = False
    priority: int = 0
    pinned: bool = False
    webhook: str | None = None
    webhook_status: str | None = None
    stored_bytes: int = 0
    file_names: dict[str, str] = {}
    spec: dict[str, Any]
    resolved_spec: dict[str, Any] | None = None
    report: dict[str, Any] | None
    artifacts: list[ArtifactRecord] = []
    created_at: Time
    started_at: Time | None
    finished_at: Time | None
    expires_at: Time | None = None

    @property
    def ended(self) -> bool:
        return self.status not in ACTIVE

    @property
    def why_not_compared(self) -> str:
        """For a job that has no report."""
        advice = "Leave it out." if self.ended else "Wait until it has succeeded, or leave it out."
        return f"'{self.name}' ({self.id}) has no result to compare, as its status is {self.status}. {advice}"

    @model_validator(mode="after")
    def _with_outcome(self) -> Self:
        if self.status == "succeeded" and self.outcome is None:
            self.outcome = self.progress.get("outcome") or self._unrecorded_outcome()
        return self

    def _unrecorded_outcome(self) -> JobOutcome | None:
        """For a job that the first release finished. Only its report tells whether given rates held their budget."""
        if self.report is not None:
            return outcome_of(self.report) if "verdict" in self.report else None  # A check has findings there.
        if self.message.startswith("Unchanged"):
            return "unchanged"
        return "measured" if self.spec.get("target") or self.spec.get("rates") else "held"


class Check(Record):
    """A job's first step alone. `findings` is what `evoprune check --json` prints."""

    id: str
    status: Status
    message: str
    error: str | None
    error_kind: ErrorKind | None
    error_field: str | None
    findings: dict[str, Any] | None

    @classmethod
    def of(cls, job: Job) -> "Check":
        return cls(**dict(job), findings=job.report)


class AttemptRecord(Record):
    number: int
    devices: list[str]
    started_at: Time
    finished_at: Time | None
    message: str | None


class Usage(Record):
    """What an owner has, and may have. A limit of None is no limit."""

    owner: str
    stored_bytes: int
    max_stored_bytes: int | None
    devices: int
    max_devices: int | None
    expire_days: float | None
    webhook_hosts: list[str]

    @property
    def is_over_quota(self) -> bool:
        return self.max_stored_bytes is not None and self.stored_bytes > self.max_stored_bytes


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


class DeviceRecord(Record):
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
