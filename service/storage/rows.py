"""What all kinds of rows share: ids, paging, expiry and errors."""

import secrets
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Select, Table, select

from evoprune.pruning.spec.errors import EvopruneError
from evoprune.service.settings import Settings
from evoprune.service.storage.sql import prefer_indexes


class NotFoundError(EvopruneError):
    pass


class ConflictError(EvopruneError):
    pass


class QueueFullError(EvopruneError):
    pass


class QuotaError(EvopruneError):
    pass


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(10)}"


def expiry_of(since: float, settings: Settings) -> datetime | None:
    return datetime.fromtimestamp(since + settings.expire_seconds, UTC) if settings.expire_seconds else None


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
