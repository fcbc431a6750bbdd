"""Sentences for a tagger: CoNLL files, tables with a list of tokens in each row, and plain text."""

import csv
import re
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from evoprune.pruning.data.columns import column_named, find_column, list_in, text_columns
from evoprune.pruning.data.examples import WORD_START, WORD_TOKEN, Examples
from evoprune.pruning.data.tables import MOST_ROWS, Table, plain_name
from evoprune.pruning.data.text import padded
from evoprune.pruning.data.tokenized import as_examples, encoded_texts
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.files import text_lines

_TOKENS, _TAGS = (
    ("tokens", "words", "token", "word"),
    ("nertags", "tags", "labels", "ner", "label", "tag", "postags", "upos"),
)
_HEADER_WORDS = {
    "word",
    "token",
    "tokens",
    "words",
    "form",
    "tag",
    "tags",
    "label",
    "labels",
    "ner",
    "pos",
    "chunk",
    "nertags",
    "nertag",
    "id",
}
_ENTITY_TAG = re.compile(r"O|[BIESLU][-_].+", re.IGNORECASE)
_SNIFFED_LINES = 2000


@dataclass(frozen=True)
class Sentences:
    texts: list[str] | list[list[str]]  # whole, or split into words
    tags: list[list[str]] | None = None


def read_conll(path: Path, source: str, encoding: str, label_column: str | None) -> Sentences | None:
    """A word on each line, and a blank line after each sentence. None for a file that is not laid out so."""
    lines = list(islice(text_lines(path, source, encoding), 30 * MOST_ROWS))
    separator = _separator([line.strip() for line in lines[:_SNIFFED_LINES] if line.strip()])
    sentences: list[list[tuple[int, list[str]]]] = [[]]
    for number, line in enumerate(lines, 1):
        cells = _cells(line.strip(), separator)
        if not any(cells) or cells[0] == "-DOCSTART-":
            sentences += [[]] if sentences[-1] else []
        elif sentences[-1] or not re.match(r"#\s*[\w. ]+=|#\s*(newdoc|newpar|id\b)", line):  # CoNLL-U's comments
            sentences[-1].append((number, cells))
    rows = [row for sentence in sentences for row in sentence]
    widths = [len(cells) for _, cells in rows[:_SNIFFED_LINES]]
    width = max(set(widths), key=widths.count, default=0)
    if len(sentences) < 3 or len(rows) < 2 * (len(sentences) - 1) or widths.count(width) < 0.9 * len(widths):
        return None
    # A title or the columns' names may stand above the first word.
    above = [number for number, cells in rows[:4] if len(cells) != width or _is_header(cells)]
    sentences = [own for each in sentences if (own := [row for row in each if row[0] > max(above, default=0)])]
    for number, cells in (row for sentence in sentences for row in sentence if len(row[1]) != width):
        raise SpecError(
            f"{source}: line {number} has {len(cells)} columns, and the others {width}. Give a word and its tag on "
            "each line, and a blank line after each sentence."
        )
    columns = [[cells[index] for sentence in sentences[:200] for _, cells in sentence] for index in range(width)]
    is_numbered = width > 2 and all(sentence[0][1][0] in ("0", "1", "1-2") for sentence in sentences[:200])
    if is_numbered:  # CoNLL-U also lists contractions and empty nodes, as 1-2 and 1.1.
        sentences = [[row for row in sentence if row[1][0].isdecimal()] for sentence in sentences]
    words = [[cells[is_numbered] for _, cells in sentence] for sentence in sentences]
    if width == 1:
        return Sentences(words)
    tag = _tag_column(columns, is_numbered, label_column, source)
    return Sentences(words, [[cells[tag] for _, cells in sentence] for sentence in sentences])


def _separator(lines: list[str]) -> str | None:
    """That which nearly every line has. None stands for blanks."""
    for each in ("\t", ",", ";"):
        fitting = (each in line and (each == "\t" or " " not in line.replace(f"{each} ", each)) for line in lines)
        if sum(fitting) > 0.9 * len(lines):
            return each
    return None


def _cells(line: str, separator: str | None) -> list[str]:
    if separator is None or separator == "\t":
        return [cell.strip() for cell in line.split("\t")] if "\t" in line else line.split()
    if line.startswith(2 * separator) and line.strip(separator):  # The word is the separator itself.
        line = f'"{separator}"{line[1:]}'
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator), [])]


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and all(plain_name(cell) in _HEADER_WORDS for cell in cells)


def _tag_column(columns: list[list[str]], is_numbered: bool, given: str | None, source: str) -> int:
    """The last that holds entities' tags; else CoNLL-U's part of speech, or the last."""
    if given:
        if not given.isdecimal() or not 2 <= int(given) <= len(columns):
            raise SpecError(
                f"the columns of {source} go by number. Give one from 2 to {len(columns)}.", field="label_column"
            )
        return int(given) - 1
    fitting = [index for index, cells in enumerate(columns) if index and all(map(_ENTITY_TAG.fullmatch, cells))]
    return fitting[-1] if fitting else 3 if is_numbered and len(columns) == 10 else len(columns) - 1


def sentences_in(table: Table, text_column: list[str], label_column: str | None) -> Sentences:
    column = find_column(table, text_column[0], "text_column") if text_column else column_named(table, _TOKENS)
    column = column or text_columns(table, [], label_column)[0]
    has_given = label_column and plain_name(label_column) in map(plain_name, table.columns)
    label = find_column(table, label_column or "", "label_column") if has_given else column_named(table, _TAGS)
    cells = table.filled(column)
    if all(len(_items(cell)) == 1 for cell in cells) and (label or plain_name(column) in _TOKENS):
        return _joined_words(table, cells, label)
    if label is None and list_in(cells[0]) is None:
        return Sentences(cells)
    words = [_items(cell) for cell in cells]
    if label is None or not any(table.columns[label]):
        return Sentences(words)
    tags = [_items(cell) for cell in table.columns[label]]
    for own, its, line in zip(words, tags, table.lines, strict=True):
        if len(own) != len(its):
            raise SpecError(
                f"{table.source}: line {line} has {len(own)} words and {len(its)} tags. Give each word one."
            )
    return Sentences(words, tags)


def _joined_words(table: Table, words: list[str], label: str | None) -> Sentences:
    """Of a table with a word in each row, and a column that changes or is filled where a sentence begins."""
    column = column_named(table, ("sentence#", "sentenceid", "sentid", "sentence", "sentenceidx"))
    if column is None:
        raise SpecError(
            f"{table.source} has one word in each row, and nothing says where a sentence ends. Put a blank line there, "
            "or add a column sentence_id."
        )
    names: list[str] = []
    for name in table.columns[column]:
        names.append(name or "".join(names[-1:]))
    rows = [list(group) for _, group in groupby(range(len(words)), names.__getitem__)]
    tags = table.filled(label) if label else None
    return Sentences(
        [[words[row] for row in each] for each in rows],
        [[tags[row] for row in each] for each in rows] if tags else None,
    )


def _items(cell: str) -> list[str]:
    found = list_in(cell)
    return cell.split() if found is None else found


def tagged_examples(
    tokenizer: Any, sentences: Sentences, window: int, source: str, notes: list[str]
) -> tuple[Examples, list[str] | None]:
    """And the tag at each token that starts a word, row after row."""
    rows = [row for row, text in enumerate(sentences.texts) if text]
    if not rows or not tokenizer.is_fast:
        problem = "has no words" if not rows else "needs a tokenizer that says which word a token is of"
        raise SpecError(f"{source} {problem}. Check it, and save the model with a tokenizer.json.")
    is_split = isinstance(sentences.texts[rows[0]], list)
    texts = [sentences.texts[row] for row in rows]
    if is_split and tokenizer.tokenize(" a") != tokenizer.tokenize("a"):  # RoBERTa's words begin with their blank.
        texts = [[f" {word}" for word in words] for words in texts]
    encoded = encoded_texts(tokenizer, [texts], window, source, notes, is_split_into_words=is_split)
    words = padded([[-1 if each is None else each for each in encoded.word_ids(row)] for row in range(len(rows))])
    starts = (words >= 0) & (words.diff(prepend=words.new_full((len(words), 1), -1)) != 0)
    examples = as_examples(encoded, source, {WORD_TOKEN: words >= 0, WORD_START: starts})
    if sentences.tags is None:
        return examples, None
    pairs = zip(rows, words, starts, strict=True)
    return examples, [sentences.tags[row][word] for row, own, first in pairs for word in own[first].tolist()]
