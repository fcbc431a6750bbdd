"""From the bytes of a user's file to its text."""

from pathlib import Path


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
