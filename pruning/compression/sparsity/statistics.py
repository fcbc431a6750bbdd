"""What a refit needs to know about each layer: its inputs, and how much an error in each of its outputs matters."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from evoprune.pruning.compression.base import Source
from evoprune.pruning.compression.calibration import (
    TALLEST_FISHER,
    calibrating_gradients,
    calibration_inputs,
    gram_bytes,
    input_statistics,
    passes,
)
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.outputs import ModelInput, forward_all, moved, tensor_at
from evoprune.pruning.models.precision import native_products
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.spec.errors import describe, is_out_of_memory
from evoprune.pruning.tasks.model_divergence import ModelDivergence

_BACKWARD_COST = 3  # in forward passes, so the sensitivities get that much less data


def record_inputs(weights: list[Weight], part: list[int], source: Source, replica: Replica, deadline: Deadline) -> None:
    """Of the weights at those indices."""
    plan, model = source.plan, replica.student.model
    for indices, end in passes({index: gram_bytes(weights[index]) for index in part}, replica, deadline):
        own = {index: weights[index] for index in indices}
        batches = calibration_inputs(replica, plan.statistics_rows, plan.batch_size, end)
        with native_products(model, source.device):
            _write("inputs", input_statistics(model, list(own.values()), batches), own, source)


def record_sensitivities(
    weights: list[Weight], part: list[int], source: Source, replica: Replica, deadline: Deadline
) -> None:
    plan, student, divergence = source.plan, replica.student, replica.workload.divergence
    parameters = {index: tensor_at(student.model, weights[index].name) for index in part}
    sizes = {index: _fisher_bytes(weights[index]) for index in part}
    if not student.is_resident:  # A weight must be on the device for as long as its gradient is taken.
        sizes = {index: sizes[index] + parameters[index].nbytes for index in part}
    for indices, end in passes(sizes, replica, deadline):
        own = {index: weights[index] for index in indices if weights[index].layout.multiplies}
        batches = calibration_inputs(replica, plan.statistics_rows // _BACKWARD_COST, plan.fisher_batch_size, end)
        generator = replica.worker.generator(replica.workload.seed)
        try:
            with calibrating_gradients(replica, [parameters[index] for index in own]):
                statistics = output_statistics(student.model, list(own.values()), divergence, batches, generator)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            source.warnings.append(
                f"The model's gradients could not be computed ({describe(error)}), so refits weigh all outputs alike."
            )
            return
        _write("outputs", statistics, own, source)
        statistics.clear()


def read_statistics(source: Source, index: int, with_matrices: bool) -> State:
    """Of the weight at that index, on the device. What overflowed is left out, as if it had not been recorded."""
    statistics: State = {}
    for kind in ("inputs", "outputs"):
        found = source.read(f"{kind}-{index}")
        found = {key: value for key, value in found.items() if with_matrices or key not in ("gram", "fisher")}
        found = moved(found, source.device)
        if all(value.isfinite().all() for value in found.values()):
            statistics |= found
    return statistics


def _fisher_bytes(weight: Weight) -> int:
    outputs = weight.size // weight.inputs // weight.layout.blocks
    return 4 * weight.layout.blocks * (outputs**2 if outputs <= TALLEST_FISHER else outputs)


def _write(kind: str, statistics: dict[str, State], weights: dict[int, Weight], source: Source) -> None:
    for index, weight in weights.items():
        if weight.name in statistics:
            source.write(f"{kind}-{index}", statistics[weight.name])


def output_statistics(
    model: nn.Module,
    weights: list[Weight],
    divergence: ModelDivergence,
    batches: Iterable[ModelInput],
    generator: torch.Generator,
) -> dict[str, State]:
    """The output factor of a Kronecker-factored Fisher matrix, for weights that multiply and take gradients.

    It is the sum of g g^T over the weight's own gradients, so it needs no labels and no knowledge of the layer:
    `sensitivity` [blocks, outputs], `fisher` [blocks, outputs, outputs] where it is small enough, and `common`
    [blocks], the sensitivity to one shift of all outputs, which is nil ahead of a softmax.
    """
    parameters = [tensor_at(model, weight.name) for weight in weights]
    statistics: dict[str, State] = defaultdict(dict)

    def add(weight: Weight, parameter: Tensor) -> None:
        """During the backward pass, so that the gradients of all are never held at once."""
        assert parameter.grad is not None
        g, parameter.grad = weight.layout.matrices(parameter.grad.to_dense().float()), None
        terms = {"sensitivity": g.square().sum(2), "common": g.sum(1).square().sum(1)}
        if g.shape[1] <= TALLEST_FISHER:
            terms["fisher"] = g @ g.mT
        sums = statistics[weight.name]
        for key, term in terms.items():
            sums[key] = sums[key].add_(term) if key in sums else term

    with ExitStack() as hooks:
        for weight, parameter in zip(weights, parameters, strict=True):
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(add, weight)))
        for x in batches if weights else ():
            divergence.fisher_sample(forward_all(model, x, divergence.axes), generator).backward(inputs=parameters)
    return statistics
