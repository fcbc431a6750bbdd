"""A job's resolved spec, the pause before its next attempt, the time at which it was resumed, and its hub token."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    # Earlier jobs get no resolved spec. Their snapshots' fingerprints are those of the spec as it was submitted.
    op.add_column("jobs", sa.Column("resolved_spec", sa.JSON(none_as_null=True)))
    op.add_column("jobs", sa.Column("not_before", sa.Double, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("resumed_after_seconds", sa.Double, nullable=False, server_default="0"))
    job = sa.ForeignKey("jobs.id", name="fk_hub_tokens_job_id", ondelete="CASCADE")
    op.create_table(
        "hub_tokens",
        sa.Column("job_id", sa.String(40), job, nullable=False),
        sa.Column("prefix", sa.Text, nullable=False),
        sa.Column("masked", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("job_id", name="pk_hub_tokens"),
    )
