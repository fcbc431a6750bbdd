"""How much an error in each of a weight's outputs moves the model's predictions.

This is the output factor of a Kronecker-factored Fisher matrix. It is estimated from the weight's own gradient, as the
sum of g g^T, so it needs no labels and no knowledge of the layer.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from evoprune.pruning.models.outputs import ModelInput, differentiable, forward, tensor_at
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.tasks.base import Task

TALLEST_FISHER = 1024  # With more outputs, their coupling costs more in each refit than it earns.


def output_statistics(
    model: nn.Module,
    weights: list[Weight],
    task: Task,
    parts: Iterable[ModelInput],
    generator: torch.Generator,
    frugal: bool = False,
) -> dict[str, dict[str, Tensor]]:
    """For each weight that multiplies: `sensitivity` [blocks, outputs], `fisher` [blocks, outputs, outputs] where it
    is small enough, and `common` [blocks]: the sensitivity to one shift of all outputs, nil ahead of a softmax.
    """
    weights = [weight for weight in weights if weight.layout.multiplies]
    parameters: list[Tensor] = [tensor_at(model, weight.name) for weight in weights]
    statistics: dict[str, dict[str, Tensor]] = defaultdict(dict)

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

    with differentiable(model, parameters, frugal), ExitStack() as hooks:
        for weight, parameter in zip(weights, parameters, strict=True):
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(add, weight)))
        for part in parts if weights else ():
            task.random_loss(forward(model, part), generator).backward(inputs=parameters)
    return statistics
