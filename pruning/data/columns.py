"""Which of a table's columns hold the labels, the text and the features. One is inferred only if no other fits."""

import ast
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from evoprune.pruning.data.tables import LABEL_NAMES, TEXT_PAIR_NAMES, Table, number, plain_name
from evoprune.pruning.spec.errors import SpecError, listing, suggest

_INDEX_NAMES = ("", "id", "idx", "index", "unnamed0", "row")
_ITEM = r""""[^"]*"|'[^']*'|-?[\d.]+"""
_NUMPY_LIST = re.compile(rf"\[\s*(?:(?:{_ITEM})\s+)+(?:{_ITEM})\s*\]")


def column_named(table: Table, names: Sequence[str]) -> str | None:
    """The first of these that it has."""
    return next((each for name in names for each in table.columns if plain_name(each) == plain_name(name)), None)


def literal_in(cell: str) -> Any:
    """The list or dict that a cell holds, as JSON or pandas writes it. Otherwise None."""
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # numpy prints no commas, and Python would join its strings into one.
            if _NUMPY_LIST.fullmatch(cell):
                return [ast.literal_eval(each) for each in re.findall(_ITEM, cell)]
            return ast.literal_eval(cell)
    return None


def list_in(cell: str) -> list[str] | None:
    found = literal_in(cell)
    is_flat = isinstance(found, list) and all(isinstance(each, str | int | float) for each in found)
    return [str(each).strip() for each in found] if is_flat else None


def find_column(table: Table, name: str, field: str | None = None) -> str:
    """The column of that name, ignoring case and punctuation unless one matches exactly."""
    if name in table.columns:
        return name
    found = [each for each in table.columns if plain_name(each) == plain_name(name)]
    if len(found) != 1:
        raise SpecError(
            f"{table.source} has no one column '{name}'.{suggest(name, table.columns)} "
            f"It has {listing(list(table.columns), 12)}.",
            field=field,
        )
    return found[0]


def label_column(table: Table, given: str | None, texts: list[str], required: bool = True) -> str | None:
    """None if the table has no column left for them, or where they are not `required` and no column is a likely one."""
    if given:
        return find_column(table, given, "label_column")
    free = [name for name in table.columns if name not in texts and plain_name(name) not in _INDEX_NAMES]
    well_known = [name for name in free if plain_name(name) in LABEL_NAMES]
    few_values = [name for name in free if 1 < len(set(table.columns[name])) <= max(2, len(table.lines) // 3)]
    candidates = well_known or few_values or free
    if not candidates or (not required and len(candidates) > 1):
        return None
    advice = "Name their column with label_column, or if it has none, give a budget such as agreement:1pt."
    return _only(table, candidates, f"the labels. {advice}")


def text_columns(table: Table, given: list[str], label: str | None) -> list[str]:
    if given:
        return [find_column(table, name, "text_column") for name in given]
    free = [name for name in table.columns if plain_name(name) not in (*_INDEX_NAMES, plain_name(label or ""))]
    if len(table.columns) == 1:
        return list(table.columns)
    for pair in TEXT_PAIR_NAMES:
        found = [name for wanted in pair for name in free if plain_name(name) == wanted]
        # `source` and `target` may also be where a text came from, and its label.
        if tuple(map(plain_name, found)) == pair and all(_starts_with_sentences(table.columns[name]) for name in found):
            return found
    varied = [name for name in free if _is_varied_text(table.columns[name])]
    spaced = [name for name in varied if sum(" " in value for value in table.columns[name]) > len(table.lines) / 2]
    return [_only(table, spaced or varied, "the text. Name its column, or the two of a pair, with text_column.")]


def input_columns(table: Table, given: list[str], label: str | None) -> list[str]:
    """As the table spells them. A slip that keeps their number would only show as a lower score, so it is refused."""
    names = [find_column(table, name, "input_columns") for name in given]
    for name in names:
        if names.count(name) > 1:
            raise SpecError(f"'{name}' is named {names.count(name)} times. Name each once.", field="input_columns")
        if label and name == (label if label in table.columns else column_named(table, [label])):
            raise SpecError(f"'{name}' is also the label_column. Name only the model's inputs.", field="input_columns")
    return names


def feature_columns(table: Table, labels: list[str]) -> list[str]:
    """All but the labels and an index."""
    names = [name for name in table.columns if name not in labels and plain_name(name) not in _INDEX_NAMES]
    if not names:
        raise SpecError(
            f"{table.source} has only the column '{listing(labels)}'. Check its separator, and add the inputs."
        )
    return names


def features(table: Table, names: list[str], notes: list[str]) -> Tensor:
    """[rows, columns]"""
    columns = [_numbers(table, find_column(table, name)) for name in names]
    x = torch.tensor(columns, dtype=torch.float64).T.contiguous()
    if len(x) > 3 and x[-1].any() and x[-1].allclose(x[:-1].sum(0)):
        notes.append(f"{table.source}: line {table.lines[-1]} is the sum of the others. Remove it if it is no example.")
    return x


def _only(table: Table, candidates: list[str], role_and_advice: str) -> str:
    if len(candidates) != 1:
        names = listing(candidates) or f"none of {listing(list(table.columns))}"
        raise SpecError(f"{table.source}: {names} could be {role_and_advice}")
    return candidates[0]


def _numbers(table: Table, name: str) -> list[float | None]:
    cells = table.columns[name]
    values = [number(cell) for cell in cells]
    if None in values:
        row = values.index(None)
        raise SpecError(
            f"{table.source}: '{name}' is '{cells[row][:40]}' in line {table.lines[row]}, which is no number. "
            "A model without a tokenizer takes only numbers: mend that cell, or name the columns that it takes as "
            "input_columns."
        )
    with_commas = [cell for cell in cells if "," in cell]
    if with_commas and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in with_commas):
        raise SpecError(
            f"{table.source}: in '{name}', the comma of '{with_commas[0]}' may mark thousands or decimals. "
            "Save the numbers with a decimal point and no thousands separator."
        )
    return values


def _starts_with_sentences(values: list[str]) -> bool:
    return number(values[0]) is None and any(" " in value for value in values[:50])


def _is_varied_text(values: list[str]) -> bool:
    """More different values than a column of labels is likely to have, and no numbers."""
    return len({value for value in values if value and number(value) is None}) > min(len(values) / 3, 200)
