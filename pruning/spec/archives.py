"""Folders that arrive as zips, and the limits on what a job may load."""

import shutil
import stat
import tempfile
import weakref
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from evoprune.pruning.spec.errors import SpecError

# Against zip bombs. Weights and images hardly compress; what unpacks to a small size may have any ratio.
MOST_ENTRIES = 2_000_000
_MOST_RATIO, _SMALL_BYTES = 200, 256 << 20


@dataclass(frozen=True)
class InputLimits:
    unpacked_bytes: int = 256 << 30  # of one zip
    model_bytes: int | None = None

    def check_model(self, size_bytes: int) -> None:
        if self.model_bytes is not None and size_bytes > self.model_bytes:
            raise SpecError(
                f"model: it has {size_bytes:,} bytes, and this server takes {self.model_bytes:,}. "
                "Give a smaller one, or have EVOPRUNE_MAX_MODEL_BYTES raised."
            )


def is_zipped_folder(path: Path) -> bool:
    """.npz files, torch checkpoints and spreadsheets are zips too."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return False
    arrays = all(name.endswith(".npy") for name in names)
    checkpoint = any(name.endswith("/data.pkl") and f"{name[:-8]}version" in names for name in names)
    return not (arrays or checkpoint or "[Content_Types].xml" in names)


def is_hidden(parts: tuple[str, ...]) -> bool:
    """What operating systems and tools leave in folders."""
    return any(part.startswith(".") or part in ("__MACOSX", "__pycache__", "@eaDir") for part in parts)


class Unpacker:
    """Unpacks each zip once, into a temporary folder that lasts as long as this object."""

    def __init__(self, most_bytes: int = InputLimits.unpacked_bytes, parent: Path | None = None) -> None:
        self._most_bytes, self._parent = most_bytes, parent
        self._folders: dict[Path, Path] = {}

    def open(self, path: Path, field: str) -> Path:
        """The path itself, or what a zipped folder holds, less any single folder around it."""
        if path.is_dir() or not is_zipped_folder(path):
            return path
        if path not in self._folders:
            folder = Path(tempfile.mkdtemp(prefix="evoprune-unpacked-", dir=self._parent))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            try:
                _unpack(path, folder, field, self._most_bytes)
            except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError) as error:
                raise SpecError(
                    f"{field}: '{path}' does not unpack ({error}). Zip it again, with no password."
                ) from None
            while [each.is_dir() for each in folder.iterdir()] == [True]:
                (folder,) = folder.iterdir()
            self._folders[path] = folder
        return self._folders[path]


def _unpack(path: Path, folder: Path, field: str, most_bytes: int) -> None:
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        size_bytes = sum(entry.file_size for entry in entries)  # zipfile never reads past an entry's stated size.
        limit = min(most_bytes, max(_SMALL_BYTES, _MOST_RATIO * path.stat().st_size))
        if size_bytes > min(limit, shutil.disk_usage(folder).free) or len(entries) > MOST_ENTRIES:
            raise SpecError(
                f"{field}: '{path}' would unpack to {size_bytes:,} bytes in {len(entries):,} files. The limits are "
                f"{most_bytes:,} bytes, {_MOST_RATIO} times the zip's size, the free disk space and "
                f"{MOST_ENTRIES:,} files. Give a smaller one, or run the job on the folder itself."
            )
        for entry in entries:
            entry.filename = entry.filename.replace("\\", "/")  # as some Windows tools write it
            name = PureWindowsPath(entry.filename)  # Its anchor is `/` or a drive, on any system.
            outside = name.anchor or ".." in name.parts
            if outside or stat.S_ISLNK(entry.external_attr >> 16):
                raise SpecError(
                    f"{field}: '{entry.filename}' in '{path}' is a link or points outside its folder. "
                    "Zip the folder itself, with links replaced by their files."
                )
            if not is_hidden(name.parts):
                archive.extract(entry, folder)


def files_under(folder: Path) -> list[Path]:
    """In a fixed order, without hidden ones. A linked folder is entered once, so that a loop of links ends."""
    files, seen, waiting = [], set(), [folder]
    while waiting:
        current = waiting.pop()
        if current.resolve() not in seen:
            seen.add(current.resolve())
            inside = [each for each in current.iterdir() if not is_hidden((each.name,))]
            files += [each for each in inside if not each.is_dir()]
            waiting += sorted(each for each in inside if each.is_dir())
    return sorted(files)


def package_root(folder: Path) -> Path:
    """The nearest folder that is no Python package."""
    return next((each for each in (folder, *folder.parents) if not (each / "__init__.py").exists()), folder)
