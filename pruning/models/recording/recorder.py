"""Watching what a model does with its weights.

Torch functions are watched, not modules: hooks miss out_proj, functional calls and tied weights.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from evoprune.pruning.models.recording import attention, convolution, linear, recurrent
from evoprune.pruning.models.recording.layout import Use

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
READERS: dict[Any, Callable[..., Iterator[Use]]] = {
    functional.linear: linear.linear,
    functional.embedding: linear.embedding,
    functional.multi_head_attention_forward: attention.attention,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), linear.matmul),
    **dict.fromkeys((torch.mm, Tensor.mm), linear.mm),
    **dict.fromkeys((torch.addmm, Tensor.addmm), linear.addmm),
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), convolution.convolution),
    **{getattr(torch, f"conv_transpose{axes}d"): convolution.transposed_convolution for axes in (1, 2, 3)},
    **{getattr(torch, kind): partial(recurrent.stack, kind) for kind in _RECURRENT},
    **{getattr(torch, f"{kind}_cell"): recurrent.cell for kind in _RECURRENT},
}


class Recorder(TorchFunctionMode):
    """While active, calls `on_use` for each use of a parameter that it understands, and notes all that are touched."""

    def __init__(self, model: nn.Module, on_use: Callable[[str, Use], None]) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._on_use = on_use
        self.touched: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if any(_tensors([result])):  # Reading a weight's shape or device is no use of it.
            self.touched.update(self._names[key] for key in _tensors([*args, *kwargs.values()]) if key in self._names)
        if func in READERS:
            for use in READERS[func](*args, **kwargs):
                if name := self._names.get(id(use.weight)):
                    self._on_use(name, use)
        return result


def _tensors(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        if isinstance(value, Tensor):
            yield id(value)
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
