"""Temporary folders that are removed even after a SIGKILL, by whoever comes next."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_YOUNG_SECONDS = 2  # A folder is made before it is locked.


def _lock(descriptor: int, wait: bool) -> None:
    import fcntl  # Windows lacks it, and must get as far as `evoprune --help`.

    fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def held_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """The system releases the lock when its process ends, however that happens."""
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _lock(descriptor, wait=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def abandoned(parent: Path, prefix: str) -> Iterator[Path]:
    """This user's held folders whose processes have ended. Each is removed after its turn."""
    for folder in parent.glob(f"{prefix}*"):
        free = False
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                facts = os.fstat(descriptor)
                if facts.st_uid == os.getuid() and time.time() - facts.st_mtime > _YOUNG_SECONDS:
                    _lock(descriptor, wait=False)
                    free = True
            finally:
                os.close(descriptor)
        if free:
            yield folder
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Under TMPDIR, after clearing away what killed jobs left there."""
    parent, prefix = Path(tempfile.gettempdir()), "evoprune-scratch-"
    for _ in abandoned(parent, prefix):
        pass
    with held_folder(parent, prefix) as folder:
        yield folder
