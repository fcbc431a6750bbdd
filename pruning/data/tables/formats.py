"""A table from a file of any format. Files are streamed, and a long one is sampled."""

import json
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from evoprune.pruning.data.tables.columns import is_known_name, number
from evoprune.pruning.data.tables.delimited import Row, read_delimited
from evoprune.pruning.data.tables.table import Table
from evoprune.pruning.data.text.lines import is_text
from evoprune.pruning.spec.encoding import text_encoding
from evoprune.pruning.spec.errors import SpecError, describe
from evoprune.pruning.spec.optional import require

MOST_ROWS = 200_000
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
