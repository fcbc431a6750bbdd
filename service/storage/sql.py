"""What SQLite and PostgreSQL do differently."""

import zlib
from typing import Any

from sqlalchemy import Connection, Double, Text, TypeDecorator, func, select
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement


class Now(FunctionElement[float]):
    """Seconds since 1970 by the database's clock, the only one that all machines share."""

    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _now_in_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _now_in_postgresql(*_: Any, **__: Any) -> str:
    return "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS DOUBLE PRECISION)"


class AnyText(TypeDecorator[str]):
    """A model's error may hold NUL or half a surrogate pair, which the drivers refuse."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        return value and value.encode(errors="replace").decode().replace("\0", "?")


def take_turns(connection: Connection, name: str) -> None:
    """Until this transaction ends, no other gets past the same call. It must be the transaction's first statement."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.execute(select(func.pg_advisory_xact_lock(zlib.crc32(f"evoprune {name}".encode()))))


def prefer_indexes(connection: Connection) -> None:
    """For this transaction. Until PostgreSQL has analysed a table that has grown, it sorts all of it for a page."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(*(func.set_config(name, "off", True) for name in ("enable_sort", "jit"))))
