"""A stand-in accelerator, `standin:0`, for testing device code on a machine with no GPU.

Its tensors are plain tensors whose storage points into CPU memory. Each operation runs the CPU's kernel on aliases of
that memory, after the checks that CUDA would make. `install` changes torch for good, so call it in a subprocess.

Unlike CUDA, it counts exact bytes: no rounding to 512, no cache, and nothing for a kernel's own workspace. It has no
streams, no sparse or nested tensors and no cuDNN. Whatever needs an allocator in C++ fails: pinned memory, unpickling,
`torch.accelerator`'s memory figures, resizing a storage, and `UntypedStorage(n, device=...)`, which crashes.
safetensors does not know the device's name, so load on the CPU and then move.
"""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"

aten = torch.ops.aten
_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]
_CpuGenerator = torch.Generator


@dataclass(frozen=True)
class Properties:
    name: str
    total_memory: int


class Device:
    """What `torch.get_device_module("standin")` gives. The methods are those of `torch.cuda`."""

    def __init__(self) -> None:
        self.capacity_bytes = 0
        self.trace_peak = False  # Whether to keep `peak_stack`, which slows every new peak.
        self.peak_stack: list[str] = []
        self.generator = _CpuGenerator()
        self.default_generators = (self.generator,)
        self._held_bytes = self._peak_bytes = 0

    def allocate(self, size_bytes: int) -> None:
        if size_bytes > 0 and self._held_bytes + size_bytes > self.capacity_bytes:
            free, total = self.mem_get_info()
            raise torch.OutOfMemoryError(
                f"{NAME} out of memory. Tried to allocate {_size(size_bytes)}. GPU 0 has a total capacity of "
                f"{_size(total)} of which {_size(free)} is free. Of the allocated memory {_size(self._held_bytes)} is "
                "allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
            )
        self._held_bytes += size_bytes
        if self._held_bytes > self._peak_bytes:
            self._peak_bytes = self._held_bytes
            if self.trace_peak:  # As text, since frames would keep their tensors alive.
                frames = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
                self.peak_stack = traceback.format_list(frames)

    def free(self, size_bytes: int) -> None:
        self._held_bytes -= size_bytes

    def memory_allocated(self, device: Any = None) -> int:
        return self._held_bytes

    def max_memory_allocated(self, device: Any = None) -> int:
        return self._peak_bytes

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        self._peak_bytes, self.peak_stack = self._held_bytes, []

    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        return max(self.capacity_bytes - self._held_bytes, 0), self.capacity_bytes

    def get_device_properties(self, device: Any = None) -> Properties:
        return Properties(self.get_device_name(), self.capacity_bytes)

    def get_device_name(self, device: Any = None) -> str:
        return "Stand-in accelerator"

    def empty_cache(self) -> None:
        pass

    def synchronize(self, device: Any = None) -> None:
        pass

    def set_device(self, device: Any) -> None:
        if device if isinstance(device, int) else torch.device(device).index:
            raise RuntimeError(f"{NAME} error: invalid device ordinal")

    def current_device(self) -> int:
        return 0

    def device_count(self) -> int:
        return 1

    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        return True

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def manual_seed(self, seed: int) -> None:
        self.generator.manual_seed(int(seed))

    manual_seed_all = manual_seed

    def get_rng_state(self, device: Any = NAME) -> Tensor:
        return self.generator.get_state()

    def set_rng_state(self, new_state: Tensor, device: Any = NAME) -> None:
        self.generator.set_state(new_state)

    def _is_in_bad_fork(self) -> bool:
        return False


_module = Device()


def install(capacity_bytes: int) -> Device:
    """Register the device in this process. A later call only sets the capacity."""
    _libraries()
    _module.capacity_bytes = capacity_bytes
    return _module


def _size(size_bytes: int) -> str:
    """As CUDA's allocator words it."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes > scale:
            return f"{size_bytes / scale:.2f} {unit}"
    return f"{size_bytes} bytes"


# Memory


class _Allocation:
    """Owns the CPU memory behind a storage. Torch keeps a storage's attributes until its last view dies."""

    size_bytes = 0

    def __init__(self, host: UntypedStorage) -> None:
        self.host, self.free = host, _module.free  # Globals may be gone when the interpreter exits.
        self.count()

    def count(self) -> None:
        _module.allocate(self.host.nbytes() - self.size_bytes)
        self.size_bytes = self.host.nbytes()

    def __del__(self) -> None:
        self.free(self.size_bytes)


@cache
def _device() -> torch.device:
    return torch.device(NAME, 0)


def _pointing_at(host: UntypedStorage) -> Any:
    return torch._C._construct_storage_from_data_pointer(host.data_ptr(), _device(), host.nbytes())


def _adopt_storage(host: UntypedStorage) -> UntypedStorage:
    storage = _pointing_at(host)
    storage.allocation = _Allocation(host)
    return storage


def _point(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> Tensor:
    # The CPU's `set_` only writes metadata, so it serves any device.
    set_ = aten.set_.source_Storage_storage_offset
    set_.redispatch(_CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride())
    return tensor


def _adopt(value: Any) -> Any:
    """A CPU kernel's result as the device's, without a copy."""
    if isinstance(value, Tensor):
        empty = torch._C._acc.create_empty_tensor((0,), value.dtype)
        return _point(empty, _adopt_storage(value.untyped_storage()), value)
    if isinstance(value, tuple | list):
        return type(value)(map(_adopt, value))
    return value


def _alias(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same memory."""
    host = tensor.untyped_storage().allocation.host  # type: ignore[attr-defined]
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    alias.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
    return alias.conj() if tensor.is_conj() else alias


def _follow(tensor: Tensor, alias: Tensor) -> None:
    """A kernel may resize what it writes to, and so move its memory. Other views must move too."""
    if alias.shape == tensor.shape and alias.stride() == tensor.stride():
        return
    storage: Any = tensor.untyped_storage()
    if storage.allocation.host.nbytes() != storage.nbytes():
        storage._swap_data_ptr_(_pointing_at(UntypedStorage(device=_CPU)))  # Sizes may differ only if one is 0.
        storage._swap_data_ptr_(_pointing_at(storage.allocation.host))
        storage.allocation.count()
    _point(tensor, storage, alias)


def _clone_storage(storage: UntypedStorage) -> UntypedStorage:
    """For `copy.deepcopy`. Torch's own asks for an allocator, which only C++ can register."""
    if storage.device.type == NAME:
        return _adopt_storage(storage.allocation.host.clone())  # type: ignore[attr-defined]
    return torch.storage._StorageBase.clone(storage)


def _move_storage(storage: UntypedStorage, *, device: Any, non_blocking: bool = False) -> Any:
    """For `torch.load`, for the same reason."""
    if torch.device(device).type == NAME and storage.device.type != NAME:
        return _adopt_storage(storage.clone())
    return torch.storage._StorageBase.to(storage, device=device, non_blocking=non_blocking)


# Random numbers


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _CpuGenerator)


class _DeviceGenerator(_CpuGenerator):
    # By address, since a kernel is handed another Python object for the same generator.
    alive: ClassVar[set[int]] = set()

    def __init__(self) -> None:
        self.alive.add(self._cdata)  # type: ignore[attr-defined]

    def __del__(self) -> None:
        self.alive.discard(self._cdata)  # type: ignore[attr-defined]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return _device()


class _Generator(metaclass=_AnyGenerator):
    """Replaces `torch.Generator`, since only C++ can give a device a generator."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _DeviceGenerator() if torch.device(device).type == NAME else _CpuGenerator(device)


def _drawing(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Draw from the device's stream and leave the CPU's alone. Dropout takes no generator, so the states swap."""
    cpu_state = torch.default_generator.get_state()
    torch.default_generator.set_state(_module.generator.get_state())
    try:
        return function(*args, **kwargs)
    finally:
        _module.generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(cpu_state)


# Kernels


class _Kernel:
    """Runs `function`, by default the operation itself, on CPU aliases of the arguments."""

    def __init__(self, op: OpOverload, function: Callable[..., Any] | None = None) -> None:
        self.op, self.function = op, function or op._op
        if op.overloadpacket in _TAKING_NUMBERS:
            self.function = op.overloadpacket
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.function = partial(_drawing, self.function)
        arguments = op._schema.arguments
        self.names = [each.name for each in arguments]
        self.written = {each.name for each in arguments if each.is_write}
        self.on_either_device = {"indices"} if op.overloadpacket in _INDEXING else set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        written: dict[int, tuple[Tensor, Tensor]] = {}
        with torch._C.DisableTorchFunction():  # Modes have seen the operation, and must not see its parts.
            cpu_args = [self._on_cpu(name, value, written) for name, value in zip(self.names, args, strict=False)]
            cpu_kwargs = {name: self._on_cpu(name, value, written) for name, value in kwargs.items()}
            result = self.function(*cpu_args, **cpu_kwargs)
            if not written:
                return _adopt(result)
            for tensor, alias in written.values():
                _follow(tensor, alias)
            if isinstance(result, tuple):
                return tuple(written[id(each)][0] if id(each) in written else _adopt(each) for each in result)
            return written[id(result)][0] if id(result) in written else _adopt(result)

    def _on_cpu(self, name: str, value: Any, written: dict[int, tuple[Tensor, Tensor]]) -> Any:
        if isinstance(value, Tensor):
            if not value.is_cpu:
                alias = _alias(value)
                if name in self.written:
                    written[id(alias)] = value, alias
                return alias
            if name in self.on_either_device or (value.dim() == 0 and name not in self.written):
                return value
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, {NAME}:0 and cpu! "
                f"(when checking argument for argument {name} in method {self.op})"
            )
        if value is None:
            return None
        if type(value) is list:
            return [self._on_cpu(name, each, written) for each in value]
        if name == "device":
            _module.set_device(value)
            return _CPU
        if name == "generator" and value._cdata not in _DeviceGenerator.alive:
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
        return value


_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# A number that torch has wrapped as a tensor reaches Python as a number again, which these take in another overload.
_TAKING_NUMBERS = {
    getattr(aten, name + suffix)
    for name in ("remainder", "fmod", "copysign", "xlogy", "bitwise_and", "bitwise_or", "bitwise_xor")
    for suffix in ("", "_")
}


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    with torch._C.DisableTorchFunction():
        if isinstance(source, Tensor) and not source.is_cpu:
            source = _alias(source)
        (target.detach() if target.is_cpu else _alias(target)).copy_(source)
    return target


def _to_copy(tensor: Tensor, *, device: torch.device | None = None, non_blocking: bool = False, **options: Any) -> Any:
    """Torch's own would pin memory for a non-blocking copy, and take two operations."""
    with torch._C.DisableTorchFunction():
        source = tensor if tensor.is_cpu else _alias(tensor)
        if device is not None and device.type != NAME:
            return aten._to_copy.default(source, device=device, **options)
        _module.set_device(device or 0)
        return _adopt(aten._to_copy.default(source, **options))


def _set(op: OpOverload, tensor: Tensor, *args: Any) -> Tensor:
    with torch._C.DisableTorchFunction():
        if not args:  # The CPU's kernel would give it a CPU storage.
            return _point(tensor, _adopt_storage(UntypedStorage(device=_CPU)), torch.empty(0, device=_CPU))
        return op.redispatch(_CPU_KERNEL, tensor, *args)


def _can_replace_data(tensor: Tensor, data: Tensor) -> bool:
    """Allows `parameter.data = data` across devices, as for CUDA. Otherwise `module.to` would make new parameters."""
    with torch._C.DisableTorchFunction():
        return all(each.layout == torch.strided and not each.is_meta for each in (tensor, data))


def _metadata_only(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)


# Without cuDNN, an accelerator runs recurrent layers through these four, which the CPU lacks. Gates are
# [batch, gates * hidden], and the last result of a forward pass is what its backward pass needs.


def _lstm_cell(inputs: Tensor, hidden: Tensor, cx: Tensor, bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = inputs + hidden if bias is None else inputs + hidden + bias + hidden_bias
    i, f, g, o = gates.chunk(4, 1)
    cy = f.sigmoid_() * cx + i.sigmoid_() * g.tanh_()
    return o.sigmoid_() * cy.tanh(), cy, gates


def _lstm_cell_backward(grad_hy: Any, grad_cy: Any, cx: Tensor, cy: Tensor, gates: Tensor, has_bias: bool) -> Any:
    i, f, g, o = gates.chunk(4, 1)
    grad_hy, tanh = torch.zeros_like(cy) if grad_hy is None else grad_hy, cy.tanh()
    grad_c = grad_hy * o * (1 - tanh**2) + (0 if grad_cy is None else grad_cy)
    parts = [grad_c * g * i * (1 - i), grad_c * cx * f * (1 - f), grad_c * i * (1 - g**2), grad_hy * tanh * o * (1 - o)]
    grad_gates = torch.cat(parts, 1)
    return grad_gates, grad_c * f, grad_gates.sum(0) if has_bias else None


def _gru_cell(inputs: Tensor, hidden: Tensor, hx: Tensor, bias: Any = None, hidden_bias: Any = None) -> Any:
    if bias is not None:
        inputs, hidden = inputs + bias, hidden + hidden_bias
    (input_r, input_z, input_n), (hidden_r, hidden_z, hidden_n) = inputs.chunk(3, 1), hidden.chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hidden_n], 1)


def _gru_cell_backward(grad_hy: Tensor, saved: Tensor, has_bias: bool) -> Any:
    r, z, n, hx, hidden_n = saved.chunk(5, 1)
    grad_n = grad_hy * (1 - z) * (1 - n**2)
    grad_r, grad_z = grad_n * hidden_n * r * (1 - r), grad_hy * (hx - n) * z * (1 - z)
    grad_inputs, grad_hidden = torch.cat([grad_r, grad_z, grad_n], 1), torch.cat([grad_r, grad_z, grad_n * r], 1)
    biases = (grad_inputs.sum(0), grad_hidden.sum(0)) if has_bias else (None, None)
    return grad_inputs, grad_hidden, grad_hy * z, *biases


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    """Fused where the CPU can, so that, as on CUDA, the [length, length] weights take no memory."""
    with torch._C.DisableTorchFunction():
        arguments = query, key, value, mask, dropout, causal
        backend = aten._fused_sdp_choice.default.redispatch(_CPU_KERNEL, *arguments, **options)
        if backend != torch.nn.attention.SDPBackend.FLASH_ATTENTION.value:
            return aten.scaled_dot_product_attention.default.decompose(*arguments, **options)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, dropout, causal, attn_mask=mask, scale=options.get("scale"))[0]


# Autocast: the common part of CUDA's lists, from the documentation of torch.amp.

_LOWER_PRECISION = """_convolution addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linear lstm_cell matmul mm mv prelu
    scaled_dot_product_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell"""
_FLOAT32 = """binary_cross_entropy_with_logits cdist cosine_similarity cumprod cumsum exp expm1 group_norm huber_loss
    kl_div l1_loss layer_norm linalg_vector_norm log log1p log_softmax.int logsumexp mse_loss native_layer_norm nll_loss
    nll_loss2d pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod reciprocal rms_norm rsqrt smooth_l1_loss softmax.int
    softplus sum sum.dim_IntList"""


def _autocast(op: OpOverload, dtype: torch.dtype | None, *args: Any, **kwargs: Any) -> Any:
    def cast(value: Any) -> Any:
        if isinstance(value, list):
            return [cast(each) for each in value]
        if isinstance(value, Tensor) and not value.is_cpu and value.is_floating_point() and value.itemsize < 8:
            return value.to(dtype or torch.get_autocast_dtype(NAME))
        return value

    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*map(cast, args), **kwargs)


# Registration

# Torch builds these from other operations. Convolutions would end in one that the CPU lacks. The rest are frequent,
# and one trip through Python is faster than several.
_WHOLE = """convolution _convolution convolution_backward clone zeros ones full add.Scalar sub.Scalar mul.Scalar
    div.Scalar sum mean select_backward slice_backward constant_pad_nd stack"""


def _op(name: str) -> OpOverload:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _kernels() -> dict[OpOverload, Callable[..., Any]]:
    # One by one, since a backend's fallback would lose to the kernels that torch composes from `out=` variants.
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    ops = [_op(name) for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")]
    kernels: dict[OpOverload, Callable[..., Any]] = {}
    for op in [*ops, *map(_op, _WHOLE.split())]:
        if op.overloadpacket is aten.set_:
            kernels[op] = partial(_set, op)
        elif op.is_view or op is aten.is_set_to.default:
            kernels[op] = partial(_metadata_only, op)
        else:
            kernels[op] = _Kernel(op)
    for op, function in {
        aten._thnn_fused_lstm_cell.default: _lstm_cell,
        aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
        aten._thnn_fused_gru_cell.default: _gru_cell,
        aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
    }.items():
        kernels[op] = _Kernel(op, function)  # type: ignore[arg-type]
    return kernels | {
        aten.copy_.default: _copy,
        aten._to_copy.default: _to_copy,
        # This answer keeps nn.TransformerEncoder from making nested tensors.
        aten._nested_tensor_from_mask_left_aligned.default: lambda tensor, mask: False,
    }


@cache
def _libraries() -> list[torch.library.Library]:
    """Registers everything, once. The cache also keeps the libraries alive, without which their kernels would go."""
    _setup_privateuseone_for_python_backend(NAME, _module)
    library, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for op, kernel in _kernels().items():
        library.impl(op, kernel, "PrivateUse1")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):  # These two replace what torch does above autograd.
        library.impl(aten.scaled_dot_product_attention.default, _attention, key)
        library.impl(aten._has_compatible_shallow_copy_type.default, _can_replace_data, key)
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_LOWER_PRECISION, None), (_FLOAT32, torch.float32)):
        for op in map(_op, names.split()):
            library.impl(op, partial(_autocast, op, dtype), "AutocastPrivateUse1")
    torch.Generator = _Generator  # type: ignore[misc]
    UntypedStorage.clone = _clone_storage  # type: ignore[method-assign, assignment]
    UntypedStorage.to = _move_storage  # type: ignore[method-assign, assignment]
    # Backward passes stay in the caller's thread, where the stack at the peak shows who started them.
    torch.autograd.set_multithreading_enabled(False)
    return [library, fallbacks]
