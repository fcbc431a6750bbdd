"""Owners and their keys, leases, granted devices, snapshots, and objects that no row may come to name."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("files", _owner())
    op.create_index("ix_files_owner_number", "files", ["owner", "number"])
    with op.batch_alter_table("jobs") as jobs:
        jobs.add_column(_owner())
        jobs.add_column(sa.Column("scheduler_id", sa.String(40)))
        jobs.add_column(sa.Column("lease_ends", sa.Double, nullable=False, server_default="0"))
        jobs.drop_constraint("uq_jobs_idempotency_key", type_="unique")
        jobs.create_unique_constraint("uq_jobs_owner", ["owner", "idempotency_key"])
        jobs.create_index("ix_jobs_owner_number", ["owner", "number"])
        jobs.create_index("ix_jobs_owner_status_number", ["owner", "status", "number"])
    op.create_table(
        "keys",
        sa.Column("id", sa.String(40), nullable=False),
        sa.Column("owner", sa.String(255), nullable=False),
        sa.Column("sha256", sa.String(64), nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False, server_default=sa.func.now()),
        sa.Column("revoked_at", sa.DateTime),
        sa.PrimaryKeyConstraint("id", name="pk_keys"),
        sa.UniqueConstraint("sha256", name="uq_keys_sha256"),
    )
    op.create_table(
        "schedulers",
        sa.Column("id", sa.String(40), nullable=False),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("devices", sa.JSON, nullable=False),
        sa.Column("heartbeat", sa.Double, nullable=False),
        sa.Column("lease_ends", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_schedulers"),
    )
    op.create_table(
        "grants",
        sa.Column("device_id", sa.Text, nullable=False),
        sa.Column("job_id", sa.String(40), nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("scheduler_id", sa.String(40), nullable=False),
        sa.Column("lease_ends", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("device_id", name="pk_grants"),
    )
    job = sa.ForeignKey("jobs.id", name="fk_snapshots_job_id", ondelete="CASCADE")
    op.create_table(
        "snapshots",
        sa.Column("job_id", sa.String(40), job, nullable=False),
        sa.Column("advances", sa.Integer, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("files", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("job_id", name="pk_snapshots"),
    )
    op.create_table(
        "orphans",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("prefix", sa.Text, nullable=False),
        sa.Column("due", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_orphans"),
    )


def _owner() -> sa.Column[str]:
    return sa.Column("owner", sa.String(255), nullable=False, server_default="local")
