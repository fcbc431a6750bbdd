"""Sets of coupled channels. A *unit* is the least that can go: one channel, one neuron, a head or a group of heads."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from evoprune.pruning.compression.channels.labels import Axis
from evoprune.pruning.compression.channels.tracer import Tracer


@dataclass(frozen=True)
class ChannelSet:
    """Units that lie in the same tensors in the same way, so that any of them can go in place of any other."""

    places: dict[Axis, Tensor]  # [units, indices of one unit along that axis]
    producers: tuple[Axis, ...]
    consumers: tuple[Axis, ...]
    heads: bool

    @property
    def name(self) -> str:
        return self.producers[0][0]

    @property
    def units(self) -> int:
        return len(self.places[self.producers[0]])

    @property
    def channels_each(self) -> int:
        return min(self.places[axis].shape[1] for axis in (*self.producers, *self.consumers))

    @property
    def fewest(self) -> int:
        """An axis of size 1 would vanish in a model that squeezes."""
        return 1 if self.channels_each > 1 else 2

    def renumbered(self, kept: Tensor, masks: dict[Axis, Tensor]) -> Self:
        """The set in tensors that have been cut by `masks`, which leave it the units in the mask `kept`."""
        places = {axis: (masks[axis].cumsum(0) - 1)[each[kept]] for axis, each in self.places.items()}
        return replace(self, places=places)


def form_sets(tracer: Tracer) -> tuple[list[ChannelSet], dict[str, str]]:
    """The sets, and for each layer with outputs outside them, why those must stay."""
    labels, unit_of = tracer.labels, tracer.labels.units()
    along = {axis: unit_of[span] for axis, span in labels.spans.items()}
    why = torch.full((labels.count,), -1)
    for index, (frozen, _) in reversed(list(enumerate(labels.frozen))):
        why[unit_of[frozen]] = index
    whole = {
        name: labels.frozen[int(reasons[reasons >= 0].min())][1]
        for name, axis in tracer.producers
        if (reasons := why[along[name, axis]]).max() >= 0
    }
    attended = set(unit_of[torch.cat(tracer.attended)].tolist()) if tracer.attended else set()
    sets = []
    for units, axes in _alike(along, why < 0, [*tracer.producers, *along]):
        producers, consumers = (tuple(a for a in role if a in axes) for role in (tracer.producers, tracer.consumers))
        if producers and consumers and len(units) > 1:
            places = {axis: _places(along[axis], torch.tensor(units)) for axis in axes}
            sets.append(ChannelSet(places, producers, consumers, units[0] in attended))
        else:
            reason = "they can only go all at once, as where a LayerNorm or a lone key-value head mixes them"
            whole = {name: reason if len(units) == 1 else "no layer reads them" for name, _ in producers} | whole
    return sets, whole


def _alike(along: dict[Axis, Tensor], free: Tensor, order: list[Axis]) -> list[tuple[list[int], list[Axis]]]:
    """The free units, gathered by the axes that they lie on and how often."""
    found: dict[int, list[tuple[Axis, int]]] = defaultdict(list)
    for axis in dict.fromkeys(order):
        units, counts = along[axis][free[along[axis]]].unique(return_counts=True)
        for unit, count in zip(units.tolist(), counts.tolist(), strict=True):
            found[unit].append((axis, count))
    alike = defaultdict(list)
    for unit, signature in found.items():
        alike[tuple(signature)].append(unit)
    return [(sorted(units), [axis for axis, _ in signature]) for signature, units in alike.items()]


def _places(along: Tensor, units: Tensor) -> Tensor:
    indices = torch.isin(along, units).nonzero().flatten()
    return indices[along[indices].argsort(stable=True)].view(len(units), -1)
