"""The database and the store together, and a home folder for what the settings do not place elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Engine

from evoprune.pruning.spec.errors import SpecError
from evoprune.service.settings import Settings
from evoprune.service.storage.database import open_database
from evoprune.service.storage.files import Files
from evoprune.service.storage.jobs import Jobs
from evoprune.service.storage.orphans import Orphans
from evoprune.service.storage.store import Store


@dataclass(frozen=True)
class Backends:
    settings: Settings
    engine: Engine
    store: Store
    orphans: Orphans
    work: Path  # for uploads and jobs in progress

    def files(self, owner: str) -> Files:
        return Files(self.engine, self.store, self.orphans, owner)

    def jobs(self, owner: str) -> Jobs:
        return Jobs(self.engine, self.orphans, self.settings, owner)


@contextmanager
def database_at(home: Path, settings: Settings) -> Iterator[Engine]:
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / "evoprune-work").mkdir(exist_ok=True)
    except OSError as error:
        raise SpecError(f"home: cannot write to '{home}' ({error.strerror}). Choose another.") from None
    engine = open_database(settings.database_url or home / "evoprune.db")
    try:
        yield engine
    finally:
        engine.dispose()


@contextmanager
def backends_at(home: Path, settings: Settings) -> Iterator[Backends]:
    with database_at(home := home.absolute(), settings) as engine:
        store = Store(settings.store_url or home / "store")
        yield Backends(settings, engine, store, Orphans(engine, store, settings.orphan_seconds), home / "evoprune-work")
