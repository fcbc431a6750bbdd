"""Contexts that must surround every pass of a model. They are kept beside it, so that the module stays the user's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import nn

# From the device of the pass's inputs. It must not refer to the model, which would then never be freed.
Surrounding = Callable[[torch.device], AbstractContextManager[object]]
_SURROUNDINGS = WeakKeyDictionary[nn.Module, list[Surrounding]]()
_ELSEWHERE = WeakKeyDictionary[nn.Module, torch.device]()


def surround(model: nn.Module, surrounding: Surrounding) -> None:
    """From now on. The latest is the innermost."""
    _SURROUNDINGS.setdefault(model, []).append(surrounding)


@contextmanager
def surrounded(model: nn.Module, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        for surrounding in _SURROUNDINGS.get(model, ()):
            stack.enter_context(surrounding(device))
        yield


@contextmanager
def running_on(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Its batches are taken to that device, wherever its callers have them."""
    _ELSEWHERE[model] = device
    try:
        yield
    finally:
        del _ELSEWHERE[model]


def device_for(model: nn.Module, batch_device: torch.device) -> torch.device:
    return _ELSEWHERE.get(model, batch_device)
