"""Opening the database, at the newest revision."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Engine, create_engine, event

from pruning.errors import SpecError

# Found by path: `migrations` is a common name, and importing it might find a user's.
_MIGRATIONS = Path(__file__).resolve().parents[2] / "migrations"


def open_database(path: Path) -> Engine:
    engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 30})
    try:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
    except sqlite3.DatabaseError as error:
        raise SpecError(f"home: '{path}' does not open as a database ({error}). Restore it, or use another.") from None
    _migrate(engine, path)
    engine.dispose()

    # Only after migrating: with foreign keys on, rebuilding a table deletes the rows that refer to it.
    @event.listens_for(engine, "connect")
    def enforce_foreign_keys(connection: sqlite3.Connection, _: Any) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    return engine


def _migrate(engine: Engine, path: Path) -> None:
    config = Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    with engine.begin() as connection:
        connection.exec_driver_sql("BEGIN IMMEDIATE")  # sqlite3 would otherwise commit each CREATE by itself.
        revision = MigrationContext.configure(connection).get_current_revision()
        if revision not in {None, *known}:
            raise SpecError(f"home: '{path}' was written by a newer evoprune (revision {revision}). Upgrade this one.")
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
