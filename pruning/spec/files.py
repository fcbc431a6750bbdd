"""Opening, decoding and hashing the files that users name."""

import hashlib
import json
from pathlib import Path

from evoprune.pruning.spec.errors import SpecError


def existing_file(text: str | Path, field: str) -> Path:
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
    return path if (path := Path(text).expanduser()).is_dir() else existing_file(text, field)


def decode_text(raw: bytes) -> str:
    return raw.decode(_encoding(raw), errors="replace")


def text_encoding(path: Path) -> str:
    with path.open("rb") as file:
        return _encoding(file.read(1 << 24))


def _encoding(raw: bytes) -> str:
    """UTF-16 by its mark; UTF-8, even with a few broken characters; else Windows' Western encoding."""
    if raw[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return "utf-16"
    text = raw.decode("utf-8-sig", errors="replace")
    broken = text.count("\N{REPLACEMENT CHARACTER}")
    beyond_ascii = len(text) - len(text.encode("ascii", errors="ignore"))
    return "utf-8-sig" if 2 * broken <= beyond_ascii else "cp1252"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def shard_names(index: Path) -> list[str]:
    """As the index writes them. Raises ValueError if it is none."""
    try:
        return sorted({str(name) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"{index.name} has no weight_map") from None
