"""A last short distillation: the kept weights move towards the dense model's outputs. No labels; masks stay fixed."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pruning.data.examples import Batch
from pruning.models.outputs import differentiable, forward
from pruning.tasks.base import Task

_MOMENTUM, _MEMORY = 0.9, 0.99
_WARM_UP = 0.1
_LARGEST_STEP = 0.03


def distil(
    model: nn.Module,
    parameters: list[Tensor],
    task: Task,
    lessons: Iterable[tuple[float, Batch, Tensor]],
    divergence: float,
) -> None:
    """Run Adam on the non-zero entries of `parameters`, in place.

    Each lesson is the share of the schedule already done, a batch, and its dense outputs. Steps are
    relative to each tensor's size and to how far the model now is from the dense one, so no scale needs tuning.
    """
    rate = min(_LARGEST_STEP, 0.08 * math.sqrt(divergence))
    with differentiable(model, parameters):
        kept = [p.detach() != 0 for p in parameters]
        reach = [mask * p.detach().norm() / mask.sum().sqrt() for p, mask in zip(parameters, kept, strict=True)]
        means, squares = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
        for step, (done, batch, dense) in enumerate(lessons, 1):
            loss = task.divergence(forward(model, batch.x), dense, batch.y).mean()
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
            size = rate * min(done / _WARM_UP, 1 - done) * math.sqrt(1 - _MEMORY**step) / (1 - _MOMENTUM**step)
            for p, gradient, mean, square, scale in zip(parameters, gradients, means, squares, reach, strict=True):
                mean.lerp_(gradient, 1 - _MOMENTUM)
                square.lerp_(gradient.square(), 1 - _MEMORY)
                p.data.addcdiv_(mean * scale, square.sqrt().add_(1e-15), value=-size)
