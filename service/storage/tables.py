"""The database's tables. A change here needs a revision in migrations/versions."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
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
    false,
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

owners = Table(
    "owners",
    metadata,
    Column("name", String(255), primary_key=True),
    Column("max_devices", Integer),  # This and the next replace the server's settings.
    Column("max_stored_bytes", BigInteger),
    Column("stored_bytes", BigInteger, nullable=False, server_default="0"),  # of its files and its jobs
    Column("served_at", Double, nullable=False, server_default="0"),  # when it last took or gave up a device
    Column("webhook_secret", Text),
)

# Bytes that count against an owner's quota while their upload lasts.
reservations = Table(
    "reservations",
    metadata,
    Column("id", String(40), primary_key=True),
    Column("owner", String(255), nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("lease_ends", Double, nullable=False),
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
    Column("pinned", Boolean, nullable=False, server_default=false()),
    Column("used_at", Double, nullable=False, server_default="0"),  # from when its expiry is counted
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
    Column("kind", String(16), nullable=False, server_default="job"),  # or "check", which is a job's first step alone
    Column("folded_name", AnyText, nullable=False, server_default=""),  # SQLite ignores the case of ASCII only.
    Column("error_field", String(64)),
    Column("priority", Integer, nullable=False, server_default="0"),
    Column("workers", Integer),  # The spec's. PostgreSQL fails on a query into JSON that holds a NUL anywhere.
    Column("fixed_devices", Integer),  # as many as it had when it gave way, where its answer depends on that
    Column("changed_at", Double, nullable=False, server_default="0"),  # its status or, once it has ended, its pin
    Column("pinned", Boolean, nullable=False, server_default=false()),
    Column("stored_bytes", BigInteger, nullable=False, server_default="0"),  # of its snapshot or its artifacts
    Column("webhook", Text),
    Column("webhook_id", String(40)),  # its latest, which the next column is about
    Column("webhook_status", AnyText),
    UniqueConstraint("owner", "idempotency_key"),
    CheckConstraint("status IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')", name="status"),
    CheckConstraint("(status = 'succeeded') = (report IS NOT NULL)", name="report"),
    CheckConstraint("(status = 'failed') = (error IS NOT NULL)", name="error"),
    Index(None, "status", "number"),
    Index("ix_jobs_owner_number", "owner", "number"),
    Index("ix_jobs_owner_status_number", "owner", "status", "number"),
    Index(None, "pinned", "changed_at"),
)
Index("ix_jobs_queue", jobs.c.kind, jobs.c.status, jobs.c.owner, jobs.c.priority.desc(), jobs.c.number)

attempts = Table(
    "attempts",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("devices", JSON, nullable=False),
    Column("started_at", DateTime, nullable=False, server_default=func.now()),
    Column("finished_at", DateTime),
    Column("message", AnyText),  # how it ended
)

# The outbox. A row outlasts its job, so it has no foreign key.
webhooks = Table(
    "webhooks",
    metadata,
    Column("id", String(40), primary_key=True),
    Column("job_id", String(40), nullable=False),
    Column("owner", String(255), nullable=False),
    Column("url", Text, nullable=False),
    Column("body", Text, nullable=False),
    Column("tries", Integer, nullable=False),
    Column("due", Double, nullable=False),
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

# Each opens one address for a short time, since a browser's download cannot send a key.
tickets = Table(
    "tickets",
    metadata,
    Column("sha256", String(64), primary_key=True),
    Column("owner", String(255), nullable=False),
    Column("path", Text, nullable=False),
    Column("lease_ends", Double, nullable=False),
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
