"""The database's tables. A change here needs a revision in migrations/versions."""

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    UniqueConstraint,
    func,
)

from evoprune.service.storage.sql import AnyText

LOCAL_OWNER = "local"  # of what is made while the server has no keys

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)

files = Table(
    "files",
    metadata,
    Column("number", Integer, primary_key=True),  # the order of lists
    Column("id", String(40), nullable=False, unique=True),
    Column("name", AnyText, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("sha256", String(64), nullable=False),
    Column("created_at", DateTime, nullable=False, server_default=func.now()),  # All times are UTC.
    Column("owner", String(255), nullable=False, server_default=LOCAL_OWNER),
    Index("ix_files_owner_number", "owner", "number"),
)

jobs = Table(
    "jobs",
    metadata,
    Column("number", Integer, primary_key=True),  # the order of lists and of the queue
    Column("id", String(40), nullable=False, unique=True),
    Column("idempotency_key", String(255)),
    Column("name", AnyText, nullable=False),
    Column("spec", JSON, nullable=False),  # as it was submitted
    Column("status", String(16), nullable=False),
    Column("phase", String(16)),
    Column("message", AnyText, nullable=False),
    Column("progress", JSON, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("crashes", Integer, nullable=False),  # for failed attempts since the job last got further
    Column("error", AnyText),
    Column("error_kind", String(16)),
    Column("report", JSON(none_as_null=True)),
    Column("created_at", DateTime, nullable=False, server_default=func.now()),
    Column("started_at", DateTime),
    Column("finished_at", DateTime),
    Column("owner", String(255), nullable=False, server_default=LOCAL_OWNER),
    Column("scheduler_id", String(40)),
    Column("lease_ends", Double, nullable=False, server_default="0"),  # in seconds, as `Now` counts them
    Column("resolved_spec", JSON(none_as_null=True)),  # with its defaults and its hub commit; none before revision 0003
    Column("not_before", Double, nullable=False, server_default="0"),  # the end of the pause after a passing error
    Column("resumed_after_seconds", Double, nullable=False, server_default="0"),  # of running, which no longer count
    UniqueConstraint("owner", "idempotency_key"),
    CheckConstraint("status IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')", name="status"),
    CheckConstraint("(status = 'succeeded') = (report IS NOT NULL)", name="report"),
    CheckConstraint("(status = 'failed') = (error IS NOT NULL)", name="error"),
    Index(None, "status", "number"),
    Index("ix_jobs_owner_number", "owner", "number"),
    Index("ix_jobs_owner_status_number", "owner", "status", "number"),
)

job_files = Table(
    "job_files",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("file_id", ForeignKey("files.id", ondelete="CASCADE"), primary_key=True, index=True),
)

events = Table(
    "events",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("phase", String(16), nullable=False),
    Column("kind", String(16), nullable=False),
    Column("message", AnyText, nullable=False),
    Column("generation", Integer),
    Column("data", JSON, nullable=False),
    Column("created_at", DateTime, nullable=False, server_default=func.now()),
    Index(None, "job_id", "id"),
)

artifacts = Table(
    "artifacts",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("name", String(255), primary_key=True),
    Column("key", Text, nullable=False),  # in the object store
    Column("size_bytes", BigInteger, nullable=False),
    Column("sha256", String(64), nullable=False),
)

keys = Table(
    "keys",
    metadata,
    Column("id", String(40), primary_key=True),
    Column("owner", String(255), nullable=False),
    Column("sha256", String(64), nullable=False, unique=True),
    Column("created_at", DateTime, nullable=False, server_default=func.now()),
    Column("revoked_at", DateTime),
)

schedulers = Table(
    "schedulers",
    metadata,
    Column("id", String(40), primary_key=True),
    Column("host", Text, nullable=False),
    Column("devices", JSON, nullable=False),
    Column("heartbeat", Double, nullable=False),
    Column("lease_ends", Double, nullable=False),
)

# A grant outlasts its job's row until the job's processes have ended, so it has no foreign key.
grants = Table(
    "grants",
    metadata,
    Column("device_id", Text, primary_key=True),  # so that no device is granted twice
    Column("job_id", String(40), nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("scheduler_id", String(40), nullable=False),
    Column("lease_ends", Double, nullable=False),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("advances", Integer, nullable=False),
    Column("state", Text, nullable=False),
    Column("files", JSON, nullable=False),
)

hub_tokens = Table(
    "hub_tokens",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("prefix", Text, nullable=False),  # of its other part, in the object store
    Column("masked", LargeBinary, nullable=False),
)

orphans = Table(
    "orphans",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("prefix", Text, nullable=False),
    Column("due", Double, nullable=False),
)
