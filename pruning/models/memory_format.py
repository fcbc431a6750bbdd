"""Running convolutions channels-last, which a CPU does up to twice as fast. It changes only the rounding."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from evoprune.pruning.models.outputs import ModelInput, forward


def channels_last(wanted: bool) -> AbstractContextManager[object]:
    """The model's own tensors keep their layout."""
    return _ChannelsLast() if wanted else nullcontext()


def takes_channels_last(model: nn.Module, x: ModelInput) -> bool:
    """Whether it has such convolutions, and gives the same outputs that way."""
    if not any(isinstance(each, nn.Conv2d) and each.weight.dtype == torch.float32 for each in model.modules()):
        return False
    plain = forward(model, x)
    try:
        with _ChannelsLast():
            return bool((forward(model, x) - plain).norm() <= 1e-4 * plain.norm())
    except Exception:  # The model's code relies on the usual layout.
        return False


class _ChannelsLast(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) > 1:
            stride = args[3] if len(args) > 3 else (kwargs or {}).get("stride", 1)
            args = *_laid_out(args[0], args[1], stride), *args[2:]
        try:
            return func(*args, **kwargs or {})
        except RuntimeError:
            if func not in (Tensor.view, Tensor.view_as):
                raise
        return func(args[0].contiguous(), *args[1:], **kwargs or {})  # as in x.view(len(x), -1)


def _laid_out(x: Tensor, weight: Tensor, stride: Any) -> tuple[Tensor, Tensor]:
    if weight.shape[2:] == (1, 1) and np.max(stride) > 1:
        # In torch 2.13 on AVX2, the backward pass of these corrupts memory if they are channels-last and narrow.
        return x.clone(memory_format=torch.contiguous_format), weight.clone(memory_format=torch.contiguous_format)
    return x, weight.to(memory_format=torch.channels_last)
