"""Watching what a model does with its weights, with each kind of layer as a matrix product that one solver can refit.

Torch functions are watched, not modules: hooks miss out_proj, functional calls and tied weights. A *reader* takes the
arguments of a torch function, under torch's names, and yields a `Use` for each weight in it.
"""

import inspect
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch

# Neighbouring patches say little that is new, and taking them all would cost more than the rest of calibration.
_PATCHES_PER_BATCH = 1536
_ATTENTION_SIGNATURE = inspect.signature(functional.multi_head_attention_forward)
RECURRENT_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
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
        return (weight.T if self.transposed else weight.flatten(1)).unflatten(0, (self.blocks, -1))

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


def _attention(*args: Any, **kwargs: Any) -> Iterator[Use]:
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
    heads, _ = functional.multi_head_attention_forward(**given)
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


def _stack(kind: str, *args: Any) -> Iterator[Use]:
    """Fused recurrent layers hide their states, so each step is replayed. `args` are those of `torch.<kind>`."""
    if isinstance(args[3], bool):  # The other overload takes a packed sequence.
        x, start, parameters, biased, layers, _, _, bidirectional, batch_first = args
        x = x.transpose(0, 1) if batch_first else x
        real = None
    else:
        data, batch_sizes, start, parameters, biased, layers, _, _, bidirectional = args
        x, lengths = pad_packed_sequence(PackedSequence(data, batch_sizes))
        real = (torch.arange(len(x))[:, None] < lengths).to(x.device)
    directions = 2 if bidirectional else 1
    count = len(parameters) // (layers * directions)
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            state = [part[index] for part in ([start] if isinstance(start, Tensor) else start)]
            own = parameters[index * count : (index + 1) * count]
            output = yield from _replay(kind, x, real, state, own, biased, reverse=direction == 1)
            outputs.append(output)
        x = torch.cat(outputs, -1)


def _replay(
    kind: str,
    x: Tensor,
    real: Tensor | None,
    state: list[Tensor],
    parameters: list[Tensor],
    biased: bool,
    reverse: bool,
) -> Generator[Use, None, Tensor]:
    """One direction of one layer. `x` is [time, batch, inputs]; `real` is false at padding, if there is any."""
    w_ih, w_hh, *rest = parameters
    biases, projection = (rest[:2], rest[2:]) if biased else ([None, None], rest)
    before, inner, after = [], [], []  # each step's hidden state: as it enters, unprojected, and as it leaves
    for time in reversed(range(len(x))) if reverse else range(len(x)):
        before.append(state[0])
        if kind == "lstm":
            gates = functional.linear(x[time], w_ih, biases[0])
            i, f, g, o = (gates + functional.linear(state[0], w_hh, biases[1])).chunk(4, -1)
            memory = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
            inner.append(o.sigmoid() * memory.tanh())
            step = [inner[-1] @ projection[0].T if projection else inner[-1], memory]
        else:
            step = [getattr(torch, f"{kind}_cell")(x[time], state[0], w_ih, w_hh, *biases)]
        if real is not None:
            step = [new.where(real[time, :, None], old) for new, old in zip(step, state, strict=True)]
        state = step
        after.append(state[0])

    def in_time_order(steps: list[Tensor]) -> Tensor:
        return torch.stack(steps[::-1] if reverse else steps)

    rows = ... if real is None else real
    yield _product(w_ih, x[rows])
    yield _product(w_hh, in_time_order(before)[rows])
    if projection:
        yield _product(projection[0], in_time_order(inner)[rows])
    return in_time_order(after)


READERS: dict[Any, Callable[..., Iterator[Use]]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    functional.multi_head_attention_forward: _attention,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.mm, Tensor.mm), lambda input, mat2, **_: _matmul(input, mat2)),
    **dict.fromkeys((torch.addmm, Tensor.addmm), lambda input, mat1, mat2, **_: _matmul(mat1, mat2)),
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _convolution),
    **{getattr(torch, f"conv_transpose{axes}d"): _transposed_convolution for axes in (1, 2, 3)},
    **{getattr(torch, kind): partial(_stack, kind) for kind in RECURRENT_KINDS},
    **{getattr(torch, f"{kind}_cell"): _cell for kind in RECURRENT_KINDS},
}
