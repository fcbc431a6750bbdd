"""A comparison's chart in characters."""

import math
from collections import defaultdict
from typing import Any

from evoprune.pruning.compression.gains import times
from evoprune.pruning.report.wording import rounded

_ROWS, _MOST_COLUMNS, _LEAST_COLUMNS = 11, 64, 20
_GUTTER = 10  # for the labels of the losses


def chart_lines(chart: dict[str, Any], width: int) -> list[str]:
    """Loss upwards, and size to the right on a log scale. Each job is its number, with a ! if it missed."""
    points, budget = [each for each in chart["points"] if each["loss"] is not None], chart["loss"]["budget"]
    if not points:
        return []
    columns = max(min(width - _GUTTER - 3, _MOST_COLUMNS), _LEAST_COLUMNS)
    losses, sizes = [0, budget or 0, *(each["loss"] for each in points)], [each["size"] for each in points]
    low, high, least, most = min(losses), max(losses), min(sizes), max(sizes)

    def row_of(loss: float) -> int:
        return _place(loss, low, high, _ROWS)

    marks: dict[int, list[tuple[int, str]]] = defaultdict(list)
    for point in points:
        column = _place(math.log(point["size"]), math.log(least), math.log(most), columns - 2)
        marks[row_of(point["loss"])].append((column, f"{point['number']}{'!' * (point['outcome'] == 'missed')}"))
    labels = {row_of(each): rounded(each) for each in (low, high, 0)}
    if budget is not None:
        labels[row_of(budget)] = f"budget {rounded(budget)}"
    lines = [chart["loss"]["title"]]
    for row in reversed(range(_ROWS if high > low else 1)):
        filler = "-" if budget is not None and row == row_of(budget) else " "
        lines.append(f"{labels.get(row, ''):>{_GUTTER}} |{_row(marks[row], filler, columns)}".rstrip())
    ends = times(least) + (times(most).rjust(columns - len(times(least))) if most > least else "")
    indent = " " * (_GUTTER + 1)
    lines += [f"{indent}+{'-' * columns}", f"{indent} {ends}", f"{indent} {chart['size']['title']:^{columns}}".rstrip()]
    return [*lines, "! marks a miss."] if any(each["outcome"] == "missed" for each in points) else lines


def _place(value: float, low: float, high: float, places: int) -> int:
    return round((value - low) / (high - low) * (places - 1)) if high > low else 0


def _row(marks: list[tuple[int, str]], filler: str, columns: int) -> str:
    """Marks that would touch follow each other with a comma."""
    line = ""
    for column, mark in sorted(marks, key=lambda each: each[0]):
        line = (f"{line}," if line and len(line) >= column else line.ljust(column, filler)) + mark
    return line.ljust(columns, filler)
