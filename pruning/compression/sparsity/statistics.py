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
    calibration_inputs,
    input_statistics,
    keeps_bfloat16,
)
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.outputs import ModelInput, differentiable, forward_all, tensor_at
from evoprune.pruning.models.precision import native_products
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.spec.errors import describe
from evoprune.pruning.tasks.model_divergence import ModelDivergence

_BACKWARD_COST = 3  # in forward passes, so the sensitivities get that much less data


def record_inputs(weights: list[Weight], source: Source, replica: Replica, deadline: Deadline) -> None:
    batches = calibration_inputs(replica, source.plan.statistics_rows, source.plan.batch_size, deadline)
    with native_products(replica.student.model):
        _write("inputs", input_statistics(replica.student.model, weights, batches), weights, source)


def record_sensitivities(weights: list[Weight], source: Source, replica: Replica, deadline: Deadline) -> None:
    rows = source.plan.statistics_rows // _BACKWARD_COST
    batches = calibration_inputs(replica, rows, source.plan.fisher_batch_size, deadline)
    generator = torch.Generator(source.device).manual_seed(replica.workload.seed)
    model, divergence = replica.student.model, replica.workload.divergence
    try:
        statistics = output_statistics(model, weights, divergence, batches, generator, keeps_bfloat16(replica))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        source.warnings.append(
            f"The model's gradients could not be computed ({describe(error)}), so refits weigh all outputs alike."
        )
    else:
        _write("outputs", statistics, weights, source)


def read_statistics(source: Source, index: int, with_matrices: bool) -> State:
    """Of the weight at that index. What overflowed is left out, as if it had not been recorded."""
    statistics: State = {}
    for kind in ("inputs", "outputs"):
        found = source.read(f"{kind}-{index}")
        found = {key: value for key, value in found.items() if with_matrices or key not in ("gram", "fisher")}
        if all(value.isfinite().all() for value in found.values()):
            statistics |= found
    return statistics


def _write(kind: str, statistics: dict[str, State], weights: list[Weight], source: Source) -> None:
    for index, weight in enumerate(weights):
        if weight.name in statistics:
            source.write(f"{kind}-{index}", statistics[weight.name])


def output_statistics(
    model: nn.Module,
    weights: list[Weight],
    divergence: ModelDivergence,
    batches: Iterable[ModelInput],
    generator: torch.Generator,
    keep_bfloat16: bool = False,
) -> dict[str, State]:
    """The output factor of a Kronecker-factored Fisher matrix, for each weight that multiplies.

    It is the sum of g g^T over the weight's own gradients, so it needs no labels and no knowledge of the layer:
    `sensitivity` [blocks, outputs], `fisher` [blocks, outputs, outputs] where it is small enough, and `common`
    [blocks], the sensitivity to one shift of all outputs, which is nil ahead of a softmax.
    """
    weights = [weight for weight in weights if weight.layout.multiplies]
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

    with differentiable(model, parameters, keep_bfloat16), ExitStack() as hooks:
        for weight, parameter in zip(weights, parameters, strict=True):
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(add, weight)))
        for x in batches if weights else ():
            divergence.fisher_sample(forward_all(model, x, divergence.axes), generator).backward(inputs=parameters)
    return statistics
