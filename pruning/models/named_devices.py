"""Running a model whose code names a device, as in `x.to(self.device)` or `.cuda()`, on any other.

A job checks and exports a model on the CPU, and runs it on every GPU, so no one name can be right.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from evoprune.pruning.models.surroundings import surround
from evoprune.pruning.models.tensors import tensors_in
from evoprune.pruning.spec.errors import is_out_of_memory

T = TypeVar("T")
_ABOUT_A_DEVICE = re.compile(r"device|cuda|nvidia|input type", re.IGNORECASE)
_WATCHED = WeakKeyDictionary[nn.Module, bool]()


class OnOneDevice(TorchFunctionMode):
    """Every accelerator that the code names is this device, and a call that fails on mixed devices is made on it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.cuda:
            return args[0].to(self._device)
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            args = args[0], self._instead_of(args[1]), *args[2:]
        if kwargs.get("device") is not None:
            kwargs["device"] = self._instead_of(kwargs["device"])
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            tensors = tensors_in([args, kwargs])
            if is_out_of_memory(error) or len({each.device for each in tensors}) < 2:
                raise
        # What is changed in place must stay where it is.
        name = getattr(func, "__name__", "")
        in_place = name.startswith(("__set", "__i")) or (name.endswith("_") and not name.endswith("__"))
        device = tensors[0].device if in_place else self._device
        args, kwargs = tree_map_only(Tensor, lambda each: each.to(device), (args, kwargs))
        return func(*args, **kwargs)

    def _instead_of(self, named: str | int | torch.device) -> torch.device:
        """The CPU stays itself: the code may go on to numpy, or pack sequences."""
        return torch.device("cpu") if str(named).partition(":")[0] == "cpu" else self._device


def watch_for_devices(model: nn.Module) -> None:
    """From now on, if a pass of this model fails over a device, it runs under `OnOneDevice`."""
    _WATCHED[model] = False


def stop_watching(model: nn.Module) -> bool:
    """Whether that has happened."""
    return _WATCHED.pop(model)


def on_any_device(model: nn.Module, run: Callable[[], T]) -> T:
    """`run` is one pass of the model, in its surroundings."""
    try:
        return run()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts that it has it.
        if _WATCHED.get(model, True) or is_out_of_memory(error) or not _ABOUT_A_DEVICE.search(str(error)):
            raise
    _WATCHED[model] = True
    surround(model, OnOneDevice)
    return run()
