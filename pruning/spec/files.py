"""Opening, decoding, hashing and unzipping the files that users name.

The client imports this at start, so it needs nothing beyond the standard library.
"""

import codecs
import hashlib
import json
import shutil
import stat
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from evoprune.pruning.spec.errors import SpecError

# Python lists these among its codecs, but no file is saved in them.
_NO_FILE_ENCODINGS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape", "charmap")

# Python decodes a block at a time, so its error cannot tell the line. Bad bytes are marked, and their line refused.
_BAD_BYTES = "\udc00"  # a lone surrogate, which no valid text holds
codecs.register_error("evoprune.mark", lambda error: (_BAD_BYTES, error.end))

# Against zip bombs. Weights and images hardly compress; what unpacks to a small size may have any ratio.
MOST_ENTRIES = 2_000_000
_MOST_RATIO, _SMALL_BYTES = 200, 256 << 20


def existing_file(text: str | Path, field: str) -> Path:
    """A file that can be read and is not empty."""
    path = Path(text).expanduser()
    try:
        with path.open("rb") as file:
            empty = not file.read(1)
    except FileNotFoundError:
        raise SpecError(f"the file '{text}' does not exist. Check the path.", field=field) from None
    except OSError as error:
        raise SpecError(f"'{text}' cannot be read ({error.strerror}). Give a readable file.", field=field) from None
    if empty:
        raise SpecError(f"the file '{text}' is empty. Write or copy it again.", field=field)
    return path


def existing_path(text: str | Path, field: str) -> Path:
    """A folder, or a file that can be read."""
    path = Path(text).expanduser()
    return path if path.is_dir() else existing_file(text, field)


def starts_with(path: Path, *signatures: bytes) -> bool:
    """Formats are told by content, since an upload keeps whatever name the user gave it."""
    with path.open("rb") as file:
        return file.read(max(map(len, signatures))).startswith(signatures)


def codec_name(encoding: str) -> str:
    """Python's own name for a text encoding: `Windows-1252` gives `cp1252`."""
    try:
        "a".encode(encoding)  # Unlike the look-up, this refuses codecs such as base64 and zip.
        name = codecs.lookup(encoding).name
    except (LookupError, ValueError):
        name = None
    if name is None or name in _NO_FILE_ENCODINGS:
        raise SpecError(
            f"'{encoding[:80]}' is not a text encoding. Give one such as utf-8, utf-16, cp1252, cp1251, cp932 or gbk."
        )
    return name


def text_lines(path: Path, source: str, encoding: str | None, newline: str | None = None) -> Iterator[str]:
    """Stream a file's lines with their ends, without a byte order mark. All of users' text is decoded here.

    Nothing is guessed or replaced: most legacy encodings accept each other's bytes, and a model scores the garbled
    text without complaint. `encoding` is the spec's setting, or None for a file that is always UTF-8.
    `newline` is `open`'s.
    """
    try:
        with path.open(encoding=encoding or "utf-8", errors="evoprune.mark", newline=newline) as file:
            for number, line in enumerate(file, 1):
                if number == 1:
                    line = line.removeprefix("\ufeff")
                line = line.rstrip("\0\x1a")  # Some exports end in padding, or in DOS's end-of-file mark.
                if _BAD_BYTES in line:
                    raise _not_text(source, number, encoding)
                if "\0" in line:  # Valid UTF-8, but it is what UTF-16 with no mark and binary files look like.
                    raise _not_text(source, number, encoding, " (it holds a NUL character)")
                yield line
    except UnicodeError:  # UTF-16 or UTF-32 with no byte order mark
        raise _not_text(source, 1, encoding) from None


def _not_text(source: str, line: int, encoding: str | None, why: str = "") -> SpecError:
    if encoding is None:
        return SpecError(
            f"{source}: line {line} is not UTF-8 text{why}. "
            "Save the file as UTF-8: the encoding setting applies only to data and vocabularies."
        )
    message = (
        f"{source}: line {line} is not text in the encoding {encoding}{why}. "
        "Set encoding to the one that the file was saved in, such as cp1252 or utf-16."
    )
    if line == 1:  # Binary files fail here too.
        message += " If it is not meant to be text: unpack it, or save arrays with numpy.savez(path, x=..., y=...)."
    return SpecError(message)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def shard_names(index: Path) -> list[str]:
    """The files that a sharded checkpoint's index lists. Raises ValueError if it is no such index."""
    try:
        weight_map = json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"]
        return sorted({str(name) for name in weight_map.values()})
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"{index.name} has no weight_map") from None


@dataclass(frozen=True)
class InputLimits:
    unpacked_bytes: int = 256 << 30  # of one zip
    model_bytes: int | None = None

    def check_model(self, size_bytes: int) -> None:
        if self.model_bytes is not None and size_bytes > self.model_bytes:
            raise SpecError(
                f"it has {size_bytes:,} bytes, and this server takes {self.model_bytes:,}. "
                "Give a smaller one, or have EVOPRUNE_MAX_MODEL_BYTES raised.",
                field="model",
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
                    f"'{path}' does not unpack ({error}). Zip it again, with no password.", field=field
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
                f"'{path}' would unpack to {size_bytes:,} bytes in {len(entries):,} files. The limits are "
                f"{most_bytes:,} bytes, {_MOST_RATIO} times the zip's size, the free disk space and "
                f"{MOST_ENTRIES:,} files. Give a smaller one, or run the job on the folder itself.",
                field=field,
            )
        for entry in entries:
            entry.filename = entry.filename.replace("\\", "/")  # as some Windows tools write it
            name = PureWindowsPath(entry.filename)  # Its anchor is `/` or a drive, on any system.
            outside = name.anchor or ".." in name.parts
            if outside or stat.S_ISLNK(entry.external_attr >> 16):
                raise SpecError(
                    f"'{entry.filename}' in '{path}' is a link or points outside its folder. "
                    "Zip the folder itself, with links replaced by their files.",
                    field=field,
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
