"""A last short distillation: the kept weights move towards the dense model's outputs. No labels; masks stay fixed."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pruning.data.examples import Batch
from pruning.models.outputs import differentiable, forward
from pruning.models.precision import has_bfloat16
from pruning.tasks.base import Task

_MOMENTUM, _MEMORY = 0.9, 0.99
_WARM_UP = 0.1
_LARGEST_STEP = 0.03
_LARGE_MODELS_SHARE = 0.1  # Their batches are tiny, and a step adds up over wide layers.


def distil(
    model: nn.Module,
    parameters: list[Tensor],
    task: Task,
    lessons: Iterable[tuple[float, Batch, Tensor]],
    divergence: float,
    large: bool = False,
) -> None:
    """Run Adam on the non-zero entries of `parameters`, in place.

    Each lesson is the share of the schedule already done, a batch, and its dense outputs. Steps are
    relative to each tensor's size and to how far the model now is from the dense one, so no scale needs tuning.
    """
    rate = min(_LARGEST_STEP, 0.08 * math.sqrt(divergence)) * (_LARGE_MODELS_SHARE if large else 1)
    device = parameters[0].device
    with differentiable(model, parameters):
        kept = [p.detach() != 0 for p in parameters]
        reach = [float(p.detach().norm() / mask.sum().sqrt()) for p, mask in zip(parameters, kept, strict=True)]
        means, squares = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
        for step, (done, batch, dense) in enumerate(lessons, 1):
            with torch.autocast(device.type, torch.bfloat16, enabled=large and has_bfloat16(device)):
                outputs = forward(model, batch.x)
            loss = task.divergence(outputs, dense, batch.y).mean()
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
            size = rate * min(done / _WARM_UP, 1 - done) * math.sqrt(1 - _MEMORY**step) / (1 - _MOMENTUM**step)
            for p, whole, mask, mean, square, scale in zip(
                parameters, gradients, kept, means, squares, reach, strict=True
            ):
                mean.lerp_(gradient := whole.to_dense() * mask, 1 - _MOMENTUM)
                square.lerp_(gradient.square_(), 1 - _MEMORY)
                p.data.addcdiv_(mean, square.sqrt().add_(1e-15), value=-size * scale)
            del gradients, outputs
