"""A convolution as a matrix product over patches. Argument names are torch's."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from evoprune.pruning.models.recording.layout import Layout, Use

# Neighbouring patches say little that is new, and taking them all would cost more than the rest of calibration.
_PATCHES_PER_BATCH = 1536
Sizes = int | Sequence[int]


def _per_axis(value: Sizes, axes: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * axes if len(values) == 1 else values


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Iterator[Use]:
    axes = weight.dim() - 2
    strides, dilations = _per_axis(stride, axes), _per_axis(dilation, axes)
    spans = [gap * (size - 1) + 1 for gap, size in zip(dilations, weight.shape[2:], strict=True)]
    if isinstance(padding, str):
        margins = [((span - 1) // 2, span // 2) if padding == "same" else (0, 0) for span in spans]
    else:
        margins = [(size, size) for size in _per_axis(padding, axes)]
    windows = functional.pad(
        input if input.dim() == weight.dim() else input[None], [side for pair in reversed(margins) for side in pair]
    )
    for axis in range(axes):
        windows = windows.unfold(2 + axis, spans[axis], strides[axis])[..., :: dilations[axis]]
    windows = windows.movedim(1, 1 + axes)  # [batch, *positions, channels, *kernel]
    places = windows.shape[: 1 + axes]

    def patches() -> Tensor:
        chosen = windows
        if math.prod(places) > _PATCHES_PER_BATCH:
            chosen = windows[tuple(torch.randint(size, (_PATCHES_PER_BATCH,), device=input.device) for size in places)]
        return chosen.reshape(-1, groups, weight[0].numel()).transpose(0, 1)

    yield Use(weight, Layout(multiplies=True, blocks=groups), math.prod(places) * weight.numel(), patches)


def transposed_convolution(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Iterator[Use]:
    """Counted, but not recorded: its outputs overlap, so no one matrix product describes it."""
    yield Use(weight, Layout(), input.numel() * weight[0].numel())
