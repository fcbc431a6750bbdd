"""A last short distillation: the kept weights move towards the dense model's outputs. No labels; masks stay fixed."""

import math
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import Batch
from evoprune.pruning.evaluation.effort import Effort
from evoprune.pruning.models.memory_format import channels_last
from evoprune.pruning.models.outputs import differentiable, forward
from evoprune.pruning.models.precision import in_bfloat16
from evoprune.pruning.tasks.base import Task

_MOMENTUM, _LARGE_MODELS_MOMENTUM, _MEMORY = 0.6, 0.9, 0.99
_WARM_UP = 0.1
_LARGEST_STEP = 0.03
_LARGE_MODELS_SHARE = 0.1  # Their batches are tiny, and a step adds up over wide layers.
_GATHERED_BELOW = 0.25  # In sparser tensors, picking out the kept weights is quicker than stepping all.
_DENSE_SHARE = 0.6  # Where no weight is zero, more of them move each output.


def distil(
    model: nn.Module,
    parameters: list[Tensor],
    task: Task,
    lessons: Iterable[tuple[float, Batch, Tensor]],
    divergence: float,
    effort: Effort,
    dense: bool,
    coarse: bool,
) -> None:
    """Run Adam on the non-zero entries of `parameters`, in place.

    Each lesson is the share of the schedule already done, a batch, and its dense outputs. Steps are
    relative to each tensor's size and to how far the model now is from the dense one, so no scale needs tuning.
    If `coarse`, the passes are in bfloat16.
    """
    large, momentum = effort.large, _LARGE_MODELS_MOMENTUM if effort.large else _MOMENTUM
    rate = min(_LARGEST_STEP, 0.08 * math.sqrt(divergence)) * (_LARGE_MODELS_SHARE if large else 1)
    rate *= _DENSE_SHARE if dense else 1
    device = parameters[0].device
    with differentiable(model, parameters), ExitStack() as hooks:
        optimisers = [_Adam(each, torch.bfloat16 if large else each.dtype, momentum) for each in parameters]
        for parameter, optimiser in zip(parameters, optimisers, strict=True):
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(optimiser.step))
        for step, (done, batch, taught) in enumerate(lessons, 1):
            with in_bfloat16(device, coarse), channels_last(effort.channels_last):
                outputs = forward(model, batch.x)
            size = rate * min(done / _WARM_UP, 1 - done) * math.sqrt(1 - _MEMORY**step) / (1 - momentum**step)
            for optimiser in optimisers:
                optimiser.size = size
            if large:
                task.divergence(outputs, task.reference(taught), batch.y).mean().backward(inputs=parameters)
            else:  # Its softened classes teach more in so few steps.
                torch.autograd.backward(*task.lesson(outputs, taught, batch.y, labelled=False), inputs=parameters)
            del outputs


class _Adam:
    """For one tensor. It steps during the backward pass, so that the gradients of all are never held at once."""

    def __init__(self, parameter: Tensor, dtype: torch.dtype, momentum: float) -> None:
        self._momentum = momentum
        self.size = 0.0  # of the next step, over that of the tensor's values
        kept = parameter.detach() != 0
        self._reach = float(parameter.detach().norm() / kept.sum().clamp(min=1).sqrt())
        self._gathers = parameter.is_contiguous() and bool(kept.sum() < _GATHERED_BELOW * kept.numel())
        self._kept = kept.flatten().nonzero().flatten() if self._gathers else kept  # flat places, or a mask
        self._mean, self._square = (torch.zeros_like(self._kept, dtype=dtype) for _ in range(2))

    def step(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        gradient, parameter.grad = parameter.grad.to_dense().to(self._mean.dtype), None
        if self._gathers:
            values = parameter.data.view(-1).index_select(0, self._kept)
            self._move(values, gradient.flatten().index_select(0, self._kept))
            parameter.data.view(-1).index_copy_(0, self._kept, values)
        else:
            self._move(parameter.data, gradient * self._kept)

    def _move(self, values: Tensor, gradient: Tensor) -> None:
        self._mean.lerp_(gradient, 1 - self._momentum)
        self._square.lerp_(gradient.square_(), 1 - _MEMORY)
        values.addcdiv_(self._mean, (self._square + 1e-30).sqrt_(), value=-self.size * self._reach)
