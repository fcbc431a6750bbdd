"""Where a model's parameters are: all on its device, or on the host, from where each comes when a pass needs it.

On a CPU the device is the host, and nothing here does anything.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.surroundings import running_on, surround
from evoprune.pruning.models.tensors import tensors_in
from evoprune.pruning.runtime.accelerators import release_memory

HOST = torch.device("cpu")
_READS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
}


class Placement:
    """It begins offloaded. Buffers always stay on the device, since a pass may write to them."""

    def __init__(self, model: nn.Module, device: torch.device, window_bytes: int) -> None:
        """`window_bytes` of an offloaded model's latest parameters stay on the device for the rest of a pass."""
        self._model, self._device = model, device
        self._movable = {} if device == HOST else _movable_parameters(model)
        self._passes = _Passes(self._movable.values(), window_bytes)
        if device != HOST:
            _move_all_but(model, device, list(self._movable.values()))
            surround(model, self._passes.around)
            self._passes.is_offloaded = True

    def is_offloaded(self, tensor: Tensor) -> bool:
        """Then its memory may be shared with the dense model's state, and must not be written to."""
        return tensor.device != self._device and self._device != HOST

    def move_in(self) -> None:
        if self._passes.is_offloaded:
            for parameter in self._movable.values():
                parameter.data = parameter.data.to(self._device)
            self._passes.is_offloaded = False

    def offload(self, state: State | None = None) -> None:
        """With `state`, the parameters take its values, so that nothing is copied."""
        for name, parameter in self._movable.items():
            parameter.data = (state or {}).get(name, parameter.data).to(HOST, parameter.dtype)
        self._passes.is_offloaded = bool(self._movable)

    def discard(self) -> None:
        """Free the device at once, whoever still refers to the model."""
        if self._device != HOST:
            for tensor in (*self._model.parameters(), *self._model.buffers()):
                tensor.data = torch.empty(0, dtype=tensor.dtype)

    def release(self) -> None:
        """The model is an ordinary one of the host again."""
        self._passes.is_offloaded = False
        if self._device != HOST:
            self._model.to(HOST)

    @contextmanager
    def differentiating(self, parameters: Iterable[Tensor], activation_bytes: float) -> Iterator[None]:
        """Those parameters are on the device, as their gradients will be.

        Of what a pass saves for its backward pass, all beyond `activation_bytes` waits on the host.
        """
        fetched = [parameter for parameter in parameters if self.is_offloaded(parameter)]
        try:
            for parameter in fetched:
                parameter.data = parameter.data.to(self._device)
            self._passes.activation_bytes = activation_bytes
            yield
        finally:
            self._passes.activation_bytes = torch.inf
            for parameter in fetched:
                parameter.data = parameter.data.to(HOST)


@contextmanager
def borrowed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A model of the host computes on that device for a while, one layer at a time."""
    placement = Placement(model, device, window_bytes=0)
    try:
        with running_on(model, device):
            yield
    finally:
        placement.release()
        release_memory(device)


def _movable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Vectors are small, scripted code uses its parameters unseen, and cuDNN wants a recurrent layer in one piece."""
    fixed = (each for each in model.modules() if isinstance(each, torch.jit.ScriptModule | nn.RNNBase))
    staying = {id(parameter) for module in fixed for parameter in module.parameters()}
    return {name: each for name, each in model.named_parameters() if each.dim() > 1 and id(each) not in staying}


def _move_all_but(model: nn.Module, device: torch.device, parameters: list[nn.Parameter]) -> None:
    """By the model's own `to`, which may move more than its buffers."""
    values = [parameter.data for parameter in parameters]
    for parameter in parameters:
        parameter.data = parameter.new_empty(0)
    try:
        model.to(device)
    finally:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value


class _Passes:
    """What surrounds each pass of one model."""

    def __init__(self, parameters: Iterable[Tensor], window_bytes: int) -> None:
        self._ids, self._window_bytes = {id(parameter) for parameter in parameters}, window_bytes
        self.is_offloaded, self.activation_bytes = False, torch.inf

    @contextmanager
    def around(self, device: torch.device) -> Iterator[None]:
        fetching = _Fetching(self._ids, device, self._window_bytes)
        with ExitStack() as stack:
            if self.is_offloaded:
                stack.callback(fetching.put_back)
                stack.enter_context(fetching)
            if torch.is_grad_enabled() and (self.is_offloaded or self.activation_bytes < torch.inf):
                saving = _Saving(fetching, self.activation_bytes)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(saving.pack, lambda unpack: unpack()))
            yield


class _Fetching(TorchFunctionMode):
    """Brings each parameter to the device when a torch function is called with it, and puts the oldest back.

    Functions are watched, not modules, since a module may use the parameters of another. A parameter stays the same
    object throughout, by which recorders know it.
    """

    def __init__(self, ids: set[int], device: torch.device, window_bytes: int) -> None:
        super().__init__()
        self._ids, self._device, self._window_bytes = ids, device, window_bytes
        self.fetched = OrderedDict[int, tuple[Tensor, Tensor]]()  # by id: a parameter, and its values on the host

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _READS_NO_VALUES:
            used = {id(each): each for each in tensors_in([args, kwargs]) if id(each) in self._ids}
            with torch._C.DisableTorchFunction():
                if any(each.is_cpu for each in used.values()):
                    self._fetch(used)
        return func(*args, **kwargs or {})

    def _fetch(self, used: dict[int, Tensor]) -> None:
        excess_bytes = sum(each.nbytes for each in used.values() if each.is_cpu) - self._window_bytes
        excess_bytes += sum(values.nbytes for _, values in self.fetched.values())
        for key in [key for key in self.fetched if key not in used]:
            if excess_bytes > 0:
                oldest, values = self.fetched.pop(key)
                oldest.data = values
                excess_bytes -= values.nbytes
        for key, parameter in used.items():
            if parameter.is_cpu:
                self.fetched[key] = parameter, parameter.data
                parameter.data = parameter.data.to(self._device, non_blocking=True)

    def put_back(self) -> None:
        with torch._C.DisableTorchFunction():
            for parameter, values in self.fetched.values():
                parameter.data = values


class _Saving:
    """Packs what one forward pass saves for its backward pass, each as a function that gives it back."""

    def __init__(self, fetching: _Fetching, room_bytes: float) -> None:
        self._fetching, self._room_bytes = fetching, room_bytes

    def pack(self, tensor: Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            # A view keeps all of its base alive, and some kernels want its very strides again.
            base = tensor if tensor._base is None else tensor._base
            if id(base) in self._fetching.fetched:
                on_host = self._fetching.fetched[id(base)][1]
            elif self._stays(tensor, base):
                return partial(_itself, tensor.detach())
            else:
                on_host = base.detach().to(HOST)
            return partial(_restored, on_host, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset())

    def _stays(self, tensor: Tensor, base: Tensor) -> bool:
        if base.is_cpu or isinstance(base, nn.Parameter) or base.is_nested or base.layout != torch.strided:
            return True
        self._room_bytes -= base.nbytes
        is_plain = base.dtype == tensor.dtype and base.nbytes == base.untyped_storage().nbytes()
        return self._room_bytes >= 0 or not is_plain


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _restored(base: Tensor, device: torch.device, shape: torch.Size, strides: tuple[int, ...], offset: Any) -> Tensor:
    return base.to(device, non_blocking=True).as_strided(shape, strides, offset)
