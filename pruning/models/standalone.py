"""Load a pruned checkpoint. Needs only torch and safetensors.

from load import load_pruned

model = load_pruned(MyModel(), "packed.safetensors")
"""

from __future__ import annotations

import copy
import inspect
import json
import math
import mmap
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import safe_open
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

PACKED_FORMAT = 4
GAP_ESCAPE = 255
LAST_BLOCK = b"\x03\x00"  # An empty deflate block, which ends a stream of pieces.
CHUNK = 1 << 20  # Elements at a time: temporaries stay in the cache, and a thread seldom needs the GIL.
_CRC_BYTES = 16 << 20
_WORTH_THREADS_BYTES = 16 << 20  # Less is copied in a few milliseconds, which starting threads would take too.
Model = TypeVar("Model", bound=torch.nn.Module)
T = TypeVar("T")
R = TypeVar("R")
Section = Any  # of format 4: "masks", "gaps", "codes", or (bytes in a number, which of them)
Part = Callable[[], Iterable[torch.Tensor]]  # gives one tensor's bytes in one section, a chunk at a time

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BITS = (torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu")) & 1  # [byte, bit], the lowest first
_BITS_AS_BYTES = _BITS.to(torch.uint8).view(torch.int64).flatten()
_ONES = _BITS.sum(1).int()
_RANKS = _BITS.cumsum(1).masked_fill(_BITS == 0, -(1 << 30)).int()


class Stored(NamedTuple):
    """A tensor that is yet to be decoded."""

    dtype: torch.dtype
    shape: list[int]
    fill: Callable[[torch.Tensor], object]  # overwrites a contiguous CPU tensor of that dtype and shape

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Stored:
        return cls(tensor.dtype, list(tensor.shape), lambda out: out.copy_(tensor.detach()))

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.fill(out)
        return out


def load_pruned(model: Model, path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Fill a freshly built dense model from packed.safetensors or model.safetensors, and return it.

    Where channels were removed, its layers take the new shapes. Where blocks were, their modules stay in their places,
    with no weights, and compute nothing. Make an optimiser only afterwards. `threads` defaults to torch's count.
    """
    threads = threads or torch.get_num_threads()
    header, stored = open_file(path, threads)
    own = model.state_dict(keep_vars=True)
    if type(model).__module__.startswith("sentence_transformers.") and stored.keys() != own.keys():
        # The file holds the transformer within it. The pooling and what follows never change.
        load_pruned(next(each for each in model[0].modules() if hasattr(each, "save_pretrained")), path, threads)  # type: ignore[index]
        return model
    if header.get("renumbered"):
        raise ValueError(
            f"{path} has its layers numbered anew. Open its folder with from_pretrained, or load packed.safetensors."
        )
    if not header.keys() & {"packed", "tensors"} and stored.keys() != own.keys() and hasattr(model, "save_pretrained"):
        state = _as_transformers_reads_it(model, _read_all(stored, {}, threads), header.get("settings", {}))
        stored = {name: Stored.of(tensor) for name, tensor in state.items()}
    for name, dense_shape in header.get("resized", {}).items():
        if name not in own or list(own[name].shape) not in (dense_shape, stored[name].shape):
            raise ValueError(f"{path} is from a model whose {name} was {dense_shape}. Build that model, or load it.")
    for name in header.get("resized", {}):
        own[name].grad, own[name].data = None, own[name].new_empty(stored[name].shape)
    set_attributes(model, header.get("attributes", {}))
    fill_model(model, stored, threads)
    return model


def fill_model(model: torch.nn.Module, stored: Mapping[str, Stored], threads: int) -> None:
    """As a strict `load_state_dict`, but tensors are decoded side by side, and straight into the model's memory."""
    own = model.state_dict()
    fitting = {name: own[name] for name, each in stored.items() if _can_hold(own.get(name), each)}
    # Memory that two different tensors would be written to is left to load_state_dict, which takes them in order.
    writers = {(tensor.untyped_storage().data_ptr(), id(stored[name])) for name, tensor in fitting.items()}
    counts = Counter(address for address, _ in writers)
    targets = {name: each for name, each in fitting.items() if counts[each.untyped_storage().data_ptr()] == 1}
    # This checks the keys and runs the model's hooks. Torch skips the copy of a tensor onto itself.
    model.load_state_dict(_read_all(stored, targets, threads))


def _can_hold(own: Any, stored: Stored) -> bool:
    is_plain = type(own) is torch.Tensor and own.device.type == "cpu" and own.layout == torch.strided
    return is_plain and own.is_contiguous() and (own.dtype, list(own.shape)) == (stored.dtype, stored.shape)


def set_attributes(model: torch.nn.Module, attributes: Mapping[str, Any]) -> None:
    """By their paths, as in {"fc.out_features": 12}.

    A module's `forward` is given as the settings of one of the classes below, or as None for the module's own.
    """
    for name, value in attributes.items():
        path, _, leaf = name.rpartition(".")
        module = attrgetter(path)(model) if path else model
        if leaf != "forward":
            setattr(module, leaf, tuple(value) if isinstance(value, list) else value)
        elif value is not None:
            module.forward = _FORWARDS[value["kind"]](module, value)
        elif isinstance(vars(module).get("forward"), _Forward):
            del module.forward


def read_state(path: str | os.PathLike[str], threads: int | None = None) -> dict[str, torch.Tensor]:
    """The state dict in either file, with the zeros put back."""
    threads = threads or torch.get_num_threads()
    return _read_all(open_file(path, threads)[1], {}, threads)


def _read_all(stored: Mapping[str, Stored], targets: dict[str, torch.Tensor], threads: int) -> dict[str, torch.Tensor]:
    """Into the target of the same name, where there is one. Tied names get one tensor."""

    def read(name: str) -> torch.Tensor:
        if name not in targets:
            return stored[name].read()
        stored[name].fill(targets[name])
        return targets[name]

    names = {id(each): name for name, each in stored.items()}
    size_bytes = sum(each.size_bytes for each in stored.values())
    tensors = dict(zip(names, thread_map(read, list(names.values()), threads, size_bytes), strict=True))
    return {name: tensors[id(each)] for name, each in stored.items()}


def thread_map(function: Callable[[T], R], items: Sequence[T], threads: int, size_bytes: int | None = None) -> list[R]:
    """The answers in order. `size_bytes` is that of all the data: little of it stays in the caller's thread."""
    if min(threads, len(items)) < 2 or (size_bytes is not None and size_bytes < _WORTH_THREADS_BYTES):
        return [function(item) for item in items]
    torch_threads, grad, inference = torch.get_num_threads(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def call(item: T) -> R:
        if torch.get_num_threads() > 1:  # Or each of these threads would start as many again.
            torch.set_num_threads(1)
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):  # Each thread has modes of its own.
            return function(item)

    try:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(call, items))
    finally:
        if torch_threads > 1:  # Threads that start later take the count that was set last.
            torch.set_num_threads(torch_threads)


class _Forward:
    """Takes the place of one module's `forward`. The module keeps its attributes, which its parent may read."""

    def __init__(self, module: Any, settings: dict[str, Any]) -> None:
        self.module, self.settings = module, settings


class _Removed(_Forward):
    """A module of a block that was removed. Its setting `returns` says what it gives in place of its work."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._value(self.settings["returns"], args, kwargs)

    def _value(self, form: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if form is None:
            return None
        if isinstance(form, list):
            return tuple(self._value(each, args, kwargs) for each in form)
        key = form["argument"]  # its place and its name, since a caller may give it either way
        given: Any = args[key[0]] if key[0] is not None and key[0] < len(args) else kwargs.get(key[1])
        if "shape" not in form:
            return given
        # A constant that broadcasts: the mean of what the block used to add, which is kept in a bias, or else zero.
        shape = form["shape"]
        constant = attrgetter(form["bias"])(self.module).view(shape) if form.get("bias") else given.new_zeros(shape)
        return (constant.expand_as(given) if form.get("expanded") else constant).clone()


class _Redirecting(_Forward):
    """Runs the module's own `forward`, in which `call` takes the place of each call of a torch function."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Redirection(self):
            return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Callers such as transformers look up which keywords a model takes."""
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Redirection(TorchFunctionMode):
    def __init__(self, forward: _Redirecting) -> None:
        super().__init__()
        self._forward = forward

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._forward.call(func, args, kwargs or {})


class _Attention(_Redirecting):
    """nn.MultiheadAttention, whose heads no longer add up to its input's width. It has `kept` of its `heads` left."""

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is not functional.multi_head_attention_forward or kwargs.get("static_k") is not None:
            return func(*args, **kwargs)
        kwargs = {name: value for name, value in kwargs.items() if name not in ("static_k", "static_v")}
        mask, heads, rows = kwargs.get("attn_mask"), self.settings["heads"], args[0].shape[1:-1] or (1,)
        if mask is not None and mask.dim() == 3 and len(mask) == rows[0] * heads:  # It has one for each dense head.
            kwargs = kwargs | {"attn_mask": mask.unflatten(0, (-1, heads))[:, self.settings["kept"]].flatten(0, 1)}
        if has_torch_function(args[:1]):  # Whoever else watches torch's calls sees one, as with torch's own function.
            return handle_torch_function(narrow_attention, args[:1], *args, **kwargs)
        return narrow_attention(*args, **kwargs)


class _Views(_Redirecting):
    """A module with a width written into a view, as in `x.view(-1, 800)`. Each of its `views` says where.

    A view is known by its `ranks`, before and after, and by the size that is `written` in it, unless that is null.
    The input's axes in the range `reads` become those from `first` on, whose dense `sizes` have -1 for the one that
    was cut. For each axis the first view that fits counts.
    """

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        sizes = written_sizes(func, args)
        if sizes is None:
            return func(*args, **kwargs)
        x, mended = args[0], set()
        for view in self.settings["views"]:
            first, dense, written = view["first"], view["sizes"], view["written"]
            place = first + dense.index(-1)
            if view["ranks"] != [x.dim(), len(sizes)] or place in mended or written not in (None, sizes[place]):
                continue
            for axis, size in enumerate(dense, first):
                if written is None or sizes[axis] == -1:
                    sizes[axis] = size
            others = [sizes[axis] for axis in range(first, first + len(dense)) if axis != place]
            sizes[place] = math.prod(x.shape[slice(*view["reads"])]) // math.prod(others)
            mended.add(place)
        return x.reshape(sizes) if mended else func(*args, **kwargs)


class _Recurrent(_Forward):
    """A recurrent layer whose caller makes its first state, of zeros, at another width than the layer now has."""

    def __call__(self, input: Any, hx: Any = None) -> Any:
        width = self.module.hidden_size
        if isinstance(hx, torch.Tensor):
            hx = self._fitted(hx, width)
        elif hx is not None:
            hx = self._fitted(hx[0], getattr(self.module, "proj_size", 0) or width), self._fitted(hx[1], width)
        return type(self.module).forward(self.module, input, hx)

    @staticmethod
    def _fitted(state: torch.Tensor, width: int) -> torch.Tensor:
        if state.shape[-1] < width:
            return functional.pad(state, (0, width - state.shape[-1]))
        return state[..., :width].contiguous()


_FORWARDS: dict[str, Any] = {"removed": _Removed, "attention": _Attention, "views": _Views, "recurrent": _Recurrent}
_RESHAPES = {torch.Tensor.view, torch.Tensor.reshape, torch.reshape}
_UNFLATTENS = {torch.Tensor.unflatten, torch.unflatten}


def written_sizes(func: Any, args: Any) -> list[Any] | None:
    """The shape that a call asks for, if it is a view."""
    if func in _RESHAPES and len(args) > 1 and not isinstance(args[1], torch.dtype):
        return list(args[1] if isinstance(args[1], (tuple, list)) else args[1:])
    if func in _UNFLATTENS and len(args) == 3:
        shape, axis = args[0].shape, args[1] % args[0].dim()
        return [*shape[:axis], *args[2], *shape[axis + 1 :]]
    return None


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, rows: slice | None) -> torch.Tensor:
    if rows is None:
        return functional.linear(x, weight, bias)
    return functional.linear(x, weight[rows], None if bias is None else bias[rows])


def narrow_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Any,
    bias_k: Any,
    bias_v: Any,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: torch.Tensor,
    out_proj_bias: torch.Tensor | None,
    training: bool = True,
    key_padding_mask: torch.Tensor | None = None,
    need_weights: bool = True,
    attn_mask: torch.Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    linear: Any = _linear,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """As torch's multi_head_attention_forward, for heads of any total width. Inputs are [time, batch, width]."""
    inputs, width, batched = (query, key, value), out_proj_weight.shape[1], query.dim() == 3
    thirds = [slice(index * width, (index + 1) * width) for index in range(3)]
    if use_separate_proj_weight:
        biases = [None if in_proj_bias is None else in_proj_bias[rows] for rows in thirds]
        q, k, v = map(linear, inputs, (q_proj_weight, k_proj_weight, v_proj_weight), biases, [None] * 3)
    elif query is key and key is value:
        q, k, v = linear(query, in_proj_weight, in_proj_bias, None).chunk(3, -1)
    else:
        q, k, v = (linear(inputs[index], in_proj_weight, in_proj_bias, thirds[index]) for index in range(3))
    if not batched:
        q, k, v = q.unsqueeze(1), k.unsqueeze(1), v.unsqueeze(1)
    causal = is_causal and key_padding_mask is None and not need_weights
    mask = None if causal else _attention_mask(attn_mask, key_padding_mask, num_heads, q.dtype)
    further = [(bias_k, bias_v)] if bias_k is not None else []
    if add_zero_attn:
        further.append((k.new_zeros(1, 1, width), v.new_zeros(1, 1, width)))
    for one_key, one_value in further:
        k, v = torch.cat([k, one_key.expand_as(k[:1])]), torch.cat([v, one_value.expand_as(v[:1])])
        mask = None if mask is None else functional.pad(mask, (0, 1))

    q, k, v = (each.reshape(*each.shape[:2], num_heads, width // num_heads).permute(1, 2, 0, 3) for each in (q, k, v))
    dropout_p, weights = dropout_p if training else 0.0, None
    if need_weights:
        scores = (q * (width // num_heads) ** -0.5) @ k.transpose(2, 3)
        weights = functional.dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p, training)
        heads = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
        weights = weights if batched else weights[0]
    else:
        heads = functional.scaled_dot_product_attention(q, k, v, mask, dropout_p, causal)
    output = linear(heads.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias, None)
    return output if batched else output[:, 0], weights


def _attention_mask(pairs: Any, padding: Any, heads: int, dtype: torch.dtype) -> torch.Tensor | None:
    """What is added to scores of [batch, heads, queries, keys]."""
    masks = []
    if pairs is not None:
        masks.append(pairs if pairs.dim() == 2 else pairs.reshape(-1, heads, *pairs.shape[1:]))
    if padding is not None:
        masks.append(padding.reshape(-1, 1, 1, padding.shape[-1]))
    total = None
    for mask in masks:
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
        total = mask if total is None else total + mask
    return total


def _as_transformers_reads_it(model: Any, state: dict[str, torch.Tensor], settings: dict[str, int]) -> dict[str, Any]:
    """save_pretrained drops tied tensors, and renames or splits others. Only the model's own class can undo that."""
    config = copy.deepcopy(model.config)
    config.update(settings)
    opened, found = type(model).from_pretrained(
        None, config=config, state_dict=dict(state), dtype=model.dtype, output_loading_info=True
    )
    faulty = sorted({*found["missing_keys"], *found["unexpected_keys"]})
    if faulty:
        raise ValueError(f"The file is not from a {type(model).__name__} like this one: {faulty[:6]} do not fit.")
    return opened.state_dict()


def read_header(path: str | os.PathLike[str]) -> dict[str, Any]:
    return open_file(path, torch.get_num_threads())[0]


def open_file(path: str | os.PathLike[str], threads: int) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The header, and the tensors by name. Tied names have one and the same entry."""
    with safe_open(os.fspath(path), framework="pt") as file:
        header = json.loads((file.metadata() or {}).get("evoprune", "{}"))
        if header.get("format", PACKED_FORMAT) > PACKED_FORMAT:
            raise ValueError(f"{path} has format {header['format']}. Use the load.py that came with it.")
        names = [] if header.get("format") == 4 else file.keys()
        tensors = {name: file.get_tensor(name) for name in names}  # They map the file.
    stored = {name: Stored.of(tensor) for name, tensor in tensors.items()}
    if header.get("format") == 4:
        coded_header, stored = _open_coded(path, threads)
        header |= coded_header
    for name, (low_bits, *shape) in header.get("packed", {}).items():
        del stored[f"{name}#"]
        stored[name] = Stored(
            tensors[name].dtype, shape, partial(_unpack, tensors[name], tensors[f"{name}#"], low_bits)
        )
    for name, original in header.get("tied", {}).items():
        stored[name] = stored[original]
    return header, stored


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous tensor's bits. Torch moves integers fastest, and they tell -0.0 from 0.0."""
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    return flat.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))


def _unpack(values: torch.Tensor, code: torch.Tensor, low_bits: int, out: torch.Tensor) -> None:
    """A tensor of formats 1 to 3. A Rice code without low bits is a bitmask that ends at its last one."""
    if low_bits > 0:
        _unpack_gaps(as_integers(values), code, low_bits, as_integers(out))
    else:
        _unpack_bitmask(as_integers(values), code, as_integers(out))


def _unpack_bitmask(values: torch.Tensor, code: torch.Tensor, out: torch.Tensor) -> None:
    """Each element looks its value up. That has no branches, and is several times faster than `masked_scatter_`."""
    done = 0
    for start in range(0, len(code), CHUNK // 8):
        ranks, count = _ranks(code[start : start + CHUNK // 8])
        target = out[8 * start : 8 * start + len(ranks)]
        choices = functional.pad(values[done : done + count], (1, 0))
        torch.index_select(choices, 0, ranks[: len(target)], out=target)
        done += count
    out[8 * len(code) :] = 0


def _unpack_gaps(values: torch.Tensor, code: torch.Tensor, low_bits: int, out: torch.Tensor) -> None:
    """Undo Rice coding: `low_bits` planes of each gap's low bits, then the rest of each as that many 0s and a 1."""
    out.zero_()
    first_byte, first_bit = divmod(len(values) * low_bits, 8)
    done, last_end, last_place = 0, 8 * first_byte + first_bit - 1, -1
    for start in range(first_byte, len(code), CHUNK // 32):
        chunk = code[start : start + CHUNK // 32].clone()
        if start == first_byte:  # The last plane ends in this byte.
            chunk[0] &= (0xFF << first_bit) & 0xFF
        ranks, count = _ranks(chunk)
        # The places of the ones, as from `nonzero` but faster. All zeros land in the first slot.
        ends = torch.empty(count + 1, dtype=torch.int64, device="cpu")
        ends.scatter_(0, ranks.long(), torch.arange(8 * start, 8 * start + len(ranks), device="cpu"))
        ends[0] = last_end
        gaps = ends.diff().sub_(1).mul_(1 << low_bits)
        for plane in range(low_bits):
            gaps.add_(_bits(code, plane * len(values) + done, count), alpha=1 << plane)
        places = gaps.add_(1).cumsum_(0).add_(last_place)
        out.scatter_(0, places, values[done : done + count])
        if count:
            done, last_end, last_place = done + count, int(ends[-1]), int(places[-1])


def _ranks(code: torch.Tensor) -> tuple[torch.Tensor, int]:
    """For each bit, 0 if it is clear and otherwise which of the ones it is, from 1. Also the number of ones."""
    indices = code.int()
    ones = _ONES.index_select(0, indices)
    totals = ones.cumsum(0, dtype=torch.int32)
    ranks = _RANKS.index_select(0, indices).add_((totals - ones)[:, None]).clamp_(min=0)
    return ranks.flatten(), int(totals[-1])


def _bits(code: torch.Tensor, start: int, count: int) -> torch.Tensor:
    """`count` bits from the bit `start` on, as bytes. In each byte of the code the lowest comes first."""
    indices = code[start // 8 : (start + count + 7) // 8].int()
    return _BITS_AS_BYTES.index_select(0, indices).view(torch.uint8)[start % 8 : start % 8 + count]


def _open_coded(path: str | os.PathLike[str], threads: int) -> tuple[dict[str, Any], dict[str, Stored]]:
    """A file of format 4 holds a checksum, and then deflated a line of JSON and the sections."""
    with Path(path).open("rb") as file:  # Torch has no way from a tensor to bytes without numpy.
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    start = 8 + int.from_bytes(mapped[:8], "little")  # of its only tensor
    stream = mapped[start + 4 :]
    if checksum(stream, threads) != int.from_bytes(mapped[start : start + 4], "little"):
        raise ValueError(f"{path} is damaged: its checksum does not match. Copy or download it again.")
    chunks, inflated = _inflate(stream), bytearray()
    for chunk in chunks:
        inflated += chunk
        if b"\n" in chunk:
            break
    line, _, sections = inflated.partition(b"\n")
    header = json.loads(line)
    entries = header["tensors"]
    if "pieces" in header:
        parts = _parts_in_pieces(entries, header["pieces"], stream)
    else:
        for chunk in chunks:
            sections += chunk
        sections.append(0)  # `frombuffer` refuses an empty one.
        parts = _parts_in_sections(entries, torch.frombuffer(sections, dtype=torch.uint8))
    return header, {
        name: Stored(getattr(torch, entry[0]), entry[1], partial(_decode, entry, parts[name]))
        for name, entry in entries.items()
    }


def checksum(data: memoryview, threads: int) -> int:
    """`zlib.crc32`, from those of equal blocks. They are joined as by zlib's crc32_combine, which Python lacks."""
    first = len(data) % _CRC_BYTES
    total = zlib.crc32(data[:first])
    blocks = [data[start : start + _CRC_BYTES] for start in range(first, len(data), _CRC_BYTES)]
    if blocks:
        # A CRC is a polynomial with its lowest power in the highest bit. Each further block multiplies it by `shift`.
        zeros = bytes(_CRC_BYTES)
        shift = zlib.crc32(zeros, 1 << 31) ^ zlib.crc32(zeros)
        for following in thread_map(zlib.crc32, blocks, threads):
            term, total = total, following
            for bit in reversed(range(32)):
                if shift >> bit & 1:
                    total ^= term
                term = (term >> 1) ^ 0xEDB88320 if term & 1 else term >> 1
    return total


def _inflate(stream: memoryview) -> Iterator[bytes]:
    inflater = zlib.decompressobj(wbits=-15)
    for start in range(0, len(stream), CHUNK // 4):
        yield inflater.decompress(stream[start : start + CHUNK // 4])


def part_order(entries: Mapping[str, list[Any]]) -> list[tuple[Section, str]]:
    """Each section with each tensor that has a part in it, in the order of the file.

    An entry is [dtype, shape]. A matrix adds its bytes of gaps, and a quantised one whether it is transposed.
    """
    order: list[tuple[Section, str]] = []
    for section, least_length in (("masks", 3), ("gaps", 3), ("codes", 4)):
        order += [(section, name) for name, entry in entries.items() if len(entry) >= least_length]
    sizes = {name: _number_type(entry).itemsize for name, entry in entries.items()}
    for size in sorted(set(sizes.values())):
        order += [((size, byte), name) for byte in range(size) for name in entries if sizes[name] == size]
    return order


def _number_type(entry: list[Any]) -> torch.dtype:
    """The numbers of a quantised matrix are the steps of its rows, and those of any other tensor its values."""
    return torch.float32 if len(entry) == 4 else getattr(torch, entry[0])


def _parts_in_pieces(
    entries: dict[str, list[Any]], sizes: list[int], stream: memoryview
) -> dict[str, dict[Section, Part]]:
    """In a large file each part is deflated on its own, and is inflated only when its tensor is decoded."""

    def inflated(piece: memoryview) -> Iterator[torch.Tensor]:
        return (torch.frombuffer(bytearray(chunk), dtype=torch.uint8) for chunk in _inflate(piece) if chunk)

    parts: dict[str, dict[Section, Part]] = {name: {} for name in entries}
    start = len(stream) - len(LAST_BLOCK) - sum(sizes)
    for (section, name), size in zip(part_order(entries), sizes, strict=True):
        parts[name][section] = partial(inflated, stream[start : start + size])
        start += size
    return parts


def _parts_in_sections(entries: dict[str, list[Any]], sections: torch.Tensor) -> dict[str, dict[Section, Part]]:
    """A tensor's mask and gaps tell how long its later parts are."""
    parts: dict[str, dict[Section, Part]] = {name: {} for name in entries}
    start, counts, row_counts = 0, {name: math.prod(entry[1]) for name, entry in entries.items()}, {}
    for section, name in part_order(entries):
        entry, size = entries[name], counts[name]
        if section == "masks":
            size = math.ceil(sum(_sides(entry)) / 8)
            rows, columns = _rows_and_columns(entry, sections[start : start + size])
            row_counts[name], counts[name] = len(rows), len(rows) * len(columns)
        elif section == "gaps":
            size = entry[2]
            if size:
                counts[name] = int((sections[start : start + size] < GAP_ESCAPE).count_nonzero())
        elif section != "codes" and len(entry) == 4:
            size = row_counts[name]
        parts[name][section] = partial(sections[start : start + size].split, CHUNK)
        start += size
    return parts


def _sides(entry: list[Any]) -> list[int]:
    shape = entry[1]
    return shape[::-1] if entry[3:] == [1] else [shape[0], math.prod(shape[1:])]


def _rows_and_columns(entry: list[Any], mask: torch.Tensor) -> list[torch.Tensor]:
    """The indices of those that hold anything."""
    sides = _sides(entry)
    return [each.nonzero().flatten() for each in _bits(mask, 0, sum(sides)).split(sides)]


def _decode(entry: list[Any], parts: dict[Section, Part], out: torch.Tensor) -> None:
    """A tensor of format 4."""
    if len(entry) == 2:
        _read_numbers(parts, out)
        return
    sides, is_quantised = _sides(entry), len(entry) == 4
    mask = _read_part(parts["masks"], out.new_empty(math.ceil(sum(sides) / 8), dtype=torch.uint8))
    rows, columns = _rows_and_columns(entry, mask)
    is_whole = [len(rows), len(columns)] == sides
    if is_whole and not is_quantised:
        _read_values(entry, parts, out)
        return
    values = out.new_empty((len(rows), len(columns)), dtype=torch.int8 if is_quantised else out.dtype)
    _read_values(entry, parts, values)
    steps = _read_numbers(parts, out.new_empty((len(rows), 1), dtype=torch.float32)) if is_quantised else None
    matrix = out.T if entry[3:] == [1] else out.view(sides)
    if not is_whole:
        as_integers(out).zero_()
    at_once = max(1, CHUNK // sides[1])
    for start in range(0, len(rows), at_once):
        some = slice(start, start + at_once)
        block = values[some] if steps is None else values[some] * steps[some]
        if is_whole:
            matrix[some] = block
        else:
            matrix[rows[some, None], columns] = block.to(out.dtype)


def _read_values(entry: list[Any], parts: dict[Section, Part], out: torch.Tensor) -> None:
    """The codes or numbers of the rows and columns that hold anything, with the zeros between them."""

    def read(into: torch.Tensor) -> torch.Tensor:
        return _read_part(parts["codes"], as_integers(into)) if len(entry) == 4 else _read_numbers(parts, into)

    if not entry[2]:
        read(out)
        return
    gaps = _read_part(parts["gaps"], out.new_empty(entry[2], dtype=torch.uint8))
    values = as_integers(read(out.new_empty(int((gaps < GAP_ESCAPE).count_nonzero()))))
    flat, done, last_place = as_integers(out).zero_(), 0, -1
    for chunk in gaps.split(CHUNK // 4):
        is_value = chunk < GAP_ESCAPE
        places = (chunk + is_value).cumsum(0).add_(last_place)
        last_place = int(places[-1])
        if not is_value.all():
            places = places[is_value]
        flat.scatter_(0, places, values[done : done + len(places)])
        done += len(places)


def _read_numbers(parts: dict[Section, Part], out: torch.Tensor) -> torch.Tensor:
    """Their first bytes lie in one section, their second in the next, and so on."""
    size = out.element_size()
    if out.numel():
        planes = as_integers(out).view(torch.uint8).view(-1, size)
        for byte in range(size):
            _read_part(parts[size, byte], planes[:, byte])
    return out


def _read_part(part: Part, out: torch.Tensor) -> torch.Tensor:
    done = 0
    for chunk in part():
        out[done : done + len(chunk)] = chunk
        done += len(chunk)
    if done != len(out):
        raise ValueError(f"The file is damaged: a part has {done} bytes, not {len(out)}. Copy or download it again.")
    return out
