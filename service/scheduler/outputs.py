"""Taking what a job has left in its folder.

Users' code may have put anything there, and may still be changing it. So only plain files are opened, no link is
followed, and each is copied to where the job cannot reach before anything else reads it.
"""

import errno
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import BaseModel, Field

from evoprune.pruning.export.artifacts import ARTIFACTS, EXTRAS, MODEL, REPORT
from evoprune.pruning.runtime.events import plain
from evoprune.pruning.runtime.snapshots import SNAPSHOT, SNAPSHOT_FORMAT
from evoprune.pruning.spec.errors import SpecError
from evoprune.service.scheduler.channel import LARGEST_INTEGER, MalformedError, reading
from evoprune.service.scheduler.job_process import ARTIFACTS_FOLDER, SNAPSHOT_FOLDER
from evoprune.service.settings import Settings

_NAME = re.compile(r"\w[\w .+@=-]{0,99}")
_MOST_MODEL_ENTRIES, _MOST_SNAPSHOT_FILES, _LONGEST_NAME = 1000, 10_000, 200
_CHUNK_BYTES = 4 << 20
_FAULTS = {
    errno.ENOENT: "it is missing",
    errno.EACCES: "it is unreadable",
    errno.ELOOP: "it is a link",
    errno.ENOTDIR: "a link or a file stands in place of a folder",
    errno.ENXIO: "it is no plain file",
}


class _Plan(BaseModel, strict=True):
    most_trainers: int = 1


class SnapshotState(BaseModel, strict=True):
    """What the server reads of snapshot.json."""

    format: int = Field(ge=2, le=SNAPSHOT_FORMAT)
    advances: int = Field(ge=0, le=LARGEST_INTEGER)
    seconds: float = Field(ge=0, allow_inf_nan=False)
    files: list[Annotated[str, Field(pattern=r"^[0-9a-z]{1,64}\.safetensors$")]]
    plan: _Plan = _Plan()


class Outputs:
    def __init__(self, folder: Path, copies: Path, settings: Settings) -> None:
        """`folder` is the job's, and `copies` one beyond its reach."""
        self._folder, self._copies, self._settings = folder, copies, settings
        self._snapshot_bytes = self._snapshot_files = 0

    def count_stored_snapshot(self, sizes_bytes: list[int]) -> None:
        """Of the files that earlier attempts have stored."""
        self._snapshot_bytes, self._snapshot_files = sum(sizes_bytes), len(sizes_bytes)

    def snapshot_state(self) -> tuple[SnapshotState, str]:
        """Also as text."""
        with reading(SNAPSHOT):
            text = self._read_text(f"{SNAPSHOT_FOLDER}/{SNAPSHOT}")
            return SnapshotState.model_validate_json(text), text

    @contextmanager
    def snapshot_file(self, name: str) -> Iterator[Path]:
        """A copy. Each counts towards the limits even if a later snapshot drops it, since it stays in the store."""
        self._snapshot_files += 1
        if self._snapshot_files > _MOST_SNAPSHOT_FILES:
            raise MalformedError("snapshot", f"it has over {_MOST_SNAPSHOT_FILES:,} files")
        self._snapshot_bytes += self._copy(f"{SNAPSHOT_FOLDER}/{name}", self._snapshot_bytes)
        yield (copy := self._copies / SNAPSHOT_FOLDER / name)
        copy.unlink()

    def artifacts(self) -> Path:
        """A folder with copies of them all, whose report is strict JSON."""
        with self._open(ARTIFACTS_FOLDER, os.O_DIRECTORY) as folder:
            extras = [name for name in EXTRAS if os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False)]
        total_bytes = 0
        for name in sorted({*ARTIFACTS, *extras, *self._model_files()} - {REPORT}):
            total_bytes += self._copy(f"{ARTIFACTS_FOLDER}/{name}", total_bytes)
        with reading(REPORT):
            text = self._read_text(f"{ARTIFACTS_FOLDER}/{REPORT}")
            report: Any = json.loads(text)
            if plain(report) != report:
                raise MalformedError(REPORT, "it holds NaN or an infinity")
        (self._copies / ARTIFACTS_FOLDER / REPORT).write_bytes(text.encode())
        return self._copies / ARTIFACTS_FOLDER

    def _model_files(self) -> Iterator[str]:
        """The only names that the job chooses. They become keys in the store, and paths on its owner's machine."""
        folders, count = [str(PurePosixPath(MODEL).parent)], 0
        for folder in folders:
            with self._open(f"{ARTIFACTS_FOLDER}/{folder}", os.O_DIRECTORY) as opened, os.scandir(opened) as entries:
                for entry in entries:
                    name, count = f"{folder}/{entry.name}", count + 1
                    if count > _MOST_MODEL_ENTRIES:
                        raise MalformedError("model folder", f"it has over {_MOST_MODEL_ENTRIES:,} entries")
                    if not _NAME.fullmatch(entry.name) or len(name) > _LONGEST_NAME:
                        raise MalformedError(f"file {name[:_LONGEST_NAME]!a}", "its name is not a plain, short one")
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(name)
                    else:
                        yield name

    def _read_text(self, name: str) -> str:
        return b"".join(self._chunks(name, "max_report_bytes", 0)).decode()

    def _copy(self, name: str, earlier_bytes: int) -> int:
        """Gives its size."""
        (copy := self._copies / name).parent.mkdir(parents=True, exist_ok=True)
        with copy.open("wb") as file:
            return sum(map(file.write, self._chunks(name, "max_result_bytes", earlier_bytes)))

    def _chunks(self, name: str, limit: str, earlier_bytes: int) -> Iterator[bytes]:
        """Up to the size that the file has now."""
        with self._open(name, os.O_NONBLOCK) as descriptor:
            facts = os.fstat(descriptor)
            if not stat.S_ISREG(facts.st_mode):
                raise MalformedError(name, "it is no plain file")
            if earlier_bytes + facts.st_size > getattr(self._settings, limit):
                raise SpecError(
                    f"With {name}, the job leaves {earlier_bytes + facts.st_size:,} bytes to store: "
                    f"{self._settings.limit(limit)}. Resume it once that is raised, or submit a smaller model."
                )
            for start in range(0, facts.st_size, _CHUNK_BYTES):
                yield os.pread(descriptor, min(_CHUNK_BYTES, facts.st_size - start), start)

    @contextmanager
    def _open(self, name: str, flags: int) -> Iterator[int]:
        """One step at a time, since O_NOFOLLOW guards only the last part of a path."""
        *folders, last = name.split("/")
        steps = [(str(self._folder), os.O_DIRECTORY), *((each, os.O_DIRECTORY) for each in folders), (last, flags)]
        with ExitStack() as stack:
            descriptor = None
            for part, kind in steps:
                try:
                    descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | kind, dir_fd=descriptor)
                except OSError as error:
                    if error.errno not in _FAULTS:
                        raise
                    raise MalformedError(name, _FAULTS[error.errno]) from None
                stack.callback(os.close, descriptor)
            assert descriptor is not None
            yield descriptor
