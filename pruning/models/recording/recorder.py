"""Watching what a model does with its weights.

Torch functions are watched, not modules: hooks miss out_proj, functional calls and tied weights.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch

from evoprune.pruning.models.recording.layers import READERS
from evoprune.pruning.models.recording.layout import Use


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
        if any(_tensor_ids([result])):  # Reading a weight's shape or device is no use of it.
            self.touched.update(
                self._names[key] for key in _tensor_ids([*args, *kwargs.values()]) if key in self._names
            )
        if func in READERS:
            with no_dispatch():  # Some readers run the layer again, which must not count as the model's work.
                uses = list(READERS[func](*args, **kwargs))
            for use in uses:
                if id(use.weight) in self._names:
                    self._on_use(self._names[id(use.weight)], use)
        return result


def _tensor_ids(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        if isinstance(value, Tensor):
            yield id(value)
        elif isinstance(value, list | tuple):
            yield from _tensor_ids(value)
