"""Webhooks that are still to be sent. Each is written in the transaction that ends its job, so none is lost."""

import json
from dataclasses import dataclass
from datetime import UTC
from typing import Any

from sqlalchemy import Connection, Engine, Row, delete, func, insert, select, update

from evoprune.service.storage.rows import new_id
from evoprune.service.storage.sql import Now
from evoprune.service.storage.tables import jobs, webhooks


@dataclass(frozen=True)
class Webhook:
    id: str
    job_id: str
    owner: str
    url: str
    body: str
    tries: int  # with this one


def add_webhook(connection: Connection, job: Row[Any]) -> None:
    data = {name: getattr(job, name) for name in ("id", "name", "status", "message", "error_kind", "attempt")}
    data["verdict"] = job.report and job.report["verdict"]
    timestamp = job.finished_at.replace(tzinfo=UTC).isoformat()
    body = json.dumps({"type": f"job.{job.status}", "timestamp": timestamp, "data": data})
    values = {"id": new_id("msg"), "job_id": job.id, "owner": job.owner, "url": job.webhook, "body": body}
    connection.execute(insert(webhooks).values(**values, tries=0, due=Now()))
    connection.execute(update(jobs).filter_by(id=job.id).values(webhook_id=values["id"], webhook_status="pending"))


class Outbox:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def take(self, seconds: float) -> Webhook | None:
        """One that is due, which no one else gets for so long.

        A host may hang. So the owner with the fewest that are due comes first, and of theirs, repeats come last.
        """
        due = webhooks.c.due <= Now()
        owner = select(webhooks.c.owner).where(due).group_by("owner").order_by(func.count()).limit(1)
        first = select(webhooks.c.id).where(due, webhooks.c.owner == owner.correlate(None).scalar_subquery())
        with self._engine.connect() as connection:
            found = connection.scalar(first.order_by("tries", "due").limit(1))
        if found is None:
            return None
        statement = update(webhooks).filter_by(id=found).where(due)
        statement = statement.values(due=Now() + seconds, tries=webhooks.c.tries + 1).returning(webhooks)
        with self._engine.begin() as connection:
            row = connection.execute(statement).first()
        return Webhook(row.id, row.job_id, row.owner, row.url, row.body, row.tries) if row else None

    def settle(self, webhook: Webhook, status: str, again_in_seconds: float | None = None) -> None:
        with self._engine.begin() as connection:
            if_latest = update(jobs).filter_by(id=webhook.job_id, webhook_id=webhook.id)
            connection.execute(if_latest.values(webhook_status=status))
            if again_in_seconds is None:
                connection.execute(delete(webhooks).filter_by(id=webhook.id))
            else:
                connection.execute(update(webhooks).filter_by(id=webhook.id).values(due=Now() + again_in_seconds))
