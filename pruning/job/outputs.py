"""Which of a model's outputs count, where they have padding, and how far each may stray."""

from dataclasses import replace
from functools import partial
from itertools import zip_longest

from torch import Tensor, nn

from evoprune.pruning.data.examples import Batch
from evoprune.pruning.data.padding import find_padding
from evoprune.pruning.models.outputs import (
    ModelInput,
    OtherOutputs,
    WithOtherMain,
    call,
    find_other_outputs,
    forward_all,
    main_output_name,
    named_outputs,
)
from evoprune.pruning.models.weights import matches
from evoprune.pruning.spec.errors import SpecError, listing, suggest
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.metrics import AGREEMENT, KL, OUTPUT_ERROR
from evoprune.pruning.tasks.any_outputs import AnyOutputs, Embedding
from evoprune.pruning.tasks.base import Task, are_probabilities
from evoprune.pruning.tasks.divergences import Disagreement, Divergence, KlDivergence
from evoprune.pruning.tasks.model_divergence import FurtherOutput, ModelDivergence, fitted_error, weight_at
from evoprune.pruning.tasks.tagging import TokenClassification

_LEAST_LIMIT = 1e-3  # A budget of nothing would give an output an infinite weight.


def fit_outputs(spec: JobSpec, model: nn.Module, task: Task, batches: list[Batch]) -> tuple[Task, ModelDivergence]:
    """From the dense model's outputs for a few batches of the search data."""
    inputs, wanted = [batch.x for batch in batches], {budget.metric for budget in spec.budgets}
    axes = _counted(spec, model, task, inputs[0])
    if not (axes or OUTPUT_ERROR in wanted or batches[0].y is None):
        return task, ModelDivergence(task.divergence)
    run = partial(forward_all, model, others=axes)
    main, *others = (list(each) for each in zip(*map(run, inputs), strict=True))
    padding, (main_axis, *other_axes) = find_padding(model, inputs, run)
    masks = [padding.mask(x) for x in inputs] if padding else []

    if isinstance(task, AnyOutputs | TokenClassification) and not isinstance(task, Embedding) and main_axis:
        task = replace(task, padding=padding)
    scored = [mask for batch in batches if (mask := task.mask(batch)) is not None]
    time_axis = main_axis if scored else None
    main_error = _checked_error("main output", main, scored, time_axis or 1)
    if isinstance(task, AnyOutputs):
        if not _main_of(model, inputs[0], axes).is_floating_point():
            main_error = Disagreement(time_axis or 1)
        distance = _distance(wanted, main_error, main[0], scored[0] if scored else None, time_axis)
        task = replace(task, distance=distance, time_axis=time_axis or 1)

    limit, weight = _limit_and_weight(spec, task)
    further = []
    for name, outputs, axis in zip(axes, others, other_axes, strict=True):
        if name in task.further_outputs:
            further.append(FurtherOutput(name, task.divergence, 1.0, None))
        else:
            error = _checked_error(f"output '{name}'", outputs, masks if axis else [], axis or 1)
            further.append(FurtherOutput(name, error, weight, limit, is_padded=bool(axis)))
    return task, ModelDivergence(task.divergence, main_error, axes, tuple(further), padding)


def _checked_error(shown: str, outputs: list[Tensor], masks: list[Tensor], time_axis: int) -> Divergence:
    error = fitted_error(outputs, masks, time_axis)
    if any(error.per_row(each, (each,), mask).isnan().any() for each, mask in zip_longest(outputs, masks)):
        raise SpecError(f"The dense model's {shown} is NaN. Mend it, or name it in ignore_outputs.", field="model")
    return error


def _limit_and_weight(spec: JobSpec, task: Task) -> tuple[float, float]:
    """Of each further output. A budget on output-error is for all of them, unless max_output_error is given too."""
    limits = [budget.allowed(0.0) for budget in spec.budgets if budget.metric == OUTPUT_ERROR]
    limit = min(limits) if limits and "max_output_error" not in spec.model_fields_set else spec.output_error_limit
    if isinstance(task, AnyOutputs) and len(limits) == len(spec.budgets):  # All errors are then in one unit.
        return limit, (max(min(limits, default=limit), _LEAST_LIMIT) / max(limit, _LEAST_LIMIT)) ** 2
    return limit, weight_at(max(limit, _LEAST_LIMIT))


def _counted(spec: JobSpec, model: nn.Module, task: Task, x: ModelInput) -> OtherOutputs:
    """The outputs beside the main one. Where labels score nothing, the first that counts is the main one."""
    found, main = find_other_outputs(model, x), main_output_name(call(model, x))
    known = [main, *found] if main else []
    for field in ("outputs", "ignore_outputs"):
        for glob in (glob for glob in getattr(spec, field) if not _matching(known, [glob])):
            has = f"It has {listing(known)}." if found else "It has only one. Drop this."
            raise SpecError(f"the model has no output '{glob}'.{suggest(glob, known)} {has}", field=field)
    ignored = _matching(known, spec.ignore_outputs)
    counted = [name for name in _matching(known, spec.outputs or ["*"]) if name not in ignored]
    missing = [name for name in task.further_outputs if name not in counted]
    if missing or (known and main not in counted and not isinstance(task, AnyOutputs) and spec.outputs):
        raise SpecError(
            f"{task.name} scores '{[*missing, main][0]}'. Let it count, or give task: outputs.", field="outputs"
        )
    if not known or main in counted or not isinstance(task, AnyOutputs):
        if main in spec.ignore_outputs:
            raise SpecError(
                f"'{main}' is what {task.name} scores. Drop it, or give task: outputs.", field="ignore_outputs"
            )
        names = sorted((name for name in counted if name != main), key=lambda name: name not in task.further_outputs)
        return {name: found[name] for name in names}
    first = next((name for name in counted if found[name] == 0), None)
    if first is None:
        raise SpecError(
            f"none that has a row for each example is left of {listing(known)}. Let one count.", field="outputs"
        )
    return WithOtherMain({name: found[name] for name in counted if name != first}, first)


def _matching(names: list[str], globs: list[str]) -> list[str]:
    return [name for name in names if matches([name], globs)]


def _main_of(model: nn.Module, x: ModelInput, axes: OtherOutputs) -> Tensor:
    """In its own dtype."""
    returned = call(model, x)
    return named_outputs(returned)[axes.main if isinstance(axes, WithOtherMain) else main_output_name(returned)]


def _distance(
    wanted: set[str], error: Divergence, output: Tensor, mask: Tensor | None, time_axis: int | None
) -> Divergence:
    """The output's error, unless the budgets take it for scores of classes, which lie along its last axis but time."""
    if isinstance(error, Disagreement) and KL in wanted:
        raise SpecError("kl needs scores, and the model gives whole numbers. Give one on agreement.", field="budget")
    if isinstance(error, Disagreement) or not wanted & {AGREEMENT, KL}:
        return error
    if time_axis and output.dim() > 3:
        raise SpecError(
            f"agreement and kl need one set of classes at each position, and the output has {output.dim()} "
            "axes. Give one on output-error.",
            field="budget",
        )
    axis = next((each for each in range(output.dim() - 1, 0, -1) if each != time_axis), None)
    classes = KlDivergence(1) if axis is None else KlDivergence(output.shape[axis], class_axis=axis)
    scores = classes.by_position(output)
    return replace(classes, probabilities=are_probabilities(scores if mask is None else scores[mask]))
