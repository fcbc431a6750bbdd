"""CSV and TSV as people save them: any common separator and encoding, with titles and empty rows."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from evoprune.pruning.spec.encoding import text_encoding
from evoprune.pruning.spec.errors import SpecError

_SEPARATORS = "\t;,|"
_SAMPLE_ROWS = 300
Row = tuple[int, list[str]]  # with the line on which it ends


class _QuotingError(ValueError):
    pass


def read_delimited(path: Path, source: str) -> Iterator[Row]:
    """The header and then the rows, all of one width."""
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))
    encoding = text_encoding(path)
    quoted = {each: each != "\t" or _quotes_hold(path, encoding) for each in _SEPARATORS}
    trials = {each: _trial(_rows(path, encoding, each, quoted[each])) for each in _SEPARATORS}
    separator = max(trials, key=lambda each: trials[each][0])
    _, width = trials[separator]
    header: list[str] = []
    try:
        for line, cells in _rows(path, encoding, separator, quoted[separator]):
            if not header:
                # Above the header, a title fills only its first cell, or few of many.
                if len(cells) >= width and (width == 1 or 2 * sum(map(bool, cells[1:width])) >= width - 1):
                    yield line, (header := cells[:width])
            elif any(cells[width:]):
                raise SpecError(
                    f"{source}: line {line} has {len(cells)} values, but the header has {width}. "
                    f"Put text that holds {separator!r} in double quotes."
                )
            elif cells[:width] != header:  # Joined files repeat it.
                yield line, (cells + [""] * width)[:width]
    except _QuotingError as error:
        raise SpecError(f'{source}: near line {error} a quote is not closed. Write a quote in text as "".') from None


def _rows(path: Path, encoding: str, separator: str, quoted: bool) -> Iterator[Row]:
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        lines = (line.replace("\0", "").replace("\x1a", "") for line in file)
        reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
        line = 0
        try:
            for cells in reader:
                line = reader.line_num
                if any(cells := [cell.strip() for cell in cells]) and not _names_the_separator(line, cells):
                    yield line, cells
        except csv.Error:
            raise _QuotingError(line + 1) from None


def _names_the_separator(line: int, cells: list[str]) -> bool:
    return line == 1 and cells[0].lower().startswith("sep=")


def _trial(reading: Iterator[Row]) -> tuple[float, int]:
    """How well one separator explains the first rows, and the width that it gives them."""
    rows: list[list[str]] = []
    with suppress(_QuotingError):
        for _, cells in islice(reading, _SAMPLE_ROWS):
            rows.append(cells)
    if not (counts := Counter(len(cells) for cells in rows if len(cells) > 1)):
        return 0.0, 1
    fields, agreeing = counts.most_common(1)[0]
    width = max(max(place for place, cell in enumerate(cells, 1) if cell) for cells in rows if len(cells) == fields)
    return agreeing / max(len(rows), 3), width


def _quotes_hold(path: Path, encoding: str) -> bool:
    """Many TSV files do no quoting, and a quote in them is just text."""
    try:
        return not any(
            "\t" in cell and "\n" in cell for _, cells in _rows(path, encoding, "\t", True) for cell in cells
        )
    except _QuotingError:
        return False
