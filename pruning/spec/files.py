"""Opening, decoding and hashing the files that users name.

The client imports this at start, so it needs nothing beyond the standard library.
"""

import codecs
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from evoprune.pruning.spec.errors import SpecError

# Python lists these among its codecs, but no file is saved in them.
_NO_FILE_ENCODINGS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape", "charmap")

# Python decodes a block at a time, so its error cannot tell the line. Bad bytes are marked, and their line refused.
_BAD_BYTES = "\udc00"  # a lone surrogate, which no valid text holds
codecs.register_error("evoprune.mark", lambda error: (_BAD_BYTES, error.end))


def existing_file(text: str | Path, field: str) -> Path:
    """A file that can be read and is not empty."""
    path = Path(text).expanduser()
    try:
        with path.open("rb") as file:
            empty = not file.read(1)
    except FileNotFoundError:
        raise SpecError(f"{field}: the file '{text}' does not exist. Check the path.") from None
    except OSError as error:
        raise SpecError(f"{field}: '{text}' cannot be read ({error.strerror}). Give a readable file.") from None
    if empty:
        raise SpecError(f"{field}: the file '{text}' is empty. Write or copy it again.")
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
