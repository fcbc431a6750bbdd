"""Owners with their limits and stored bytes, priorities, pins, attempts, checks, webhooks and download tickets."""

import time
from collections import Counter

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    _add_columns()
    _add_tables()
    _fill(op.get_bind())


def _add_columns() -> None:
    for column in (
        sa.Column("kind", sa.String(16), nullable=False, server_default="job"),
        sa.Column("folded_name", sa.Text, nullable=False, server_default=""),
        sa.Column("error_field", sa.String(64)),
        sa.Column("priority", sa.Integer, nullable=False, server_default="0"),
        sa.Column("workers", sa.Integer),
        sa.Column("fixed_devices", sa.Integer),
        sa.Column("changed_at", sa.Double, nullable=False, server_default="0"),
        sa.Column("pinned", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("stored_bytes", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("webhook", sa.Text),
        sa.Column("webhook_id", sa.String(40)),
        sa.Column("webhook_status", sa.Text),
    ):
        op.add_column("jobs", column)
    op.add_column("files", sa.Column("pinned", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("files", sa.Column("used_at", sa.Double, nullable=False, server_default="0"))
    op.create_index("ix_jobs_pinned", "jobs", ["pinned", "changed_at"])
    op.create_index("ix_jobs_queue", "jobs", ["kind", "status", "owner", sa.text("priority DESC"), "number"])


def _add_tables() -> None:
    op.create_table(
        "owners",
        sa.Column("name", sa.String(255), nullable=False),
        sa.Column("max_devices", sa.Integer),
        sa.Column("max_stored_bytes", sa.BigInteger),
        sa.Column("stored_bytes", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("served_at", sa.Double, nullable=False, server_default="0"),
        sa.Column("webhook_secret", sa.Text),
        sa.PrimaryKeyConstraint("name", name="pk_owners"),
    )
    op.create_table(
        "reservations",
        sa.Column("id", sa.String(40), nullable=False),
        sa.Column("owner", sa.String(255), nullable=False),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("lease_ends", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_reservations"),
    )
    job = sa.ForeignKey("jobs.id", name="fk_attempts_job_id", ondelete="CASCADE")
    op.create_table(
        "attempts",
        sa.Column("job_id", sa.String(40), job, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("devices", sa.JSON, nullable=False),
        sa.Column("started_at", sa.DateTime, nullable=False, server_default=sa.func.now()),
        sa.Column("finished_at", sa.DateTime),
        sa.Column("message", sa.Text),
        sa.PrimaryKeyConstraint("job_id", "number", name="pk_attempts"),
    )
    op.create_table(
        "webhooks",
        sa.Column("id", sa.String(40), nullable=False),
        sa.Column("job_id", sa.String(40), nullable=False),
        sa.Column("owner", sa.String(255), nullable=False),
        sa.Column("url", sa.Text, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
        sa.Column("tries", sa.Integer, nullable=False),
        sa.Column("due", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_webhooks"),
    )
    op.create_table(
        "tickets",
        sa.Column("sha256", sa.String(64), nullable=False),
        sa.Column("owner", sa.String(255), nullable=False),
        sa.Column("path", sa.Text, nullable=False),
        sa.Column("lease_ends", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("sha256", name="pk_tickets"),
    )


def _fill(connection: sa.Connection) -> None:
    """Expiry counts from now, so that owners have a whole period in which to pin what they want to keep."""
    now, job_bytes, owner_bytes = time.time(), Counter[str](), Counter[str]()
    for job_id, size_bytes in connection.execute(sa.text("SELECT job_id, size_bytes FROM artifacts")):
        job_bytes[job_id] += size_bytes
    for job_id, files in connection.execute(sa.text("SELECT job_id, files FROM snapshots").columns(files=sa.JSON)):
        job_bytes[job_id] += sum(each["size_bytes"] for each in files.values())
    for owner, size_bytes in connection.execute(sa.text("SELECT owner, size_bytes FROM files")):
        owner_bytes[owner] += size_bytes
    rows = []
    jobs = sa.text("SELECT id, owner, name, spec FROM jobs").columns(spec=sa.JSON)
    for job_id, owner, name, spec in connection.execute(jobs):
        owner_bytes[owner] += job_bytes[job_id]
        rows.append({"id": job_id, "name": name.casefold(), "bytes": job_bytes[job_id], "workers": spec.get("workers")})
    if rows:
        statement = "UPDATE jobs SET folded_name = :name, stored_bytes = :bytes, workers = :workers WHERE id = :id"
        connection.execute(sa.text(statement), rows)
    connection.execute(sa.text("UPDATE jobs SET changed_at = :now"), {"now": now})
    connection.execute(sa.text("UPDATE files SET used_at = :now"), {"now": now})
    for owner, size_bytes in owner_bytes.items():
        statement = "INSERT INTO owners (name, stored_bytes) VALUES (:name, :bytes)"
        connection.execute(sa.text(statement), {"name": owner, "bytes": size_bytes})
