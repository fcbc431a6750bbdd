"""The database and the store together, and a home folder for what the settings do not place elsewhere."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Engine

from evoprune.pruning.spec.errors import SpecError
from evoprune.service.settings import Settings
from evoprune.service.storage.database import open_database
from evoprune.service.storage.files import Files
from evoprune.service.storage.jobs import JobKind, Jobs
from evoprune.service.storage.keys import Keys
from evoprune.service.storage.orphans import Orphans
from evoprune.service.storage.owners import Owners
from evoprune.service.storage.permissions import database_files, make_private_folders
from evoprune.service.storage.store import Store

_DATABASE, _STORE, _WORK, _HUB = "evoprune.db", "store", "evoprune-work", "evoprune-hub"


@dataclass(frozen=True)
class Backends:
    settings: Settings
    engine: Engine
    store: Store
    orphans: Orphans
    home: Path

    @property
    def work(self) -> Path:
        """For uploads and jobs in progress."""
        return self.home / _WORK

    @property
    def owners(self) -> Owners:
        return Owners(self.engine, self.settings)

    def hub_folder(self, owner: str, has_token: bool) -> Path | None:
        """The owner's own Hugging Face cache. None where the job may use the operator's login and cache instead.

        What an owner's token opens never goes into the operator's cache, since other owners may share that.
        """
        if not Keys(self.engine).required():  # The only owner is the operator.
            return None
        if self.settings.share_hub_login and not has_token:
            return None
        return self.home / _HUB / _folder_name(owner)

    def code_cache(self, owner: str) -> Path:
        """For what the owner's code downloads. Code can put anything there, so only sandboxed jobs ever use it."""
        return self.home / _HUB / f"{_folder_name(owner)}-code"

    def paths(self) -> list[Path]:
        """All that it keeps on this machine."""
        paths = [self.home, self.work, self.home / _HUB, self.home / _STORE, *filter(None, [self.store.folder])]
        if self.engine.dialect.name == "sqlite":
            paths += map(Path, database_files(str(self.engine.url.database)))
        return paths

    def files(self, owner: str) -> Files:
        return Files(self.engine, self.store, self.orphans, self.settings, owner)

    def jobs(self, owner: str, kind: JobKind = "job") -> Jobs:
        return Jobs(self.engine, self.store, self.orphans, self.settings, owner, kind)


def _folder_name(owner: str) -> str:
    return hashlib.sha256(owner.encode()).hexdigest()[:32]


@contextmanager
def database_at(home: Path, settings: Settings) -> Iterator[Engine]:
    try:
        make_private_folders(home, [_WORK, _HUB], also_ours=[_STORE, *database_files(_DATABASE)])
    except OSError as error:
        raise SpecError(
            f"home: cannot write to '{home}' and close it to other users ({error.strerror}). Choose another."
        ) from None
    engine = open_database(settings.database_url or home / _DATABASE)
    try:
        yield engine
    finally:
        engine.dispose()


@contextmanager
def backends_at(home: Path, settings: Settings) -> Iterator[Backends]:
    with database_at(home := home.absolute(), settings) as engine:
        store = Store(settings.store_url or home / _STORE)
        yield Backends(settings, engine, store, Orphans(engine, store, settings.orphan_seconds), home)
