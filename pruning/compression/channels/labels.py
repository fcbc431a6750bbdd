"""The dependency graph of a model's channels.

Its nodes are *labels*: one number for each index along an axis of a stored tensor, such as one row of a weight. An edge
*joins* two labels that can only be removed together, so each connected component is one coupled channel.

While a model is traced, each activation has a tensor of labels beside it, which says for each element whose channel it
is, or 0 for nobody's. That tensor has size 1 along the axes on which it is constant.
"""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

Axis = tuple[str, int]  # a stored tensor's name, and one of its axes
# Added to the labels of layers, so that they outrank those of vectors. A label's *number* is the label without it.
_OF_LAYERS = 1 << 29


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


class Labels:
    def __init__(self, device: torch.device) -> None:
        self.spans: dict[Axis, slice] = {}  # of the numbers
        self.frozen: list[tuple[Tensor, str]] = []  # numbers that must stay, and why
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

    def freeze(self, labels: Tensor, reason: str) -> None:
        found = numbers(labels.unique())
        self.frozen.append((found[found != 0], reason))

    def units(self) -> Tensor:
        """[count]: for each number, its connected component."""
        edges = torch.cat(self._edges).numpy()
        graph = coo_array((np.ones(len(edges)), np.divmod(edges, _OF_LAYERS)), (self.count, self.count))
        return torch.from_numpy(connected_components(graph, directed=False)[1]).long()
