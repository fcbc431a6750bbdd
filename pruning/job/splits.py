"""Which rows serve which purpose."""

import math

import numpy as np

from evoprune.pruning.data.examples import PADDING, Examples
from evoprune.pruning.data.splits import LEAST_ROWS, draw, fingerprints, halve
from evoprune.pruning.data.text.running import TextCollator
from evoprune.pruning.evaluation.effort import Effort
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.tasks.base import Task

_GUIDE_SHARE, _LEAST_GUIDE_ROWS = 0.3, 8
_FLATTERED = "The search half also occurs in train, so it flatters each round. Give training data apart from data."


def split_data(
    sets: dict[str, Examples], task: Task, seed: int, notes: list[str]
) -> tuple[Examples, Examples, set[bytes]]:
    """The search half, the held-out half and the latter's fingerprints; none for text, which goes by lines."""
    data = sets["data"]
    if "holdout" not in sets:
        search, holdout = halve(data, task.strata(data.targets), seed)
        return search, holdout, set() if data.running else set(fingerprints(holdout))
    held = set(fingerprints(sets["holdout"]))
    if isinstance(data.collator, TextCollator):
        if _shared_text(data, sets["holdout"]) > 0.9:
            raise SpecError(f"{data.source} has the same text as holdout. Give different text, or drop holdout.")
        return without_held_out_lines(data, sets["holdout"], notes), sets["holdout"], set()
    rows = [row for row, mark in enumerate(fingerprints(data)) if mark not in held]
    if len(rows) < LEAST_ROWS:
        raise SpecError(f"{data.source} has the same examples as holdout. Give different data, or drop holdout.")
    if len(rows) < len(data):
        notes.append(f"{len(data) - len(rows)} rows of data also occur in holdout, and were left out of the search.")
    return data.take(rows), sets["holdout"], held


def capped(examples: Examples, most: int, task: Task, seed: int) -> tuple[Examples, Examples]:
    """At most so many rows, and the others. Text keeps its beginning, and classes keep their shares."""
    if len(examples) <= most:
        return examples, examples.take([])
    order = list(range(len(examples)))
    if (strata := task.strata(examples.targets)) is not None:
        shuffled = sorted(np.random.default_rng([seed, 2]).permutation(order).tolist(), key=strata.__getitem__)
        chosen = {shuffled[(2 * place + 1) * len(order) // (2 * most)] for place in range(most)}
        order.sort(key=lambda row: row not in chosen)
    return examples.take(order[:most]), examples.take(order[most:])


def calibration_splits(
    search: Examples, train: Examples | None, held: set[bytes], effort: Effort, seed: int, notes: list[str]
) -> dict[Split, Examples]:
    """The calibration rows, and apart from them the rows that guide the search."""
    order, _ = draw(search, len(search), set(), seed)
    source = search if train is None else train
    rows, dropped = draw(source, effort.calibration_rows, held, seed)
    if not rows:
        raise SpecError(f"{source.source} holds only held-out examples. Give other data, or drop train.")
    if dropped:
        notes.append(f"{dropped} rows drawn from train also occur in the held-out half, and were left out.")
    marks, spared = list(fingerprints(search, order)), math.ceil(len(search) * _GUIDE_SHARE)
    seen = set(fingerprints(source, rows))
    if spared < _LEAST_GUIDE_ROWS or not (effort.calibrates or effort.distill_steps):
        seen = set()
    elif sum(mark not in seen for mark in marks) < spared:
        rows = draw(source, effort.calibration_rows, held | set(marks[-spared:]), seed)[0] or rows
        seen = set(fingerprints(source, rows)) - set(marks[-spared:])
    guide = [row for row, mark in zip(order, marks, strict=True) if mark not in seen]
    splits: dict[Split, Examples] = {"calibration": source.take(rows), "probe": search.take(guide[: effort.probe_rows])}
    return splits if len(guide) == len(search) else splits | {"guide": search.take(guide)}


def overlap_warnings(test: Examples, splits: dict[Split, Examples]) -> list[str]:
    """Only a warning: dropping such rows elsewhere would let the test data steer the result."""
    if isinstance(test.collator, TextCollator):
        shared = round(len(test) * max(_shared_text(test, each) for each in splits.values() if each.running))
    else:
        used = {mark for examples in splits.values() for mark in fingerprints(examples)}
        shared = sum(mark in used for mark in fingerprints(test))
    if shared <= len(test) / 100:
        return []
    return [f"{shared} of the {len(test)} rows of test also occur in the job's other data, so its score may flatter."]


def without_held_out_lines(train: Examples, holdout: Examples, notes: list[str]) -> Examples:
    """Windows of running text are rarely equal, even where the text is, so its lines are compared."""
    if not isinstance(train.collator, TextCollator):
        return train
    train, dropped = train.collator.without_lines_of(train, holdout)
    if dropped:
        notes.append(
            f"{dropped} lines or windows of {train.source} also occur in the held-out half, and were left out."
        )
    return train


def _shared_text(examples: Examples, other: Examples) -> float:
    """The share of the first text that also occurs in the other."""
    assert isinstance(examples.collator, TextCollator)
    try:
        left, _ = examples.collator.without_lines_of(examples, other)
    except SpecError:  # Nothing is left.
        return 1.0
    return 1 - float((left.targets != PADDING).sum() / (examples.targets != PADDING).sum())


def training_rows(train: Examples, search: Examples, held: set[bytes], notes: list[str]) -> Examples:
    """All of `train` but its held-out rows. Those of the search half go too, if they are not most of it."""
    if isinstance(train.collator, TextCollator):  # Its held-out lines are gone already.
        notes += [_FLATTERED] * (_shared_text(search, train) > 0.5)
        return train
    marks, searched = list(fingerprints(train)), set(fingerprints(search))
    rows = [row for row, mark in enumerate(marks) if mark not in held]
    unseen = [row for row in rows if marks[row] not in searched]
    if len(rows) < len(train):
        notes.append(
            f"{len(train) - len(rows)} rows of train also occur in the held-out half, and were not trained on."
        )
    if 2 * len(unseen) > len(rows):
        rows = unseen
    else:
        notes.append(_FLATTERED)
    if len(rows) < LEAST_ROWS:
        raise SpecError(f"{train.source} has only {len(rows)} row to retrain on. Give more, or drop epochs.")
    return train if len(rows) == len(train) else train.take(rows)
