"""Load a pruned checkpoint. Needs only torch and safetensors.

from load import load_pruned

model = load_pruned(MyModel(), "packed.safetensors")
"""

from __future__ import annotations

import copy
import inspect
import json
import math
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import Any, TypeVar

import torch
from safetensors import safe_open
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

PACKED_FORMAT = 4
GAP_ESCAPE = 255
_WORTH_THREADS_BYTES = 16 << 20  # Less is copied in a few milliseconds, which starting threads would take too.
Model = TypeVar("Model", bound=torch.nn.Module)
T = TypeVar("T")
R = TypeVar("R")


def load_pruned(model: Model, path: str | os.PathLike[str]) -> Model:
    """Fill a freshly built dense model from packed.safetensors or model.safetensors, and return it.

    Where channels were removed, its layers take the new shapes. Where blocks were, their modules stay in their places,
    with no weights, and compute nothing. Make an optimiser only afterwards.
    """
    state, header = read_state(path), read_header(path)
    if type(model).__module__.startswith("sentence_transformers.") and state.keys() != model.state_dict().keys():
        # The file holds the transformer within it. The pooling and what follows never change.
        load_pruned(next(each for each in model[0].modules() if hasattr(each, "save_pretrained")), path)  # type: ignore[index]
        return model
    if header.get("renumbered"):
        raise ValueError(
            f"{path} has its layers numbered anew. Open its folder with from_pretrained, or load packed.safetensors."
        )
    own = model.state_dict(keep_vars=True)
    if not header.keys() & {"packed", "tensors"} and state.keys() != own.keys() and hasattr(model, "save_pretrained"):
        state = _as_transformers_reads_it(model, state, header.get("settings", {}))
    for name, dense_shape in header.get("resized", {}).items():
        if name not in own or list(own[name].shape) not in (dense_shape, list(state[name].shape)):
            raise ValueError(f"{path} is from a model whose {name} was {dense_shape}. Build that model, or load it.")
    for name in header.get("resized", {}):
        own[name].grad, own[name].data = None, state[name].to(own[name], copy=True)
    set_attributes(model, header.get("attributes", {}))
    model.load_state_dict(state)
    return model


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


def read_state(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """The state dict in either file, with the zeros put back."""
    header = read_header(path)
    with safe_open(os.fspath(path), framework="pt") as file:
        names = file.keys()
        state = {name: file.get_tensor(name) for name in names}
    if "tensors" in header:
        state = _decoded(header["tensors"], _inflated(path).partition(b"\n")[2])
    for name, (low_bits, *shape) in header.get("packed", {}).items():
        values, code = state[name], state.pop(f"{name}#")
        places = _bits(code).nonzero().flatten() if low_bits < 0 else _places(code, len(values), low_bits)
        flat = values.new_zeros(math.prod(shape))
        flat[places] = values
        state[name] = flat.view(shape)
    for name, original in header.get("tied", {}).items():
        state[name] = state[original]
    return state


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
    with safe_open(os.fspath(path), framework="pt") as file:
        header = json.loads((file.metadata() or {}).get("evoprune", "{}"))
    if header.get("format", PACKED_FORMAT) > PACKED_FORMAT:
        raise ValueError(f"{path} has format {header['format']}. Use the load.py that came with it.")
    if header.get("format") == 4:
        header |= json.loads(_inflated(path).partition(b"\n")[0])
    return header


def _inflated(path: str | os.PathLike[str]) -> bytes:
    """All that a file of format 4 holds: a line of JSON, and then the sections."""
    with safe_open(os.fspath(path), framework="pt") as file:
        stored = file.get_tensor("#")
    data = bytearray(len(stored))
    torch.frombuffer(data, dtype=torch.uint8).copy_(stored)  # torch has no other way to bytes without numpy.
    if zlib.crc32(data[4:]) != int.from_bytes(data[:4], "little"):
        raise ValueError(f"{path} is damaged: its checksum does not match. Copy or download it again.")
    return zlib.decompress(data[4:], wbits=-15)


def _decoded(entries: dict[str, list[Any]], sections: bytes) -> dict[str, torch.Tensor]:
    """An entry is [dtype, shape]. A matrix adds its bytes of gaps, and a quantised one whether it is transposed."""
    rest = torch.frombuffer(bytearray(sections + b"\0"), dtype=torch.uint8)

    def take(count: int) -> torch.Tensor:
        nonlocal rest
        taken, rest = rest[:count], rest[count:]
        return taken

    masks = {}  # of each matrix: the rows and the columns that hold anything
    for name, (_, shape, *coding) in entries.items():
        if coding:
            sides = shape[::-1] if coding[1:] == [1] else [shape[0], math.prod(shape[1:])]
            masks[name] = _bits(take(math.ceil(sum(sides) / 8)))[: sum(sides)].bool().split(sides)
    places, counts = {}, {name: math.prod(entry[1]) for name, entry in entries.items()}  # of the stored values
    for name, (rows, columns) in masks.items():
        counts[name] = int(rows.sum() * columns.sum())
        if len(gaps := take(entries[name][2])):
            is_value = gaps < GAP_ESCAPE
            places[name] = ((gaps.long() + is_value).cumsum(0) - 1)[is_value]
            counts[name] = len(places[name])
    codes = {name: take(counts[name]).view(torch.int8) for name, entry in entries.items() if len(entry) == 4}
    dtypes = {name: getattr(torch, entry[0]) for name, entry in entries.items()}
    # The numbers of a quantised matrix are the steps of its rows, and those of any other tensor its values.
    steps = {name: (torch.float32, int(masks[name][0].sum())) for name in codes}
    state = _numbers({name: (dtypes[name], counts[name]) for name in entries} | steps, take)

    for name, (rows, columns) in masks.items():
        values, sides = codes.get(name, state[name]), (int(rows.sum()), int(columns.sum()))
        if name in places:
            values = values.new_zeros(math.prod(sides)).index_put_((places[name],), values)
        values = values.view(sides) * state[name][:, None] if name in codes else values.view(sides)
        matrix = torch.zeros(len(rows), len(columns), dtype=dtypes[name])
        matrix[rows.nonzero(), columns.nonzero().T] = values.to(matrix.dtype)
        state[name] = matrix.T.contiguous() if entries[name][3:] == [1] else matrix
    return {name: state[name].view(entry[1]) for name, entry in entries.items()}


def _numbers(wanted: dict[str, tuple[torch.dtype, int]], take: Any) -> dict[str, torch.Tensor]:
    """By dtype and count. All numbers of one size lie together: their first bytes, then their second, and so on."""
    found = {}
    for size in sorted({dtype.itemsize for dtype, _ in wanted.values()}):
        counts = {name: count for name, (dtype, count) in wanted.items() if dtype.itemsize == size}
        total = sum(counts.values())
        for name, own in zip(counts, take(size * total).view(size, total).T.split([*counts.values()]), strict=True):
            found[name] = own.new_empty(own.numel()).copy_(own.flatten()).view(wanted[name][0])
    return found


def _bits(code: torch.Tensor) -> torch.Tensor:
    """Each byte's bits, the lowest first."""
    return ((code.unsqueeze(1) >> torch.arange(8, dtype=torch.uint8)) & 1).flatten()


def _places(code: torch.Tensor, count: int, low_bits: int) -> torch.Tensor:
    """Undo Rice coding: `low_bits` planes of each gap's low bits, then the rest of each as that many 0s and a 1."""
    bits = _bits(code)
    ends = bits[count * low_bits :].nonzero().flatten()
    gaps = (ends.diff(prepend=ends.new_full((1,), -1)) - 1) << low_bits
    for plane in range(low_bits):
        gaps += bits[plane * count : (plane + 1) * count].long() << plane
    return (gaps + 1).cumsum(0) - 1
