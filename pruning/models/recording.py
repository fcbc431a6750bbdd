"""Watching what a model does with its weights, with each kind of layer as a matrix product that one solver can refit.

Torch functions are watched, not modules: hooks miss out_proj, functional calls and tied weights. A *reader* takes the
arguments of a torch function, under torch's names, and yields a `Use` for each weight in it.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch

from evoprune.pruning.models.recurrence import RECURRENT, Recurrence
from evoprune.pruning.models.standalone import narrow_attention

# Neighbouring patches say little that is new, and taking them all would cost more than the rest of calibration.
_PATCHES_PER_BATCH = 1536
_ATTENTION_SIGNATURE = inspect.signature(functional.multi_head_attention_forward)
Sizes = int | Sequence[int]


@dataclass(frozen=True)
class Layout:
    """Every known layer is a stack of matrices, [blocks, outputs, inputs], each block with inputs of its own.

    A linear layer has one block, a grouped convolution one per group, and attention's in_proj three.
    """

    multiplies: bool = False  # whether its inputs can be recorded, so that it can be refitted
    embeds: bool = False  # whether its rows are looked up; a tied weight does both
    blocks: int = 1
    transposed: bool = False  # stored [inputs, outputs]

    def matrices(self, weight: Tensor) -> Tensor:
        rows = weight.T if self.transposed else weight.flatten(1)
        # A depthwise convolution that has lost channels has lost as many blocks.
        return rows.unflatten(0, (len(rows) if len(rows) % self.blocks else self.blocks, -1))

    def stored(self, matrices: Tensor, shape: tuple[int, ...]) -> Tensor:
        flat = matrices.flatten(0, 1)
        return (flat.T if self.transposed else flat).reshape(shape)


@dataclass(frozen=True)
class Use:
    """One application of a weight during a forward pass."""

    weight: Tensor
    layout: Layout
    inputs: Callable[[], Tensor] | None = None  # [blocks, vectors, inputs]; for an embedding, the ids
    block: int | None = None  # the one block that the inputs belong to, if not all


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
        reader = partial(_attention, func) if is_attention(func) else READERS.get(func)
        if reader:
            with no_dispatch():  # Some readers run the layer again, which must not count as the model's work.
                uses = list(reader(*args, **kwargs))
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


def _product(weight: Tensor, x: Tensor, transposed: bool = False) -> Use:
    """`weight` applied along the last axis of `x`."""
    return Use(weight, Layout(multiplies=True, transposed=transposed), lambda: x.reshape(1, -1, x.shape[-1]))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Iterator[Use]:
    if weight.dim() == 2:
        yield _product(weight, input)


def _matmul(input: Tensor, other: Tensor, **_: Any) -> Iterator[Use]:
    if other.dim() != 2:
        return
    base = other._base
    if base is not None and base.shape == other.shape[::-1] and base.stride() == other.stride()[::-1]:
        yield _product(base, input)  # x @ weight.T
    else:
        yield _product(other, input, transposed=True)  # x @ weight


def _embedding(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Iterator[Use]:
    yield Use(weight, Layout(embeds=True), input.flatten)


def is_attention(func: Any) -> bool:
    """By its name too, since a model that was narrowed before has the copy in its own load.py."""
    return func is functional.multi_head_attention_forward or getattr(func, "__name__", "") == narrow_attention.__name__


def attention_arguments(args: Any, kwargs: Any) -> dict[str, Any] | None:
    """Those of such a call by their names, if `narrow_attention` can take its place."""
    given = _ATTENTION_SIGNATURE.bind(*args, **kwargs or {}).arguments
    static = [given.pop(name, None) for name in ("static_k", "static_v")]
    return given if all(each is None for each in static) else None


def _attention(func: Any, *args: Any, **kwargs: Any) -> Iterator[Use]:
    """The four projections inside nn.MultiheadAttention."""
    given = _ATTENTION_SIGNATURE.bind(*args, **kwargs).arguments
    for block, name in enumerate(("query", "key", "value")):
        if given.get("use_separate_proj_weight"):
            yield _product(given[f"{name[0]}_proj_weight"], given[name])
        else:
            use = _product(given["in_proj_weight"], given[name])
            yield replace(use, layout=Layout(multiplies=True, blocks=3), block=block)
    # out_proj is never called as a module. With the identity in its place, the output is its input.
    weight = given["out_proj_weight"]
    identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
    given.update(out_proj_weight=identity, out_proj_bias=None)
    heads, _ = func(**given)
    yield _product(weight, heads)


def _per_axis(value: Sizes, axes: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * axes if len(values) == 1 else values


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Iterator[Use]:
    """A convolution is a matrix product over patches, with one block for each group."""
    axes = weight.dim() - 2
    strides, dilations = _per_axis(stride, axes), _per_axis(dilation, axes)
    spans = [gap * (size - 1) + 1 for gap, size in zip(dilations, weight.shape[2:], strict=True)]
    if isinstance(padding, str):
        margins = [((span - 1) // 2, span // 2) if padding == "same" else (0, 0) for span in spans]
    else:
        margins = [(size, size) for size in _per_axis(padding, axes)]
    batch = input if input.dim() == weight.dim() else input[None]
    windows = functional.pad(batch, [side for pair in reversed(margins) for side in pair])
    for axis in range(axes):
        windows = windows.unfold(2 + axis, spans[axis], strides[axis])[..., :: dilations[axis]]
    windows = windows.movedim(1, 1 + axes)  # [batch, *positions, channels, *kernel]
    places = windows.shape[: 1 + axes]

    def patches() -> Tensor:
        chosen = windows
        if math.prod(places) > _PATCHES_PER_BATCH:
            chosen = windows[tuple(torch.randint(size, (_PATCHES_PER_BATCH,), device=input.device) for size in places)]
        return chosen.reshape(-1, groups, weight[0].numel()).transpose(0, 1)

    yield Use(weight, Layout(multiplies=True, blocks=groups), patches)


def _transposed_convolution(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Iterator[Use]:
    """Its inputs are not recorded: its outputs overlap, so no one matrix product describes it."""
    yield Use(weight, Layout())


def _cell(input: Tensor, hx: Tensor | Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, *_: Any) -> Iterator[Use]:
    yield _product(w_ih, input)
    yield _product(w_hh, hx if isinstance(hx, Tensor) else hx[0])


def _stack(func: Any, *args: Any) -> Iterator[Use]:
    """Fused recurrent layers hide their states, so each step is replayed."""
    inputs: dict[Tensor, list[Tensor]] = {}

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        inputs.setdefault(weight, []).append(x)
        return functional.linear(x, weight, bias)

    recurrence = Recurrence.of(func, args)
    recurrence.replay(linear)
    backwards = {id(each) for cell in recurrence.cells[1::2] for each in cell if recurrence.directions == 2}
    for weight, steps in inputs.items():
        yield _product(weight, torch.cat(steps[::-1] if id(weight) in backwards else steps))


READERS: dict[Any, Callable[..., Iterator[Use]]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.mm, Tensor.mm), lambda input, mat2, **_: _matmul(input, mat2)),
    **dict.fromkeys((torch.addmm, Tensor.addmm), lambda input, mat1, mat2, **_: _matmul(mat1, mat2)),
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _convolution),
    **{getattr(torch, f"conv_transpose{axes}d"): _transposed_convolution for axes in (1, 2, 3)},
    **{func: _cell if kind.endswith("_cell") else partial(_stack, func) for func, kind in RECURRENT.items()},
}
