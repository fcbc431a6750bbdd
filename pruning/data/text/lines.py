"""Text files as lines of words."""

import re
from dataclasses import dataclass
from pathlib import Path

from evoprune.pruning.spec.encoding import decode_text
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.files import existing_file

_LINE_END = re.compile(r"\r\n|\n|\r")  # str.splitlines also breaks at characters that occur inside sentences.
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x19]")


@dataclass(frozen=True)
class Lines:
    words: list[list[str]]
    source: str  # how messages name it, as in "data 'valid.txt'"


def is_text(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096)
    return not start.startswith(b"PK\x03\x04") and not _CONTROLS.search(decode_text(start))


def read_lines(text: str, field: str) -> Lines:
    path, source = existing_file(text, field), f"{field} '{text}'"
    if not is_text(path):
        raise SpecError(f"{source} is not plain text. Give it as an unpacked text file, best in UTF-8.")
    lines = [line.split() for line in _LINE_END.split(decode_text(path.read_bytes()).removesuffix("\x1a"))]
    if not any(lines):
        raise SpecError(f"{source} holds no words. Check the file.")
    return Lines(lines if lines[-1] else lines[:-1], source)


def read_parallel(texts: list[str], field: str) -> tuple[Lines, Lines]:
    """Line i of one file translates line i of the other. Pairs of blank lines are left out."""
    source, target = (read_lines(text, field) for text in texts)
    lengths = [max(number for number, words in enumerate(side.words, 1) if words) for side in (source, target)]
    if len(source.words) != len(target.words) and lengths[0] != lengths[1]:
        raise SpecError(
            f"{field}: the parallel files differ in length: '{texts[0]}' has {len(source.words):,} lines and "
            f"'{texts[1]}' has {len(target.words):,}. Line i of one must translate line i of the other."
        )
    pairs = [pair for pair in zip(source.words, target.words, strict=False) if any(pair)]
    return Lines([pair[0] for pair in pairs], source.source), Lines([pair[1] for pair in pairs], target.source)
