"""Keeping the machine's other users out of the server's files, whatever the umask is or was when they were made."""

import os
import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_private_folders(parent: Path, names: Collection[str], also_ours: Collection[str] = ()) -> None:
    """Make these folders in `parent`, or close them to other users if they exist.

    `parent` is closed too, unless it holds things that are not ours: it may be a project's folder, or /tmp.
    """
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in names:
        (parent / name).mkdir(mode=0o700, exist_ok=True)
        _close(parent / name)
    with suppress(PermissionError):  # A mounted volume often belongs to root.
        if {each.name for each in parent.iterdir()} <= {*names, *also_ours}:
            _close(parent)


def make_private_database(path: Path) -> None:
    """SQLite gives the files that it adds beside a database the database's own permissions."""
    with suppress(FileExistsError):  # One that exists is never opened here: closing it would drop SQLite's locks.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    for name in database_files(path.name):
        with suppress(FileNotFoundError):
            _close(path.with_name(name))


def database_files(name: str) -> list[str]:
    return [f"{name}{ending}" for ending in ("", "-wal", "-shm", "-journal")]


def _close(path: Path) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & _GROUP_AND_OTHERS:
        path.chmod(mode & ~_GROUP_AND_OTHERS)
