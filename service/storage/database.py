"""Opening the database, at the newest revision."""

import sqlite3
import time
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from evoprune.pruning.spec.errors import SpecError, require
from evoprune.service.storage.permissions import make_private_database
from evoprune.service.storage.sql import take_turns

_WAIT_SECONDS = 30
_POOL = {"pool_size": 8, "max_overflow": 8, "pool_timeout": _WAIT_SECONDS}


def open_database(place: Path | str, revision: str = "head") -> Engine:
    """A SQLite file, or a URL."""
    url = URL.create("sqlite", database=str(place)) if isinstance(place, Path) else _parsed(place)
    sqlite = url.get_backend_name() == "sqlite"
    engine = create_engine(url, connect_args={"timeout": _WAIT_SECONDS}, **_POOL) if sqlite else _postgresql(url)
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


def _postgresql(url: URL) -> Engine:
    require("psycopg", "postgres", "PostgreSQL")
    timeouts = {"connect_timeout": 10, "tcp_user_timeout": 1000 * _WAIT_SECONDS}
    arguments = {name: value for name, value in timeouts.items() if name not in url.query}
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
        revision = MigrationContext.configure(connection).get_current_revision()
        if revision not in {None, *known}:
            raise SpecError(f"The database {shown} is from a newer evoprune (revision {revision}). Upgrade this one.")
        config.attributes["connection"] = connection
        command.upgrade(config, wanted)
