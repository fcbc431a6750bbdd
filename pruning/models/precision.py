"""Running a model in the precision and memory format that its device is fast at. Only the rounding changes."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

_HALVES = (torch.half, torch.bfloat16)
_PRODUCTS = (nn.functional.linear, torch.addmm, torch.conv1d, torch.conv2d, torch.conv3d)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu":
        return bool(getattr(torch.get_device_module(device), "is_bf16_supported", lambda: False)())
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())


def has_int8_dot_products() -> bool:
    """Whether this CPU sums products of bytes without saturating. Of x86 processors, only those with VNNI do."""
    return platform.machine() != "x86_64" or bool(getattr(torch.cpu, "_is_vnni_supported", lambda: False)())


def with_mantissa(tensor: Tensor, bits: int) -> Tensor:
    """Rounded to so many bits after the leading one, in fp32."""
    mantissa, exponent = tensor.float().frexp()
    return torch.ldexp((mantissa * 2 ** (bits + 1)).round(), exponent - bits - 1)


@contextmanager
def in_bfloat16(device: torch.device, enabled: bool) -> Iterator[None]:
    """Autocast for one pass. Inside a caller's own autocast, torch would keep the rounded weights for the next."""
    # On a CPU, the fused attention's backward pass takes four times as long in bfloat16 as the plain one's.
    plain_attention = enabled and device.type == "cpu" and torch.is_grad_enabled()
    has_autocast = enabled or device.type in ("cpu", "cuda") or has_bfloat16(device)
    try:
        with (
            torch.autocast(device.type, torch.bfloat16, enabled) if has_autocast else nullcontext(),
            sdpa_kernel(SDPBackend.MATH) if plain_attention else nullcontext(),
        ):
            yield
    finally:
        torch.clear_autocast_cache()


@contextmanager
def widened(model: nn.Module, spared: Sequence[Tensor] = (), write_back: bool = False) -> Iterator[None]:
    """The model in fp32 or better. Without `write_back`, what is written to it meanwhile is lost."""
    tensors, kept = (*model.parameters(), *model.buffers()), {id(each) for each in spared}
    halves = [(each, each.data) for each in tensors if each.dtype in _HALVES and id(each) not in kept]
    try:
        for tensor, half in halves:
            tensor.data = half.float()
        yield
    finally:
        for tensor, half in halves:
            tensor.data = half.copy_(tensor.data) if write_back else half


def native_products(model: nn.Module, device: torch.device) -> AbstractContextManager[object]:
    """Multiply in fp32 where a CPU would emulate the model's dtype, many times more slowly. Results keep the dtype."""
    first = next((each for each in model.parameters() if each.dtype in _HALVES), None)
    if first is None or device.type != "cpu" or (first.dtype == torch.bfloat16 and has_bfloat16(device)):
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


def channels_last(wanted: bool) -> AbstractContextManager[object]:
    """A CPU runs convolutions up to twice as fast this way. The model's own tensors keep their layout."""
    return _ChannelsLast() if wanted else nullcontext()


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
