"""A table's cells, by column."""

import csv
import json
import math
import random
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from evoprune.pruning.data.text.vocabulary import is_text
from evoprune.pruning.spec.errors import SpecError, describe
from evoprune.pruning.spec.files import text_encoding
from evoprune.pruning.spec.optional import require

LABEL_NAMES = ("label", "labels", "y", "target", "class", "goldlabel")
TEXT_PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("source", "target"),
)


def plain_name(name: str) -> str:
    return re.sub(r"[\s_:-]", "", name.casefold())


def is_known_name(name: str) -> bool:
    return plain_name(name) in (*LABEL_NAMES, "text", "sentence", *(each for pair in TEXT_PAIR_NAMES for each in pair))


def number(text: str) -> float | None:
    """With a decimal point or a decimal comma."""
    try:
        value = float(text.replace("\N{MINUS SIGN}", "-").replace(",", ".") if "_" not in text else "")
    except ValueError:
        return None
    return value if math.isfinite(value) else None


@dataclass(frozen=True)
class Table:
    columns: dict[str, list[str]]  # Values are text, and a missing one is empty.
    lines: list[int]  # where each row stands in the file
    source: str

    def filled(self, column: str) -> list[str]:
        if "" in (values := self.columns[column]):
            raise SpecError(
                f"{self.source}: {values.count('')} rows have no '{column}', the first in line "
                f"{self.lines[values.index('')]}. Fill or remove them."
            )
        return values


MOST_ROWS = 200_000
Row = tuple[int, list[str]]  # with the line on which it ends
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def is_surely_table(path: Path) -> bool:
    """For where it might also be plain text."""
    return is_parquet(path) or path.suffix.lower() in _SUFFIXES or _start(path).startswith('{"')


def read_table(path: Path, source: str, seed: int, notes: list[str]) -> Table:
    if is_parquet(path):
        rows = _records(_parquet(path, source), source)
    elif not is_text(path):
        raise SpecError(f"{source} is no table that can be read. Save it as CSV, TSV, JSON Lines or Parquet.")
    elif _start(path).startswith(("{", "[{", "[\n", "[\r", "[ ")):
        rows = _records(_json(path, source), source)
    else:
        rows = _below_titles(read_delimited(path, source))
    first = next(rows, None)
    kept, count = _sample(rows, seed)
    if first is None or not kept:
        raise SpecError(f"{source} has no rows under a header. Give a row of column names, and one example a row.")
    if count > len(kept):
        notes.append(f"{source} has {count:,} rows, of which {len(kept):,} were drawn.")
    header = first[1]
    if _is_a_row(header, [cells for _, cells in kept]):
        header, kept = [str(place) for place in range(1, len(header) + 1)], [first, *kept]
        notes.append(f"{source} has no header, so its columns are called 1 to {len(header)}.")
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise SpecError(f"{source} has two columns called '{repeated[0]}'. Rename one.")
    columns = {
        name: [(cells + [""] * (place + 1 - len(cells)))[place] for _, cells in kept]
        for place, name in enumerate(header)
    }
    return Table(columns, [line for line, _ in kept], source)


def _is_a_row(header: list[str], rows: list[list[str]]) -> bool:
    """A label recurs in its column, whereas a name does not, and names are no fractions."""
    whole = [name for name in header if name.isdecimal()]
    if any(map(is_known_name, header)) or (len(whole) > 2 and whole == [str(n) for n in range(len(whole))]):
        return False
    counts = [
        sum(cells[place : place + 1] == [name] for cells in rows[:2000]) for place, name in enumerate(header) if name
    ]
    return max(counts, default=0) > 1 or all(number(name) is not None for name in header)


def _below_titles(rows: Iterator[Row]) -> Iterator[Row]:
    """A title may have as many cells as the header. Then the header is told by a well-known name."""
    top = list(islice(rows, 5))
    named = (
        place for place, (_, cells) in enumerate(top) if any(is_known_name(cell) for cell in cells if len(cell) > 1)
    )
    start = next(named, 0)
    recurs = top and any(
        cell and cell == other
        for _, cells in top[start + 1 :]
        for cell, other in zip(top[start][1], cells, strict=True)
    )
    yield from top[0 if recurs else start :]
    yield from rows


def _sample(rows: Iterator[Row], seed: int) -> tuple[list[Row], int]:
    chance, kept, count = random.Random(seed), list[Row](), 0
    for count, row in enumerate(rows, 1):
        if count <= MOST_ROWS:
            kept.append(row)
        elif (place := chance.randrange(count)) < MOST_ROWS:
            kept[place] = row
    return sorted(kept), count


def _start(path: Path) -> str:
    with path.open(encoding=text_encoding(path), errors="replace") as file:
        return file.read(256).lstrip()


def _records(records: Iterator[tuple[int, Any]], source: str) -> Iterator[Row]:
    """The header is yielded first, and grows as later records bring new keys."""
    header: list[str] = []
    yield 0, header
    for line, record in records:
        if not isinstance(record, dict):
            raise SpecError(
                f'{source}: record {line} is no object. Give one such as {{"text": "...", "label": 1}} a line.'
            )
        flat = dict(_flattened(record))
        header += [key for key in flat if key not in header]
        if any(flat.values()):
            yield line, [flat.get(key, "") for key in header]


def _flattened(record: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict) and not prefix:
            yield from _flattened(value, f"{key}.")
        else:
            yield f"{prefix}{key}".strip(), "" if value is None else str(value).strip()


def _json(path: Path, source: str) -> Iterator[tuple[int, Any]]:
    line = 0
    with path.open(encoding=text_encoding(path), errors="replace") as file:
        try:
            if _start(path).startswith("["):
                yield from enumerate(json.load(file, strict=False), 1)
                return
            for line, text in enumerate(file, 1):
                if text := text.strip().strip("\x1a\ufeff"):
                    yield line, json.loads(text, strict=False)
        except (ValueError, RecursionError) as error:
            raise SpecError(
                f"{source}: line {line or getattr(error, 'lineno', 1)} is not JSON ({getattr(error, 'msg', error)}). "
                "Give one whole object a line."
            ) from None


def _parquet(path: Path, source: str) -> Iterator[tuple[int, Any]]:
    parquet = require("pyarrow.parquet", "parquet", f"{source}, a Parquet file,")
    try:
        with path.open("rb") as file:
            yield from enumerate(
                (row for part in parquet.ParquetFile(file).iter_batches(4096) for row in part.to_pylist()), 1
            )
    except (OSError, ValueError, NotImplementedError) as error:
        raise SpecError(f"{source} is cut off or damaged ({describe(error)}). Write or copy it again.") from None


_SEPARATORS = "\t;,|"
_SAMPLE_ROWS = 300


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
