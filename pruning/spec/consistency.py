"""Which of a spec's fields go together. Each check raises SpecError."""

from typing import TYPE_CHECKING

from evoprune.pruning.spec.errors import SpecError, about
from evoprune.pruning.spec.structures import structure_named

if TYPE_CHECKING:
    from evoprune.pruning.spec.job import JobSpec

_RETRAINING_FIELDS = ("optimizer", "learning_rate", "clip_norm", "train_batch_size")


def check_consistency(spec: "JobSpec") -> None:
    for check in (_check_goal, _check_structure, _check_bits, _check_effort, _check_retraining, _check_files):
        check(spec)


def _check_goal(spec: "JobSpec") -> None:
    if spec.rates and spec.target:
        raise SpecError("the rates already set the size. Drop one of the two.", field="target")
    if spec.trunk and not spec.rates:
        raise SpecError("applies to given rates. Give rates, or drop it.", field="trunk")
    if not spec.rates and bool(spec.budget) == bool(spec.target):
        with about("budget"):
            raise SpecError("Give either a budget, as in accuracy:1pt, or a target, as in 10x, and not both.")
    if spec.confidence != type(spec).model_fields["confidence"].default and not spec.budget:
        raise SpecError("it bounds a budget, and this job has none. Give one, or drop it.", field="confidence")
    if spec.target and spec.search == "classic":
        raise SpecError("classic needs a budget. Give one in place of the target, or use search: ncs.", field="search")
    if spec.bounds and spec.bounds[0] > spec.bounds[1]:
        raise SpecError(f"{list(spec.bounds)} are the wrong way round. Give the lowest rate first.", field="bounds")


def _check_structure(spec: "JobSpec") -> None:
    zeroing = [name for name in spec.structures if not structure_named(name).changes_shapes]
    if len(zeroing) > 1 or (zeroing and "blocks" in spec.structures):
        raise SpecError(
            f"{' and '.join(spec.structures)} cannot be searched together. Give blocks,channels, or "
            "channels with one of weights and a pattern, or run one job on the result of another.",
            field="structure",
        )
    if spec.target_ms and spec.minimized != "latency":
        raise SpecError(
            f"a target of {spec.target} is on latency. Drop this, or give a target like 4x.", field="minimize"
        )
    if spec.target_bytes and spec.minimized != "bytes":
        raise SpecError(
            f"a target of {spec.target} is on bytes. Drop this, or give a target like 4x.", field="minimize"
        )
    if spec.minimized == "latency" and zeroing:
        raise SpecError(
            "zeros do not change latency on ordinary hardware. Leave "
            "structure out, or give structure: channels or blocks.",
            field="minimize" if spec.minimize else "target",
        )
    if spec.round_to and "channels" not in spec.structures:
        raise SpecError("applies to structure: channels. Give that, or drop it.", field="round_to")
    if spec.uniform_widths and zeroing:
        raise SpecError(
            "applies to structure: channels or blocks. Give one of those, or drop it.", field="uniform_widths"
        )
    if spec.search == "classic" and (spec.structure, spec.minimized) != ("weights", "weights"):
        raise SpecError("classic only minimises single weights. Use search: ncs or rules.", field="search")
    if not zeroing and spec.method not in ("auto", "magnitude"):
        raise SpecError(
            f"{spec.method} prunes single weights. For channels and blocks give auto or magnitude.", field="method"
        )
    if spec.uniform_widths and spec.groups != "tensor":
        raise SpecError(
            "under uniform_widths the config decides what shares a width. Drop one of the two.", field="groups"
        )


def _check_bits(spec: "JobSpec") -> None:
    if spec.bits == "auto" and not spec.bits_change_the_cost:
        raise SpecError(
            f"auto has nothing to choose by, since fewer bits do not change {spec.minimized} in {spec.runtime}. "
            "Give a number, or minimize: bytes, or minimize: latency with runtime: onnx.",
            field="bits",
        )
    if spec.search == "classic" and spec.bit_options:
        raise SpecError("search: classic only prunes. Drop this, or use search: ncs.", field="bits")


def _check_effort(spec: "JobSpec") -> None:
    if spec.effort == "max" and not spec.time_limit:
        raise SpecError(
            "max works until the time limit, and there is none. Give one, as in time_limit: 8h.", field="effort"
        )


def _check_retraining(spec: "JobSpec") -> None:
    if spec.epochs and not spec.train:
        raise SpecError("retraining needs training data. Give it as train; it needs no labels.", field="epochs")
    given = [field for field in _RETRAINING_FIELDS if getattr(spec, field) is not None]
    if spec.rounds > 1:
        given.insert(0, "rounds")
    if given and not spec.epochs:
        raise SpecError("applies to retraining, but epochs is 0. Give epochs and train, or drop it.", field=given[0])


def _check_files(spec: "JobSpec") -> None:
    sides = len(spec.paths("data"))
    for field in ("holdout", "train", "test", "vocabulary"):
        count = len(spec.paths(field))
        if count not in (0, sides) and (field != "vocabulary" or count > sides):
            raise SpecError(
                f"has {count} and data has {sides} files. Parallel text has two for each, the source and "
                "then the target, and other data one.",
                field=field,
            )
