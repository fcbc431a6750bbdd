"""Which of a model's outputs count, where they have padding, and how far each may stray."""

from contextlib import suppress
from dataclasses import replace

from torch import Tensor, nn

from evoprune.pruning.data.examples import Batch
from evoprune.pruning.data.padding import Padding, find_padding, shortened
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
from evoprune.pruning.tasks.divergences import Disagreement, KlDivergence
from evoprune.pruning.tasks.model_divergence import FurtherOutput, ModelDivergence, fitted_error, weight_at


def fit_outputs(spec: JobSpec, model: nn.Module, task: Task, batches: list[Batch]) -> tuple[Task, ModelDivergence]:
    """From the dense model's outputs for a few batches of the search data."""
    inputs, wanted = [batch.x for batch in batches], {budget.metric for budget in spec.budgets}
    axes = _counted(spec, model, task, inputs[0])
    if not (axes or isinstance(task, AnyOutputs) or OUTPUT_ERROR in wanted or batches[0].y is None):
        return task, ModelDivergence(task.divergence)
    main, *others = (list(each) for each in zip(*(forward_all(model, x, axes) for x in inputs), strict=True))
    padding = None if isinstance(task, Embedding) and not axes else find_padding(model, inputs)
    masks = [padding.mask(x) for x in inputs] if padding else []
    main_axis, *other_axes = _time_axes(model, max(inputs, key=len), axes, padding)

    if isinstance(task, AnyOutputs):
        if isinstance(task, Embedding):
            main_axis = None
        main_error = fitted_error(main, masks if main_axis else None, main_axis or 1)
        task = replace(task, distance=main_error, padding=padding if main_axis else None, time_axis=main_axis or 1)
        if not _main_of(model, inputs[0], axes).is_floating_point():
            task = replace(task, distance=(main_error := Disagreement(main_axis or 1)))
            if KL in wanted:
                raise SpecError("budget: kl needs scores, and the model gives whole numbers. Give one on agreement.")
        elif wanted & {AGREEMENT, KL}:
            task = replace(task, distance=_over_classes(main[0], main_axis))
    else:
        scored = [mask for batch in batches if (mask := task.mask(batch)) is not None]
        main_error = fitted_error(main, scored or None)

    # A budget on output-error is for every output that counts.
    limits = [budget.allowed(0.0) for budget in spec.budgets if budget.metric == OUTPUT_ERROR]
    limit = min(limits) if limits and "max_output_error" not in spec.model_fields_set else spec.output_error_limit
    is_alike = isinstance(task, AnyOutputs) and wanted <= {OUTPUT_ERROR}
    further = []
    for name, outputs, axis in zip(axes, others, other_axes, strict=True):
        if name in task.further_outputs:
            further.append(FurtherOutput(name, task.divergence, 1.0, None))
            continue
        error = fitted_error(outputs, masks if axis else None, axis or 1)
        if error.per_row(outputs[0], (outputs[0],), masks[0] if axis else None).isnan().any():
            raise SpecError(f"The dense model's output '{name}' is NaN. Mend it, or name it in ignore_outputs.")
        weight = (min(limits, default=limit) / max(limit, 1e-3)) ** 2 if is_alike else weight_at(max(limit, 1e-3))
        further.append(FurtherOutput(name, error, weight, limit, is_padded=bool(axis)))
    return task, ModelDivergence(task.divergence, main_error, axes, tuple(further), padding)


def _counted(spec: JobSpec, model: nn.Module, task: Task, x: ModelInput) -> OtherOutputs:
    """The outputs beside the main one. Where labels score nothing, the first that counts is the main one."""
    found, main = find_other_outputs(model, x), main_output_name(call(model, x))
    known = [main, *found] if main else []
    for field in ("outputs", "ignore_outputs"):
        for glob in (glob for glob in getattr(spec, field) if not _matching(known, [glob])):
            has = f"It has {listing(known)}." if found else "It has only one. Drop this."
            raise SpecError(f"{field}: the model has no output '{glob}'.{suggest(glob, known)} {has}")
    ignored = _matching(known, spec.ignore_outputs)
    counted = [name for name in _matching(known, spec.outputs or ["*"]) if name not in ignored]
    missing = [name for name in task.further_outputs if name not in counted]
    if missing or (known and main not in counted and not isinstance(task, AnyOutputs) and spec.outputs):
        raise SpecError(f"outputs: {task.name} scores '{[*missing, main][0]}'. Let it count, or give task: outputs.")
    if not known or main in counted or not isinstance(task, AnyOutputs):
        if main in spec.ignore_outputs:
            raise SpecError(f"ignore_outputs: '{main}' is what {task.name} scores. Drop it, or give task: outputs.")
        names = sorted((name for name in counted if name != main), key=lambda name: name not in task.further_outputs)
        return {name: found[name] for name in names}
    first = next((name for name in counted if found[name] == 0), None)
    if first is None:
        raise SpecError(f"outputs: none that has a row for each example is left of {listing(known)}. Let one count.")
    return WithOtherMain({name: found[name] for name in counted if name != first}, first)


def _matching(names: list[str], globs: list[str]) -> list[str]:
    return [name for name in names if matches([name], globs)]


def _main_of(model: nn.Module, x: ModelInput, axes: OtherOutputs) -> Tensor:
    """In its own dtype."""
    returned = call(model, x)
    return named_outputs(returned)[axes.main if isinstance(axes, WithOtherMain) else main_output_name(returned)]


def _time_axes(model: nn.Module, x: ModelInput, axes: OtherOutputs, padding: Padding | None) -> list[int | None]:
    """For each output, the axis that has the input's positions, if any. A width may equal the length by chance."""
    if padding is None:
        return [None] * (1 + len(axes))
    time, outputs = padding.mask(x).shape[1], forward_all(model, x, axes)
    fitting = [[axis for axis in range(1, each.dim()) if each.shape[axis] == time] for each in outputs]
    with suppress(Exception):  # The model may take one length only.
        shorter = forward_all(model, shortened(x, time), axes)
        fitting = [
            [axis for axis in found if each.shape[axis] == time - 1]
            for found, each in zip(fitting, shorter, strict=True)
        ]
    return [found[0] if found else None for found in fitting]


def _over_classes(output: Tensor, time_axis: int | None) -> KlDivergence:
    """The classes are the last axis that is not time."""
    axis = next((each for each in range(output.dim() - 1, 0, -1) if each != time_axis), None)
    if time_axis and output.dim() > 3:
        raise SpecError(
            f"budget: agreement and kl need one set of classes at each position, and the output has {output.dim()} "
            "axes. Give one on output-error."
        )
    classes = KlDivergence(1) if axis is None else KlDivergence(output.shape[axis], class_axis=axis)
    return replace(classes, probabilities=are_probabilities(classes.by_position(output)))
