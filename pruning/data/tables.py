"""CSV, TSV, JSON, Parquet and lines of text, as columns of text. Files are streamed, and a long one is sampled."""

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

from evoprune.pruning.spec.errors import SpecError, describe, require
from evoprune.pruning.spec.files import starts_with, text_lines

MOST_ROWS = 200_000  # Twice the most that a job scores by default, and few enough to hold as Python strings.
LABEL_NAMES = ("label", "labels", "y", "target", "class", "goldlabel")
TEXT_PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("source", "target"),
    ("query", "passage"),
    ("query", "document"),
)
_TEXT_NAMES = ("text", "texts", "sentence", "sentences", "query", "document", "passage", "question")
_KNOWN_NAMES = {*LABEL_NAMES, *_TEXT_NAMES, *(name for pair in TEXT_PAIR_NAMES for name in pair)}
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
PARQUET = b"PAR1"
_SEPARATORS = "\t;,|"  # A tie goes to the first: commas are the likelier to be part of the text or of a number.
_NO_SEPARATOR = "\x1f"
_SNIFFED_ROWS = 300

Row = tuple[int, list[str]]  # the line on which it ends, and its cells


@dataclass(frozen=True)
class Table:
    columns: dict[str, list[str]]  # Values are text, and a missing one is empty.
    lines: list[int]  # where each row stands in the file
    source: str

    def filled(self, column: str) -> list[str]:
        """The values of a column in which none may be missing."""
        values = self.columns[column]
        if "" in values:
            raise SpecError(
                f"{self.source}: {values.count('')} rows have no '{column}', the first in line "
                f"{self.lines[values.index('')]}. Fill or remove them."
            )
        return values


def plain_name(name: str) -> str:
    """A column's name without case or punctuation."""
    return re.sub(r"[\s_:-]", "", name.casefold())


def number(text: str) -> float | None:
    """A finite number with a decimal point or a decimal comma, or None."""
    if "_" in text:  # float() would read 1_2 as twelve.
        return None
    try:
        value = float(text.replace("\N{MINUS SIGN}", "-").replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_surely_table(path: Path, source: str, encoding: str) -> bool:
    """For a file that might also be plain text."""
    if starts_with(path, PARQUET) or path.suffix.lower() in _SUFFIXES:
        return True
    return _first_characters(path, source, encoding).startswith('{"')


def looks_like_table(path: Path, source: str, encoding: str, separators: str, columns: list[str]) -> bool:
    """For a file that might be a text on each line: whether a header or one of those separators says otherwise.

    `columns` are names that a header may have, beside the well-known ones.
    """
    if is_surely_table(path, source, encoding):
        return True
    file = _CsvFile(path, source, encoding)
    top = [line for line in islice(text_lines(path, source, encoding), 20) if line.strip()][:5]
    for line in top:
        cells = {plain_name(cell.strip('"\n')) for cell in re.split(f"[{_SEPARATORS}]", line)}
        is_known = len(cells) > 1 and len(cells & _KNOWN_NAMES) >= min(len(cells) / 2, 2)
        if is_known or cells.intersection(map(plain_name, columns)):
            return True
    return any(file.fit(each, quoted=each != "\t")[0] > 0.95 for each in separators)


def read_text_lines(path: Path, source: str, encoding: str, seed: int, notes: list[str]) -> Table:
    """A text on each line, as a table with the one column `text`."""
    lines = enumerate(text_lines(path, source, encoding), 1)
    rows = _skip_titles((line, [text.strip()]) for line, text in lines if text.strip())
    kept, count = _reservoir_sample((row for row in rows if plain_name(row[1][0]) not in _TEXT_NAMES), seed)
    if not kept:
        raise SpecError(f"{source} holds no text. Give one text on each line.")
    if count > len(kept):
        notes.append(f"{source} has {count:,} lines, of which {len(kept):,} were drawn.")
    return Table({"text": [cells[0] for _, cells in kept]}, [line for line, _ in kept], source)


def read_table(path: Path, source: str, encoding: str, seed: int, notes: list[str]) -> Table:
    if starts_with(path, PARQUET):
        rows = _rows_of_records(_parquet_records(path, source), source)
    elif _is_json(path, source, encoding):
        rows = _rows_of_records(_json_records(path, source, encoding), source)
    else:
        rows = _skip_titles(_CsvFile(path, source, encoding).rows())
    first = next(rows, None)
    kept, count = _reservoir_sample(rows, seed)
    if first is None or not kept:
        raise SpecError(f"{source} has no rows under a header. Give a row of column names, and one example a row.")
    if count > len(kept):
        notes.append(f"{source} has {count:,} rows, of which {len(kept):,} were drawn.")
    _, header = first
    if not _is_header(header, kept):
        header = [str(index + 1) for index in range(len(header))]
        kept.insert(0, first)
        notes.append(f"{source} has no header, so its columns are called 1 to {len(header)}.")
    columns: dict[str, list[str]] = {}
    for index, name in enumerate(header):
        if name and name in columns:
            raise SpecError(f"{source} has two columns called '{name}'. Rename one.")
        columns[name] = [cells[index] if index < len(cells) else "" for _, cells in kept]
    return Table(columns, [line for line, _ in kept], source)


def _is_json(path: Path, source: str, encoding: str) -> bool:
    if path.suffix.lower() in (".jsonl", ".ndjson"):  # With a stray first line it would pass for a one-column CSV.
        return True
    return _first_characters(path, source, encoding).startswith(("{", "[{", "[\n", "[ ", '["'))


def _first_characters(path: Path, source: str, encoding: str) -> str:
    return next((line.lstrip() for line in text_lines(path, source, encoding) if line.strip()), "")


def _is_header(cells: list[str], rows: list[Row]) -> bool:
    """A label recurs in its column and a name does not. Nor are names all numbers, unless pandas counted them."""
    if any(plain_name(cell) in _KNOWN_NAMES for cell in cells):
        return True
    if len(cells) == 1:
        return " " not in cells[0] and number(cells[0]) is None
    whole = [cell for cell in cells if cell.isdecimal()]
    if len(whole) > 2 and whole == [str(index) for index in range(len(whole))]:
        return True
    counts = Counter(pair for _, row in rows[:2000] for pair in enumerate(row))
    recurs = any(cell and counts[index, cell] > 1 for index, cell in enumerate(cells))
    return not recurs and any(number(cell) is None for cell in cells)


def _skip_titles(rows: Iterator[Row]) -> Iterator[Row]:
    """A title may have as many cells as the header. Then the header is told by a well-known name."""
    top = list(islice(rows, 5))
    for index, (_, cells) in enumerate(top):
        if any(len(cell) > 1 and plain_name(cell) in _KNOWN_NAMES for cell in cells):
            # If a cell recurs below, this is a row whose label happens to be such a word.
            if not any(a and a == b for _, below in top[index + 1 :] for a, b in zip(cells, below, strict=True)):
                top = top[index:]
            break
    yield from top
    yield from rows


def _reservoir_sample(rows: Iterator[Row], seed: int) -> tuple[list[Row], int]:
    """At most MOST_ROWS in the file's order, and how many there were. The first ones would not do: files are sorted."""
    generator = random.Random(seed)
    kept = list(islice(rows, MOST_ROWS))
    count = len(kept)
    for row in rows:
        count += 1
        index = generator.randrange(count)
        if index < MOST_ROWS:
            kept[index] = row
    return sorted(kept), count


class _UnclosedQuoteError(SpecError):
    pass


@dataclass(frozen=True)
class _CsvFile:
    """A delimited file as people save it: with any common separator, titles and empty rows.

    csv.Sniffer is not used, since it needs a sample in which nearly every line has equally many separators.
    """

    path: Path
    source: str
    encoding: str

    def rows(self) -> Iterator[Row]:
        """The header and then the rows, all of one width."""
        csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))  # A cell may hold a whole document.
        quoted = {separator: separator != "\t" or self._tabs_are_quoted() for separator in _SEPARATORS}
        fits = {separator: self.fit(separator, quoted[separator]) for separator in _SEPARATORS}
        separator = max(fits, key=lambda each: fits[each][0])
        share, width = fits[separator]
        if self._has_one_column(separator, share, width):
            yield from self._one_column()
            return
        header: list[str] = []
        for line, cells in self._parse(separator, quoted[separator]):
            if not header:
                # Above the header, a title fills only its first cell, or few of many.
                if len(cells) >= width and 2 * sum(map(bool, cells[1:width])) >= width - 1:
                    header = cells[:width]
                    yield line, header
            elif any(cells[width:]):
                raise SpecError(
                    f"{self.source}: line {line} has {len(cells)} values, but the header has {width}. "
                    f"Put text that holds {separator!r} in double quotes."
                )
            elif cells[:width] != header:  # Joined files repeat it.
                yield line, (cells + [""] * width)[:width]

    def _has_one_column(self, separator: str, share: float, width: int) -> bool:
        """Texts hold commas too, but not equally many, and their header has none."""
        if width == 1:  # Every row may still end in a separator.
            return share < 0.5
        lines = (line.strip() for line in text_lines(self.path, self.source, self.encoding))
        top = list(islice(filter(None, lines), 5))
        has_header = any(
            _KNOWN_NAMES.intersection(map(plain_name, line.split(separator))) for line in top if separator in line
        )
        is_named = any(plain_name(line.strip('"')) in _TEXT_NAMES for line in top)
        return not has_header and (is_named or (share < 0.5 and top[0].count(separator) != width - 1))

    def _one_column(self) -> Iterator[Row]:
        """Quoted as CSV is, if that reading works."""
        try:
            return iter(list(self._parse(_NO_SEPARATOR, quoted=True)))
        except _UnclosedQuoteError:
            return self._parse(_NO_SEPARATOR, quoted=False)

    def _parse(self, separator: str, quoted: bool) -> Iterator[Row]:
        lines = text_lines(self.path, self.source, self.encoding, newline="")
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
        line = 0
        try:
            for row in reader:
                line = reader.line_num
                cells = [cell.replace("\x1a", "").strip() for cell in row]
                is_hint = line == 1 and bool(cells) and cells[0].lower().startswith("sep=")  # Excel's
                if any(cells) and not is_hint and not re.fullmatch(r"```\w*", "".join(cells)):
                    yield line, cells
        except csv.Error:
            raise _UnclosedQuoteError(
                f'{self.source}: near line {line + 1} a quote is not closed. Write a quote in text as "".'
            ) from None

    def fit(self, separator: str, quoted: bool) -> tuple[float, int]:
        """The share of the first rows to which this separator gives one width, and that width less empty columns."""
        rows: list[list[str]] = []
        with suppress(_UnclosedQuoteError):
            for _, cells in islice(self._parse(separator, quoted), _SNIFFED_ROWS):
                rows.append(cells)
        lengths = Counter(len(cells) for cells in rows if len(cells) > 1)
        if not lengths:
            return 0.0, 1
        length, agreeing = lengths.most_common(1)[0]
        width = max(column for cells in rows if len(cells) == length for column, cell in enumerate(cells, 1) if cell)
        return agreeing / max(len(rows), 3), width  # A row or two before a broken quote prove little.

    def _tabs_are_quoted(self) -> bool:
        """Many TSV files do no quoting. Read as quoted, they break, or one cell swallows several rows."""
        try:
            return not any("\t" in cell and "\n" in cell for _, cells in self._parse("\t", True) for cell in cells)
        except _UnclosedQuoteError:
            return False


def _rows_of_records(records: Iterator[tuple[int, Any]], source: str) -> Iterator[Row]:
    """The header is yielded first, and grows as later records bring new keys."""
    header: list[str] = []
    yield 0, header
    for line, record in records:
        record = {"text": record} if isinstance(record, str) else record
        if not isinstance(record, dict):
            raise SpecError(
                f'{source}: record {line} is no object. Give one such as {{"text": "...", "label": 1}} a line.'
            )
        cells = dict(_flattened(record))
        if re.search("[\ud800-\udfff]", "".join(cells.values())):  # JSON can escape it, and tokenizers crash on it.
            raise SpecError(f"{source}: record {line} holds half of a character, such as \\ud83d alone. Remove it.")
        header += [key for key in cells if key not in header]
        if any(cells.values()):
            yield line, [cells.get(key, "") for key in header]


def _flattened(record: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """One level of nesting becomes columns such as `translation.en`."""
    for key, value in record.items():
        if isinstance(value, dict) and not prefix:
            yield from _flattened(value, f"{key}.")
        else:
            yield f"{prefix}{key}".strip(), "" if value is None else str(value).strip()


def _json_records(path: Path, source: str, encoding: str) -> Iterator[tuple[int, Any]]:
    lines = text_lines(path, source, encoding)
    if _first_characters(path, source, encoding).startswith("["):
        yield from enumerate(_parse_json("".join(lines), 1, source), 1)
        return
    for line, text in enumerate(lines, 1):
        text = text.strip().strip("\ufeff")  # Joined files keep their marks.
        if text:
            yield line, _parse_json(text, line, source)


def _parse_json(text: str, first_line: int, source: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise SpecError(
            f"{source}: line {line} is not JSON ({getattr(error, 'msg', error)}). Give one whole object a line."
        ) from None


def _parquet_records(path: Path, source: str) -> Iterator[tuple[int, Any]]:
    parquet = require("pyarrow.parquet", "parquet", f"{source}, a Parquet file,")
    try:
        with path.open("rb") as file:
            batches = parquet.ParquetFile(file).iter_batches(4096)
            yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
    except (OSError, ValueError, NotImplementedError) as error:
        raise SpecError(f"{source} is cut off or damaged ({describe(error)}). Write or copy it again.") from None
