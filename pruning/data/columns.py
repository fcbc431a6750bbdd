"""Which of a table's columns hold what. A column is inferred only where one reading fits."""

import re

import torch
from torch import Tensor

from evoprune.pruning.data.tables import LABEL_NAMES, TEXT_PAIR_NAMES, Table, number, plain_name
from evoprune.pruning.spec.errors import SpecError, listing, suggest

_COUNTERS = ("", "id", "idx", "index", "unnamed0", "row")


def named(table: Table, name: str, field: str) -> str:
    found = (
        [name] if name in table.columns else [each for each in table.columns if plain_name(each) == plain_name(name)]
    )
    if len(found) != 1:
        raise SpecError(
            f"{field}: {table.source} has no one column '{name}'.{suggest(name, table.columns)} "
            f"It has {listing(list(table.columns), 12)}."
        )
    return found[0]


def label_column(table: Table, given: str | None, texts: list[str]) -> str:
    if given:
        return named(table, given, "label_column")
    free = [name for name in table.columns if name not in texts and plain_name(name) not in _COUNTERS]
    few = [name for name in free if 1 < len(set(table.columns[name])) <= max(2, len(table.lines) // 3)]
    by_name = [name for name in free if plain_name(name) in LABEL_NAMES]
    if len(found := next(filter(None, [by_name, few, free]), [])) != 1:
        raise SpecError(
            f"{table.source}: {listing(found) or 'none of ' + listing(list(table.columns))} could be the labels. "
            "Name their column with label_column."
        )
    return found[0]


def text_columns(table: Table, given: list[str], label: str | None) -> list[str]:
    if given:
        return [named(table, name, "text_column") for name in given]
    free = [name for name in table.columns if plain_name(name) not in (*_COUNTERS, plain_name(label or ""))]
    for pair in TEXT_PAIR_NAMES:
        if all(found := [next((name for name in free if plain_name(name) == each), "") for each in pair]) and all(
            number(table.columns[name][0]) is None and " " in "".join(table.columns[name][:50]) for name in found
        ):
            return found
    wordy = [name for name in free if _is_text(table.columns[name])]
    spaced = [name for name in wordy if sum(" " in value for value in table.columns[name]) > len(table.lines) / 2]
    if len(found := spaced or wordy) != 1:
        raise SpecError(
            f"{table.source}: {listing(found) or 'none of ' + listing(list(table.columns))} could be "
            "the text. Name its column, or the two of a pair, with text_column."
        )
    return found


def feature_columns(table: Table, label: str | None) -> list[str]:
    """All but the labels and a column that only counts the rows."""
    if not (names := [name for name in table.columns if name != label and plain_name(name) not in _COUNTERS]):
        raise SpecError(f"{table.source} has only the column '{label}'. Check its separator, and add the inputs.")
    return names


def features(table: Table, names: list[str]) -> Tensor:
    """[rows, columns]"""
    return torch.tensor(
        [_numbers(table, named(table, name, "data")) for name in names], dtype=torch.float64
    ).T.contiguous()


def _numbers(table: Table, name: str) -> list[float | None]:
    cells = table.columns[name]
    values, with_commas = [number(cell) for cell in cells], [cell for cell in cells if "," in cell]
    if None in values:
        row = values.index(None)
        raise SpecError(
            f"{table.source}: '{name}' is '{cells[row][:40]}' in line {table.lines[row]}, which is no number. "
            "A model without a tokenizer takes only columns of plain numbers, and the labels."
        )
    if with_commas and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in with_commas):
        raise SpecError(
            f"{table.source}: in '{name}', the comma of '{with_commas[0]}' may mark thousands or decimals. "
            "Save the numbers with a decimal point and no thousands separator."
        )
    return values


def _is_text(values: list[str]) -> bool:
    """Many different values that are no numbers."""
    return len({value for value in values if value and number(value) is None}) > min(len(values) / 3, 200)
