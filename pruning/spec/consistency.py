"""Which fields of a spec go together."""

from __future__ import annotations

from typing import TYPE_CHECKING

from evoprune.pruning.spec.errors import SpecError

if TYPE_CHECKING:
    from evoprune.pruning.spec.job import JobSpec

_OF_RETRAINING = ("optimizer", "learning_rate", "clip_norm", "train_batch_size")


def check_goal(spec: JobSpec) -> None:
    if spec.rates and spec.target:
        raise SpecError("target: the rates already set the size. Drop one of the two.")
    if spec.trunk and not spec.rates:
        raise SpecError("trunk: applies to given rates. Give rates, or drop it.")
    if not spec.rates and bool(spec.budget) == bool(spec.target):
        raise SpecError("Give either a budget, as in accuracy:1pt, or a target, as in 10x, and not both.")
    if spec.confidence and not spec.budget:
        raise SpecError("confidence: it bounds a budget, and this job has none. Give one, or drop it.")
    if spec.target and spec.search == "classic":
        raise SpecError("search: classic needs a budget. Give one in place of the target, or use search: ncs.")
    if spec.bounds and spec.bounds[0] > spec.bounds[1]:
        raise SpecError(f"bounds {list(spec.bounds)} are the wrong way round. Give the lowest rate first.")


def check_structure(spec: JobSpec) -> None:
    channels = spec.structure == "channels"
    if spec.minimize == "latency" and not channels:
        raise SpecError("minimize: zeros do not change latency on ordinary hardware. Give structure: channels.")
    for field in ("round_to", "uniform_widths"):
        if getattr(spec, field) and not channels:
            raise SpecError(f"{field}: applies to structure: channels. Give that, or drop it.")
    if spec.search == "classic" and (spec.structure, spec.minimized) != ("weights", "weights"):
        raise SpecError("search: classic only minimises single weights. Use search: ncs or rules.")
    if channels and spec.method not in ("auto", "magnitude"):
        raise SpecError(f"method: {spec.method} prunes single weights. For channels give auto or magnitude.")
    if spec.uniform_widths and spec.groups != "tensor":
        raise SpecError("groups: under uniform_widths the config decides what shares a width. Drop one of the two.")


def check_retraining(spec: JobSpec) -> None:
    if spec.epochs and not spec.train:
        raise SpecError("epochs: retraining needs training data. Give it as train; it needs no labels.")
    given = [field for field in _OF_RETRAINING if getattr(spec, field) is not None]
    if not spec.epochs and (given := ["rounds"] * (spec.rounds > 1) + given):
        raise SpecError(f"{given[0]}: applies to retraining, but epochs is 0. Give epochs and train, or drop it.")


def check_files(spec: JobSpec, paired: tuple[str, ...]) -> None:
    sides = len(spec.paths("data"))
    for field in paired:
        count = len(spec.paths(field))
        if count not in (0, sides) and (field != "vocabulary" or count > sides):
            raise SpecError(
                f"{field}: has {count} and data has {sides} files. Parallel text has two for each, the source and "
                "then the target, and other data one."
            )
    if spec.prefix and sides != 2:
        raise SpecError("prefix: applies to parallel text. Give data as two files, or drop it.")
