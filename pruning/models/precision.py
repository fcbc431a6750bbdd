"""Where half precision saves time, and where it costs time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_HALVES = (torch.half, torch.bfloat16)
_PRODUCTS = (nn.functional.linear, torch.addmm, torch.conv1d, torch.conv2d, torch.conv3d)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())


@contextmanager
def in_bfloat16(device: torch.device, enabled: bool) -> Iterator[None]:
    """Autocast for one pass. Inside a caller's own autocast, torch would keep the rounded weights for the next."""
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled):
            yield
    finally:
        torch.clear_autocast_cache()


@contextmanager
def widened(model: nn.Module, spare_bfloat16: bool = False, write_back: bool = False) -> Iterator[None]:
    """The model in fp32 or better. Without `write_back`, what is written to it meanwhile is lost."""
    dtypes = (torch.half,) if spare_bfloat16 else _HALVES
    halves = [(each, each.data) for each in (*model.parameters(), *model.buffers()) if each.dtype in dtypes]
    try:
        for tensor, half in halves:
            tensor.data = half.float()
        yield
    finally:
        for tensor, half in halves:
            tensor.data = half.copy_(tensor.data) if write_back else half


def native_products(model: nn.Module) -> AbstractContextManager[object]:
    """Multiply in fp32 where a CPU would emulate the model's dtype, many times more slowly. Results keep the dtype."""
    first = next((each for each in model.parameters() if each.dtype in _HALVES), None)
    if first is None or first.device.type != "cpu" or (first.dtype == torch.bfloat16 and has_bfloat16(first.device)):
        return nullcontext()
    return _Widened()


class _Widened(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and not kwargs:
            dtypes = {each.dtype for each in args if isinstance(each, Tensor)}
            if len(dtypes) == 1:  # Mixed dtypes are the model's own error, which widening would hide.
                return func(*(each.float() if is_half(each) else each for each in args)).to(dtypes.pop())
        return func(*args, **kwargs or {})


def is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _HALVES
