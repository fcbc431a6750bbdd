"""The dependency graph of a model's channels, and how each of torch's operations adds to it.

Its nodes are *labels*: one number for each index along an axis of a stored tensor, such as one row of a weight. An edge
*joins* two labels that can only be removed together, so each connected component is one coupled channel.

While a model is traced, each activation has a tensor of labels beside it, which says for each element whose channel it
is, or 0 for nobody's. That tensor has size 1 along the axes on which it is constant.

An operation that moves elements moves their labels in the same way. One that computes an element from several joins
their labels, since removing one of those channels alone would change the others.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from evoprune.pruning.models.tensors import tensors_in

Axis = tuple[str, int]  # a stored tensor's name, and one of its axes
# Added to the labels of layers, so that they outrank those of vectors. A label's *number* is the label without it.
_OF_LAYERS = 1 << 29
FIXED = "they meet the model's input, or another tensor of fixed width"
_SYMMETRIC = ("mean", "sum", "var", "std", "var_mean", "std_mean", "linalg_vector_norm")


def compact(labels: Tensor) -> Tensor:
    """With size 1 along each axis on which they are constant."""
    for axis in sorted(range(labels.dim()), key=labels.stride):
        first = labels.narrow(axis, 0, min(1, labels.shape[axis]))
        if labels.shape[axis] > 1 and (not labels.stride(axis) or labels.equal(first.expand_as(labels))):
            labels = first
    return labels.clone()


def of_layers(labels: Tensor) -> bool:
    """As against those that stem from vectors alone, such as a bias or the frequencies of a rotary embedding."""
    return bool(labels.max() >= _OF_LAYERS)


def numbers(labels: Tensor) -> Tensor:
    return (labels.flatten() % _OF_LAYERS).long().cpu()


class Sought(Enum):
    """Some couplings can be changed, each in a trace of its own, so that what the plain rules find stays as it is."""

    EXACT = auto()  # units whose removal equals silencing them
    QUERIES = auto()  # the same, with query heads apart from the key-value heads that they share
    PIECES = auto()  # the same, with the channels at one place in every piece of a division as one unit
    SPANNED = auto()  # also channels that a norm spans, or that lie along a stored table such as a position embedding


@dataclass(frozen=True)
class Statistic:
    """One that is taken over channels and treats them all alike, as a norm's variance does."""

    numbers: Tensor
    shape: tuple[int, ...]  # of the tensor that it is taken of
    axis: int


class Labels:
    def __init__(self, device: torch.device, sought: Sought = Sought.EXACT) -> None:
        self.sought = sought
        self.statistics: list[Statistic] = []
        self.shares_heads = False  # whether some attention had more query heads than key-value heads
        self.spans: dict[Axis, slice] = {}  # of the numbers
        self.frozen: list[tuple[Tensor, str]] = []  # numbers that must stay, and why
        self.divisions: list[tuple[Tensor, str]] = []  # numbers that are divided or reordered, and by what
        self.count = 1  # of the numbers given out, with the 0 that is nobody's
        self._device = device
        self._edges = [torch.zeros(0, dtype=torch.long)]  # each as one integer, so that `unique` can drop repeats

    def along(self, axis: Axis, size: int, layer: bool = True) -> Tensor:
        """[size]: the labels of a stored tensor's axis."""
        if axis not in self.spans:
            self.spans[axis] = slice(self.count, self.count + size)
            self.count += size
        start = self.spans[axis].start + (_OF_LAYERS if layer else 0)
        return torch.arange(start, start + size, dtype=torch.int32, device=self._device)

    def join(self, first: Tensor, second: Tensor) -> Tensor:
        """Element by element, with broadcasting. Gives one label of each pair."""
        first, second = torch.broadcast_tensors(first, second)
        new = (first != second) & (first != 0) & (second != 0)
        self._edges.append((numbers(first[new]) * _OF_LAYERS + numbers(second[new])).unique())
        return compact(torch.maximum(first, second))

    def merge(self, labels: Tensor, axes: Iterable[int]) -> Tensor:
        """Join all that lie along these axes, which then have size 1."""
        varying = [axis for axis in axes if labels.dim() and labels.shape[axis] > 1]
        return self.join(labels, labels.amax(varying, keepdim=True)) if varying else labels

    def span(self, labels: Tensor, x: Tensor, axis: int) -> bool:
        """Whether the channels of `x` lie along that axis, and stay apart under a statistic that is taken along it."""
        if self.sought is not Sought.SPANNED or not of_layers(labels):
            return False
        # Labels may vary along other axes too, as where a class token stands before the patches.
        distinct = [
            len(labels.movedim(each, 0).reshape(size, -1)[:, -1].unique()) for each, size in enumerate(labels.shape)
        ]
        if distinct[axis] < max(2, *distinct):
            return False
        self.statistics.append(Statistic(numbers(labels.unique()), tuple(x.shape), axis))
        return True

    def apart(self, queries: Tensor, shared: Tensor) -> bool:
        """Whether these are query heads that stay apart from the fewer heads that they share."""
        if not (of_layers(queries) and of_layers(shared)) or len(queries.unique()) <= len(shared.unique()):
            return False
        self.shares_heads = True
        return self.sought is Sought.QUERIES

    def freeze(self, labels: Tensor, reason: str) -> None:
        found = numbers(labels.unique())
        self.frozen.append((found[found != 0], reason))

    def units(self) -> Tensor:
        """[count]: for each number, its connected component."""
        edges = torch.cat(self._edges).numpy()
        graph = coo_array((np.ones(len(edges)), np.divmod(edges, _OF_LAYERS)), (self.count, self.count))
        return torch.from_numpy(connected_components(graph, directed=False)[1]).long()


@dataclass(frozen=True)
class Step:
    """One call of an ATen operation."""

    func: Any
    given: dict[str, Any]  # its arguments, by the names and in the order of its schema
    result: Any
    labels: Labels
    labels_of: Callable[[Tensor], Tensor]

    @property
    def name(self) -> str:
        return self.func.overloadpacket.__name__.strip("_")

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in(self.given)

    @property
    def outputs(self) -> list[Tensor]:
        return tensors_in(self.result)

    def first(self) -> Tensor:
        return self.labels_of(self.tensors[0])

    def channels(self, x: Tensor) -> Tensor:
        """[channels]: the labels along the second axis."""
        labels = self.labels.merge(self.labels_of(x), [0, *range(2, x.dim())])
        return labels.flatten().expand(x.shape[1])


Rule = Callable[[Step], list[Tensor]]  # gives the labels of the first outputs


def as_channels(labels: Tensor, like: Tensor) -> Tensor:
    return labels.reshape(1, -1, *[1] * (like.dim() - 2))


def _combine(labels: Labels, first: Tensor, second: Tensor) -> Tensor:
    """Join two operands' labels. A vector that channels share, as heads do a rotary embedding, does not couple them."""
    rank = max(first.dim(), second.dim())
    first, second = (each[(None,) * (rank - each.dim())] for each in (first, second))
    for vector, other in ((first, second), (second, first)):
        shared = any(own < theirs for own, theirs in zip(vector.shape, other.shape, strict=True))
        if labels.sought is Sought.SPANNED and vector.shape[-1:] == other.shape[-1:] and vector.numel() > 1:
            shared = False  # A class token has labels of its own, so those of a position embedding seem shared.
        if shared and not of_layers(vector) and of_layers(other):
            return other
    return labels.join(first, second)


def _pointwise(step: Step) -> list[Tensor]:
    return [reduce(partial(_combine, step.labels), map(step.labels_of, step.tensors))]


def _copied(step: Step) -> list[Tensor]:
    if step.tensors[0]._base is not None and not step.first().all():
        raise ValueError("written into a view, the labels would not reach the tensor that it is part of")
    return _pointwise(step)


def _unlabelled(step: Step) -> list[Tensor]:
    """The operation takes only a shape or a dtype from its input."""
    return []


def _reshaped(step: Step) -> list[Tensor]:
    return [compact(step.first().expand(step.tensors[0].shape).reshape(step.result.shape))]


def _rearranged(step: Step) -> list[Tensor]:
    """The same operation, on the labels."""
    (name, data), *rest = step.given.items()
    whole = tree_map_only(Tensor, lambda each: step.labels_of(each).expand(each.shape), data)
    others = [0 if key == "value" else value for key, value in rest]  # Padding is nobody's channel.
    moved = step.func(whole, *others) if name in ("self", "tensors") else step.func(**{name: whole}, **dict(rest))
    return [compact(each) for each in tree_leaves(moved)]


def _along(step: Step) -> list[int]:
    axes, rank = step.given.get("dim"), step.tensors[0].dim()
    if isinstance(axes, int):
        axes = [axes]
    return [axis % max(rank, 1) for axis in axes or range(rank)]


def _mixed(step: Step) -> list[Tensor]:
    return [step.labels.merge(step.first(), _along(step))]


def _reduced(step: Step) -> list[Tensor]:
    axes = _along(step)
    if step.name in _SYMMETRIC and len(axes) == 1 and step.labels.span(step.first(), step.tensors[0], axes[0]):
        return [step.first().new_zeros(())] * len(step.outputs)
    (labels,) = _mixed(step)
    return [labels if step.given.get("keepdim") else labels.squeeze(_along(step))] * len(step.outputs)


def _gated(step: Step) -> list[Tensor]:
    """GLU multiplies one half of an axis by the sigmoid of the other."""
    halves = step.first().expand(step.tensors[0].shape).chunk(2, step.given.get("dim", -1))
    return [step.labels.join(*halves)]


def _spatial(step: Step) -> list[Tensor]:
    """Pooling, padding and resizing mix the last axes, as many as the name says: two for max_pool2d."""
    axes = int(re.findall(r"(\d)d", step.name)[0])
    return [step.labels.merge(step.first(), range(-axes, 0))] * len(step.outputs)


def _layer_norm(step: Step) -> list[Tensor]:
    if len(step.given["normalized_shape"]) == 1 and step.labels.span(step.first(), step.tensors[0], -1):
        return [reduce(step.labels.join, map(step.labels_of, step.tensors))]
    return [step.labels.merge(step.first(), range(-len(step.given["normalized_shape"]), 0))]


def _channel_norm(step: Step) -> list[Tensor]:
    x, *vectors = step.tensors
    channels = reduce(step.labels.join, map(step.labels_of, vectors), step.channels(x)).expand(x.shape[1])
    spanned = step.given.get("group") == 1 and step.labels.span(as_channels(channels, x), x, 1)
    if (
        "group" in step.given and not spanned
    ):  # GroupNorm's channels share their statistics, so only whole groups can go.
        step.labels.merge(channels.reshape(step.given["group"], -1), [1])
    return [compact(as_channels(channels, x))]


def _product(step: Step) -> list[Tensor]:
    """Of two activations. What is summed over goes together, which is how attention makes a head of its channels."""
    *added, left, right = map(step.labels_of, step.tensors)
    one_head = left.numel() == left.shape[-1] == right.shape[-2] == right.numel() and of_layers(right)
    if one_head and step.labels.span(left, step.tensors[-2], -1):  # as in the scores of a recurrent decoder
        step.labels.join(left, right.mT)
        left = right = left.new_zeros([1] * left.dim())
    left, right = step.labels.merge(left, [-1]), step.labels.merge(right, [-2])
    labels = left if step.labels.apart(left[..., :1, :], right[..., :1]) else _combine(step.labels, left, right)
    return [reduce(partial(_combine, step.labels), added, labels)]


def _attention(step: Step) -> list[Tensor]:
    count, heads = step.tensors[0].shape[-3], list[Tensor]()
    for tensor in step.tensors:  # query, key, value and perhaps a bias
        labels = step.labels.merge(step.labels_of(tensor), [-1, -2])
        if labels.dim() > 2 and 1 < labels.shape[-3] < count:  # Several query heads share each key-value head.
            labels = labels.repeat_interleave(count // labels.shape[-3], -3)
        if not heads or not step.labels.apart(heads[0], labels):
            heads.append(labels)
    return [reduce(step.labels.join, heads)]


_NAMED: dict[Rule, str] = {
    _pointwise: "clone to_copy detach alias bernoulli lift_fresh native_dropout hardswish hardtanh hardsigmoid "
    "prelu_kernel log_sigmoid_forward masked_fill leaky_relu elu celu gelu silu mish softplus threshold relu "
    "rrelu_with_noise",
    _copied: "copy",
    _reshaped: "view unsafe_view reshape_alias",
    _rearranged: "t transpose permute expand squeeze unsqueeze select slice split unsafe_split split_with_sizes unbind "
    "unsafe_split_with_sizes repeat flip roll unfold pixel_shuffle pixel_unshuffle channel_shuffle index index_select "
    "constant_pad_nd cat stack",
    _mixed: "softmax log_softmax safe_softmax cumsum",
    _reduced: "mean sum prod amax amin max min argmax argmin var std var_mean std_mean linalg_vector_norm logsumexp "
    "any all",
    _gated: "glu",
    _layer_norm: "native_layer_norm fused_rms_norm",
    _product: "mm bmm addmm baddbmm",
    _unlabelled: "zeros_like ones_like empty_like full_like rand_like randn_like new_zeros new_ones new_empty new_full "
    "nested_tensor_from_mask_left_aligned",
}
_RULES = {name: rule for rule, names in _NAMED.items() for name in names.split()}
_FAMILIES: dict[str, Rule] = {
    r"(pool|upsample|_pad)\w*\dd": _spatial,
    r"batch_norm|group_norm": _channel_norm,
    r"scaled_dot_product": _attention,
}


def rule_for(step: Step) -> Rule | None:
    if torch.Tag.pointwise in step.func.tags:
        return _pointwise
    if step.name in _RULES:
        return _RULES[step.name]
    return next((rule for pattern, rule in _FAMILIES.items() if re.search(pattern, step.name)), None)


def attends(step: Step) -> bool:
    return rule_for(step) in (_product, _attention)
