"""Objects that no row names.

A prefix is noted before anything is written under it, and when its rows are deleted. So whatever a crash leaves is on
this list, and nothing else in a shared bucket is ever touched.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, Engine, delete, func, insert, select
from sqlalchemy.exc import SQLAlchemyError

from evoprune.service.storage.sql import Now
from evoprune.service.storage.store import Store, StoreError
from evoprune.service.storage.tables import orphans

log = logging.getLogger(__name__)
_AT_ONCE = 200


def note_orphan(connection: Connection, prefix: str, after_seconds: float = 0.0) -> None:
    connection.execute(insert(orphans).values(prefix=prefix, due=Now() + after_seconds))


def adopt(connection: Connection, prefix: str) -> None:
    """In the transaction that adds the rows which name its objects."""
    if not connection.execute(delete(orphans).where(orphans.c.prefix == prefix, orphans.c.due > Now())).rowcount:
        raise StoreError("Storing took longer than EVOPRUNE_ORPHAN_SECONDS allows. Raise that, and try again.")


def spare(connection: Connection, prefix: str) -> None:
    """Take back any note of a prefix that comes into use again."""
    connection.execute(delete(orphans).where(orphans.c.prefix == prefix))


class Orphans:
    def __init__(self, engine: Engine, store: Store, grace_seconds: float) -> None:
        self._engine, self._store, self._grace_seconds = engine, store, grace_seconds

    @contextmanager
    def writing(self, prefix: str) -> Iterator[None]:
        """Around the writes and the transaction that adopts them."""
        with self._engine.begin() as connection:
            note_orphan(connection, prefix, self._grace_seconds)
        try:
            yield
        except BaseException:
            self.collect(prefix)
            raise

    def collect(self, prefix: str | None = None) -> None:
        """Those that are due, or this one if it is still noted. What fails now is tried again later."""
        wanted = orphans.c.due <= Now() if prefix is None else orphans.c.prefix == prefix
        try:
            with self._engine.connect() as connection:
                rows = connection.execute(select(orphans).where(wanted).order_by(func.random()).limit(_AT_ONCE)).all()
            for row in rows:
                self._store.delete(row.prefix)
                with self._engine.begin() as connection:
                    connection.execute(delete(orphans).where(orphans.c.id == row.id, orphans.c.prefix == row.prefix))
        except (StoreError, SQLAlchemyError):
            log.exception("Orphaned objects could not be removed yet")
