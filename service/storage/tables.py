"""The database's tables. A change here needs a revision in migrations/versions."""

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Column,
    DateTime,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    func,
)

ACTIVE = ("queued", "running")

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
    Column("name", Text, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("sha256", String(64), nullable=False),
    Column("created_at", DateTime, nullable=False, server_default=func.now()),  # All times are UTC.
)

jobs = Table(
    "jobs",
    metadata,
    Column("number", Integer, primary_key=True),  # the order of lists and of the queue
    Column("id", String(40), nullable=False, unique=True),
    Column("idempotency_key", String(255), unique=True),
    Column("name", Text, nullable=False),
    Column("spec", JSON, nullable=False),
    Column("status", String(16), nullable=False),
    Column("phase", String(16)),
    Column("message", Text, nullable=False),
    Column("progress", JSON, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("crashes", Integer, nullable=False),
    Column("error", Text),
    Column("error_kind", String(16)),
    Column("report", JSON(none_as_null=True)),
    Column("created_at", DateTime, nullable=False, server_default=func.now()),
    Column("started_at", DateTime),
    Column("finished_at", DateTime),
    CheckConstraint("status IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')", name="status"),
    CheckConstraint("(status = 'succeeded') = (report IS NOT NULL)", name="report"),
    CheckConstraint("(status = 'failed') = (error IS NOT NULL)", name="error"),
    Index(None, "status", "number"),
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
    Column("message", Text, nullable=False),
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
