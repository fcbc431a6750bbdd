"""Opening the database, at the newest revision."""

import sqlite3
import time
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from evoprune.pruning.spec.errors import SpecError, listing, require
from evoprune.service.storage.permissions import make_private_database
from evoprune.service.storage.sql import take_turns
from evoprune.service.storage.tables import metadata

VERSION_TABLE = "evoprune_version"  # Alembic's usual table may be another application's.
_OLDEST_SQLITE = (3, 35)  # for RETURNING
_WAIT_SECONDS = 30
_POOL = {"pool_size": 8, "max_overflow": 8, "pool_timeout": _WAIT_SECONDS}


def open_database(place: Path | str, revision: str = "head") -> Engine:
    """A SQLite file, or a URL."""
    url = URL.create("sqlite", database=str(place)) if isinstance(place, Path) else _parsed(place)
    sqlite = url.get_backend_name() == "sqlite"
    engine = _sqlite(url) if sqlite else _postgresql(url)
    shown = f"'{url.database}'" if sqlite else url.set(query={}).render_as_string(hide_password=True)
    try:
        if sqlite:
            make_private_database(Path(str(url.database)))
            _use_wal(engine)
        _migrate(engine, shown, revision)
    except (DBAPIError, OSError) as error:
        reason = " ".join(str(getattr(error, "orig", error)).split())
        raise SpecError(
            f"The database {shown} does not open ({reason}). Start or restore it, or use another."
        ) from None
    finally:
        engine.dispose()
    if sqlite:  # Only after migrating: with foreign keys on, rebuilding a table deletes the rows that refer to it.
        event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA foreign_keys = ON"))
    return engine


def _parsed(text: str) -> URL:
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = URL.create("none")
    if "@" in (url.host or ""):
        raise SpecError("EVOPRUNE_DATABASE_URL: write an @ in the password as %40.")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    raise SpecError("EVOPRUNE_DATABASE_URL: give postgresql://USER:PASSWORD@HOST/NAME or sqlite:///PATH.")


def _sqlite(url: URL) -> Engine:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise SpecError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and the server needs 3.35 or later. Use a Python with a "
            "newer one, such as conda-forge's or uv's, or set EVOPRUNE_DATABASE_URL to a PostgreSQL database."
        )
    return create_engine(url, connect_args={"timeout": _WAIT_SECONDS}, **_POOL)


def _postgresql(url: URL) -> Engine:
    require("psycopg", "postgres", "PostgreSQL")
    timeouts = {"connect_timeout": 10, "tcp_user_timeout": 1000 * _WAIT_SECONDS}
    arguments: dict[str, Any] = {name: value for name, value in timeouts.items() if name not in url.query}
    arguments["client_encoding"] = "utf8"  # In SQL_ASCII, the driver would give bytes for text.
    engine = create_engine(url, pool_pre_ping=True, connect_args=arguments, **_POOL)

    @event.listens_for(engine, "connect")
    def set_up(connection: Any, _: Any) -> None:
        connection.execute("SET TIME ZONE 'UTC'")
        # A process that is frozen within a transaction must not keep others from taking over its jobs.
        connection.execute(f"SET idle_in_transaction_session_timeout = '{_WAIT_SECONDS}s'")
        connection.commit()

    return engine


def _use_wal(engine: Engine) -> None:
    """Where two processes switch at once, SQLite refuses one instead of making it wait."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            with engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                return
        except DBAPIError as error:
            if getattr(error.orig, "sqlite_errorcode", None) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def _migrate(engine: Engine, shown: str, wanted: str) -> None:
    config = Config()
    config.set_main_option("script_location", "evoprune.migrations:.")
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    with engine.begin() as connection:
        take_turns(connection, "migrations")
        config.attributes.update(connection=connection, version_table=VERSION_TABLE)
        revision = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE}).get_current_revision()
        if revision is None and (revision := _take_over_revision(connection, known)):
            command.stamp(config, revision)
        if revision is None:
            _check_fit(connection, shown)
        elif revision not in known:
            raise SpecError(f"The database {shown} is from a newer evoprune (revision {revision}). Upgrade this one.")
        command.upgrade(config, wanted)


def _take_over_revision(connection: Connection, known: set[str]) -> str | None:
    """From Alembic's usual table, where the first release keeps it. Our tables tell whether that one is ours."""
    found = inspect(connection)
    if not {"alembic_version", "jobs", "job_files", "artifacts"} <= set(found.get_table_names()):
        return None
    if not {"idempotency_key", "crashes"} <= {each["name"] for each in found.get_columns("jobs")}:
        return None
    revisions = MigrationContext.configure(connection).get_current_heads()
    if len(revisions) != 1 or revisions[0] not in known:
        return None
    connection.exec_driver_sql("DROP TABLE alembic_version")
    return revisions[0]


def _check_fit(connection: Connection, shown: str) -> None:
    """Before the first table is made."""
    if taken := sorted(metadata.tables.keys() & set(inspect(connection).get_table_names())):
        raise SpecError(
            f"The database {shown} has another application's tables under names that evoprune needs: "
            f"{listing(taken)}. Give evoprune a database of its own."
        )
    if connection.dialect.name == "postgresql":
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding != "UTF8":
            raise SpecError(
                f"The database {shown} has the encoding {encoding}, and evoprune needs UTF8. "
                "Make one with: createdb --encoding=UTF8 --template=template0 NAME"
            )
