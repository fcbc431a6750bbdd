"""Which rows serve which purpose."""

import math
from dataclasses import dataclass

import numpy as np

from evoprune.pruning.data.examples import (
    LEAST_ROWS,
    PADDING,
    Examples,
    NamedInputCollator,
    draw,
    fingerprints,
    hold_out,
)
from evoprune.pruning.data.images import ImageCollator
from evoprune.pruning.data.text import TextCollator
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.spec.errors import SpecError, about
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.tasks.base import Task

_VALIDATION_SHARE, _LEAST_VALIDATION_ROWS = 0.3, 8  # of the search data, which calibration must leave unseen
_SCORED_SEARCH_SHARE, _LEAST_SEARCH_ROWS, _ENOUGH_SEARCH_ROWS = 0.25, 32, 400
_FLATTERED = "The search data also occurs in train, so it flatters each round. Give training data apart from data."


@dataclass(frozen=True)
class DividedData:
    search: Examples
    holdout: Examples
    held: set[bytes]  # the held-out rows' fingerprints; none for running text, which is compared by lines


@about("data")
def split_data(sets: dict[str, Examples], task: Task, share: float, seed: int, warnings: list[str]) -> DividedData:
    """The search gets that share of `data`, or all of it if the user has given held-out data."""
    data = sets["data"]
    if "holdout" not in sets:
        search, holdout = hold_out(data, task.strata(data), share, seed)
        return DividedData(search, holdout, set() if data.running else set(fingerprints(holdout)))
    holdout = sets["holdout"]
    if isinstance(data.collator, TextCollator):
        if _shared_text(data, holdout) > 0.9:
            raise SpecError(
                f"{data.source} has the same text as holdout. Give different text, or drop holdout.", field="holdout"
            )
        return DividedData(without_held_out_lines(data, holdout, warnings), holdout, set())
    held = set(fingerprints(holdout))
    rows = [row for row, mark in enumerate(fingerprints(data)) if mark not in held]
    if len(rows) < LEAST_ROWS:
        raise SpecError(
            f"{data.source} has the same examples as holdout. Give different data, or drop holdout.", field="holdout"
        )
    if len(rows) < len(data):
        warnings.append(f"{len(data) - len(rows)} rows of data also occur in holdout, and were left out of the search.")
    return DividedData(data.take(rows), holdout, held)


def with_training_rows(
    sets: dict[str, Examples], divided: DividedData, task: Task, max_examples: int, seed: int
) -> tuple[dict[str, Examples], DividedData]:
    """For a job that needs no labels and has no `train`. Scoring needs few rows, and all others serve to distil on."""
    rows = len(divided.search)
    most_search = min(int(_SCORED_SEARCH_SHARE * max_examples), max(rows // 4, min(rows // 2, _ENOUGH_SEARCH_ROWS)))
    if most_search < _LEAST_SEARCH_ROWS or sets["data"].running:
        return sets, divided
    search, train = capped(divided.search, most_search, task, seed)
    holdout = divided.holdout
    if "holdout" not in sets:
        holdout, spare = capped(holdout, int((1 - _SCORED_SEARCH_SHARE) * max_examples), task, seed)
        train = train.joined(spare)
    if search.units < _LEAST_SEARCH_ROWS // 2 or not len(train):
        return sets, divided
    held = set(fingerprints(holdout))
    train = train.take([row for row, mark in enumerate(fingerprints(train)) if mark not in held])
    return sets | {"holdout": holdout, "train": train}, DividedData(search, holdout, held)


def assign_rows(
    sets: dict[str, Examples], divided: DividedData, task: Task, plan: Plan, spec: JobSpec, warnings: list[str]
) -> dict[Split, Examples]:
    most_search = most_holdout = plan.max_examples
    if "holdout" not in sets:
        most_search = max(int(plan.max_examples * plan.search_share), LEAST_ROWS)
        most_holdout = int(plan.max_examples * (1 - plan.search_share))
    search, spare = capped(divided.search, most_search, task, spec.seed)
    splits: dict[Split, Examples] = {
        "search": search,
        "holdout": capped(divided.holdout, most_holdout, task, spec.seed)[0],
    }
    with about("train"):
        train = without_held_out_lines(sets["train"], divided.holdout, warnings) if "train" in sets else None
    source = spare if train is None and len(spare) >= min(plan.calibration_rows, len(search)) else train
    splits |= calibration_splits(search, source, divided.held, plan, spec.seed, warnings)
    if train is not None and spec.epochs:
        splits["train"] = training_rows(train, search, divided.held, warnings)
    if "test" in sets:
        test, _ = capped(sets["test"], plan.max_examples, task, spec.seed)
        warnings += overlap_warnings(test, splits)
        splits["test"] = test
    if "other_text" in sets:
        splits["other_text"] = sets["other_text"]
    for split in (
        "calibration",
        "search",
        "holdout",
        "test",
    ):  # An unreadable image is named now, not after the search.
        if split in splits and isinstance(collator := splits[split].collator, ImageCollator):
            collator.check(splits[split])
    return splits


def capped(examples: Examples, most: int, task: Task, seed: int) -> tuple[Examples, Examples]:
    """At most so many rows, and the others. Text keeps its beginning, classes their shares, and groups stay whole."""
    if len(examples) <= most:
        return examples, examples.take([])
    order = list(range(len(examples)))
    if (groups := examples.groups) is not None:
        order = draw(examples, len(examples), set(), seed)[0]
        while most < len(order) and groups[order[most]] == groups[order[most - 1]]:
            most += 1
    elif (strata := task.strata(examples)) is not None:
        shuffled = sorted(np.random.default_rng([seed, 2]).permutation(order).tolist(), key=strata.__getitem__)
        chosen = {shuffled[(2 * place + 1) * len(order) // (2 * most)] for place in range(most)}
        order.sort(key=lambda row: row not in chosen)
    return examples.take(order[:most]), examples.take(order[most:])


@about("train")
def calibration_splits(
    search: Examples, train: Examples | None, held: set[bytes], plan: Plan, seed: int, warnings: list[str]
) -> dict[Split, Examples]:
    """The calibration rows, and apart from them the rows that steer the search."""
    order, _ = draw(search, len(search), set(), seed)
    source = search if train is None else train
    rows, dropped = draw(source, plan.calibration_rows, held, seed)
    if not rows:
        raise SpecError(f"{source.source} holds only held-out examples. Give other data, or drop train.")
    if dropped:
        warnings.append(f"{dropped} rows drawn from train also occur in the held-out data, and were left out.")
    marks, spared = list(fingerprints(search, order)), math.ceil(len(search) * _VALIDATION_SHARE)
    seen = set(fingerprints(source, rows))
    if spared < _LEAST_VALIDATION_ROWS or not (plan.calibrates or plan.distill_steps):
        seen = set()
    elif sum(mark not in seen for mark in marks) < spared:
        rows = draw(source, plan.calibration_rows, held | set(marks[-spared:]), seed)[0] or rows
        seen = set(fingerprints(source, rows)) - set(marks[-spared:])
    validation = [row for row, mark in zip(order, marks, strict=True) if mark not in seen]
    splits: dict[Split, Examples] = {
        "calibration": source.take(_batch_by_batch(source, rows, plan.gradient_batch_size)),
        "probe": search.take(_batch_by_batch(search, validation, plan.batch_size)[: plan.probe_rows]),
    }
    return splits if len(validation) == len(search) else splits | {"validation": search.take(validation)}


def _batch_by_batch(examples: Examples, rows: list[int], batch_size: int) -> list[int]:
    """Only texts of one length share a batch. In this order, any first part of the rows still fills its batches."""
    if not isinstance(examples.collator, NamedInputCollator):
        return rows
    return [rows[place] for place in examples.take(rows).batches(batch_size).order().tolist()]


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


def without_held_out_lines(train: Examples, holdout: Examples, warnings: list[str]) -> Examples:
    """Windows of running text are rarely equal, even where the text is, so its lines are compared."""
    if not isinstance(train.collator, TextCollator):
        return train
    train, dropped = train.collator.without_lines_of(train, holdout)
    if dropped:
        warnings.append(
            f"{dropped} lines or windows of {train.source} also occur in the held-out data, and were left out."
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


@about("train")
def training_rows(train: Examples, search: Examples, held: set[bytes], warnings: list[str]) -> Examples:
    """All of `train` but its held-out rows. Those of the search data go too, if they are not most of it."""
    if isinstance(train.collator, TextCollator):  # Its held-out lines are gone already.
        if _shared_text(search, train) > 0.5:
            warnings.append(_FLATTERED)
        return train
    marks, searched = list(fingerprints(train)), set(fingerprints(search))
    rows = [row for row, mark in enumerate(marks) if mark not in held]
    unseen = [row for row in rows if marks[row] not in searched]
    if len(rows) < len(train):
        warnings.append(
            f"{len(train) - len(rows)} rows of train also occur in the held-out data, and were not trained on."
        )
    if 2 * len(unseen) > len(rows):
        rows = unseen
    else:
        warnings.append(_FLATTERED)
    if len(rows) < LEAST_ROWS:
        raise SpecError(f"{train.source} has only {len(rows)} row to retrain on. Give more, or drop epochs.")
    return train if len(rows) == len(train) else train.take(rows)
