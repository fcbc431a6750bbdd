"""Owners: their limits, and the bytes that they store.

An owner's `stored_bytes` changes in the same transaction as the rows that name those objects.
"""

import base64
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import Connection, Engine, delete, func, insert, select, update

from evoprune.pruning.spec.errors import SpecError, suggest
from evoprune.service.records import Usage
from evoprune.service.settings import Settings
from evoprune.service.storage.rows import QuotaError
from evoprune.service.storage.sql import Now, take_turns
from evoprune.service.storage.tables import LOCAL_OWNER, grants, jobs, keys, owners, reservations

RESERVATION_SECONDS = 120  # after which the bytes of an upload that has gone silent are free again


@contextmanager
def owners_turn(engine: Engine, owner: str) -> Iterator[Connection]:
    """A transaction during which the owner makes no other such change. The owner has a row by then."""
    with engine.begin() as connection:
        take_turns(connection, f"owner {owner}")
        if connection.scalar(select(owners.c.name).filter_by(name=owner)) is None:
            connection.execute(insert(owners).values(name=owner))
        yield connection


def count_bytes(connection: Connection, owner: str, more_bytes: int) -> None:
    connection.execute(update(owners).filter_by(name=owner).values(stored_bytes=owners.c.stored_bytes + more_bytes))


def set_job_bytes(connection: Connection, job_id: str, size_bytes: int) -> None:
    """After the transaction has changed the job's row, and so locked it."""
    job = connection.execute(select(jobs.c.owner, jobs.c.stored_bytes).filter_by(id=job_id)).one()
    if size_bytes != job.stored_bytes:
        connection.execute(update(jobs).filter_by(id=job_id).values(stored_bytes=size_bytes))
        count_bytes(connection, job.owner, size_bytes - job.stored_bytes)


def held_devices(connection: Connection) -> dict[str, int]:
    """By owner. A check's device is left out, since it only takes one that no job wants."""
    query = select(jobs.c.owner, func.count()).join(grants, grants.c.job_id == jobs.c.id).where(jobs.c.kind != "check")
    return {owner: count for owner, count in connection.execute(query.group_by(jobs.c.owner))}  # noqa: C416


def usage_of(connection: Connection, owner: str, settings: Settings) -> Usage:
    row = connection.execute(select(owners).filter_by(name=owner)).first()
    own_bytes, own_devices = (row.max_stored_bytes, row.max_devices) if row else (None, None)
    return Usage(
        owner=owner,
        stored_bytes=row.stored_bytes if row else 0,
        max_stored_bytes=settings.max_stored_bytes if own_bytes is None else own_bytes,
        devices=held_devices(connection).get(owner, 0),
        max_devices=own_devices or settings.max_devices,
        expire_days=settings.expire_days,
        webhook_hosts=settings.webhook_hosts,
    )


def check_quota(connection: Connection, owner: str, settings: Settings, more_bytes: int, upload_id: str = "") -> None:
    """Other uploads than that one count too."""
    usage = usage_of(connection, owner, settings)
    if usage.max_stored_bytes is None:
        return
    others = select(reservations.c.size_bytes).filter_by(owner=owner).where(reservations.c.id != upload_id)
    coming_bytes = sum(connection.scalars(others.where(reservations.c.lease_ends > Now())))
    if usage.stored_bytes + coming_bytes + more_bytes > usage.max_stored_bytes:
        coming = f", with {coming_bytes:,} more being uploaded" if coming_bytes else ""
        asked = f"There is no room for {more_bytes:,} more bytes" if more_bytes else "There is no room for a result"
        raise QuotaError(
            f"{asked}: you store {usage.stored_bytes:,} bytes{coming}, and your limit is {usage.max_stored_bytes:,}. "
            "Delete jobs or files, or ask the operator for more (EVOPRUNE_MAX_STORED_BYTES, or `evoprune owners set`)."
        )


@dataclass(frozen=True)
class Owners:
    engine: Engine
    settings: Settings

    def usage(self, owner: str) -> Usage:
        with self.engine.connect() as connection:
            return usage_of(connection, owner, self.settings)

    def names(self) -> list[str]:
        with self.engine.connect() as connection:
            return sorted(connection.scalars(select(owners.c.name).union(select(keys.c.owner))))

    def set_limits(self, owner: str, **limits: int | None) -> Usage:
        """`max_devices` and `max_stored_bytes`. None stands for the server's setting."""
        known = [LOCAL_OWNER, *self.names()]
        if owner not in known:
            raise SpecError(f"There is no owner '{owner}'.{suggest(owner, known)} `evoprune keys create` makes one.")
        with owners_turn(self.engine, owner) as connection:
            connection.execute(update(owners).filter_by(name=owner).values(limits))
        return self.usage(owner)

    def check_room(self, owner: str, size_bytes: int) -> None:
        with self.engine.connect() as connection:
            check_quota(connection, owner, self.settings, size_bytes)

    def reserve(self, owner: str, upload_id: str, size_bytes: int) -> None:
        """Call it again to enlarge the reservation, or to renew it, which a result stored meanwhile cannot prevent."""
        enough = (reservations.c.size_bytes >= size_bytes) & (reservations.c.lease_ends > Now())
        renewal = update(reservations).filter_by(id=upload_id).where(enough)
        with owners_turn(self.engine, owner) as connection:
            if connection.execute(renewal.values(lease_ends=Now() + RESERVATION_SECONDS)).rowcount:
                return
            check_quota(connection, owner, self.settings, size_bytes, upload_id)
            connection.execute(delete(reservations).filter_by(id=upload_id))
            values = {"id": upload_id, "owner": owner, "size_bytes": size_bytes}
            connection.execute(insert(reservations).values(**values, lease_ends=Now() + RESERVATION_SECONDS))

    def release(self, upload_id: str) -> None:
        with self.engine.begin() as connection:
            connection.execute(delete(reservations).filter_by(id=upload_id))

    def webhook_secret(self, owner: str, renew: bool = False) -> str:
        """It is made when it is first needed."""
        fresh = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
        statement = update(owners).filter_by(name=owner).returning(owners.c.webhook_secret)
        with owners_turn(self.engine, owner) as connection:
            secret = fresh if renew else func.coalesce(owners.c.webhook_secret, fresh)
            return connection.execute(statement.values(webhook_secret=secret)).scalar_one()
