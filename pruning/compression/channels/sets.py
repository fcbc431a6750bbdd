"""Sets of coupled channels, which Torch-Pruning calls dependency groups, and cutting them out of a model.

A *unit* is the least that can go: one channel, one neuron, a head or a group of heads, with all that is coupled to it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Self

import torch
from torch import Tensor

from evoprune.pruning.compression.channels.forwards import View
from evoprune.pruning.compression.channels.labels import Axis, Statistic, numbers
from evoprune.pruning.compression.channels.tracer import Tracer
from evoprune.pruning.models.checkpoints import State

ALL_AT_ONCE = "they can only go all at once, as where a softmax or a lone attention head mixes them"
Masks = dict[Axis, Tensor]  # true where an index stays


@dataclass(frozen=True, eq=False)
class ChannelSet:
    """Units that lie in the same tensors in the same way, so that any of them can go in place of any other."""

    places: dict[Axis, Tensor]  # [units, indices of one unit along that axis]; also of layers that run only in training
    producers: tuple[Axis, ...]  # the layers whose outputs they are, in eval mode
    consumers: tuple[Axis, ...]  # the layers that read them, in eval mode
    heads: bool  # whether the units are attention heads
    # Sets that must be equally wide, as the layers of one nn.LSTM must, are joined into one. Each still has its own
    # choice of units, so a mask over the joined set's units may have a row for each.
    joined: tuple["ChannelSet", ...] = ()
    queries: bool = False  # whether its parts are the query heads of each key-value head
    crosses: "ChannelSet | None" = None  # the set whose units are those whole groups, and so lie at the same indices
    norms: dict[str, Statistic] = field(default_factory=dict)  # the modules that take a statistic across the units
    views: tuple[tuple[View, int], ...] = ()  # that they pass through, each with their axis in its result
    divisions: dict[int, str] = field(default_factory=dict)  # the operations that divide or reorder them, by number

    @classmethod
    def joining(cls, sets: Sequence["ChannelSet"]) -> "ChannelSet":
        parts = tuple(part for each in sets for part in each.parts)
        if len(parts) == 1:
            return parts[0]
        axes = dict.fromkeys(axis for each in parts for axis in each.places)
        places = {axis: torch.cat([each.places[axis] for each in parts if axis in each.places], 1) for axis in axes}
        producers = tuple(dict.fromkeys(axis for each in parts for axis in each.producers))
        consumers = tuple(dict.fromkeys(axis for each in parts for axis in each.consumers))
        norms = {path: statistic for each in parts for path, statistic in each.norms.items()}
        views = tuple(dict.fromkeys(view for each in parts for view in each.views))
        divisions = {number: name for each in parts for number, name in each.divisions.items()}
        heads = all(each.heads for each in parts)
        return cls(places, producers, consumers, heads, parts, norms=norms, views=views, divisions=divisions)

    @property
    def parts(self) -> tuple["ChannelSet", ...]:
        return self.joined or (self,)

    @property
    def name(self) -> str:
        return self.producers[0][0]

    @property
    def units(self) -> int:
        return len(self.places[self.producers[0]])

    @property
    def channels_each(self) -> int:
        return min(part.places[axis].shape[1] for part in self.parts for axis in (*part.producers, *part.consumers))

    @property
    def fewest(self) -> int:
        """An axis of size 1 would vanish in a model that squeezes."""
        return 1 if self.channels_each > 1 else 2

    def by_part(self, kept: Tensor) -> Iterator[tuple["ChannelSet", Tensor]]:
        """Each part with its row of a mask over the units. A single row stands for all."""
        return zip(self.parts, kept.expand(len(self.parts), -1), strict=True)

    def overlaps(self, other: "ChannelSet") -> bool:
        shared = self.places.keys() & other.places.keys()
        return any(torch.isin(self.places[axis], other.places[axis]).any() for axis in shared)

    def may_be_counted_by(self, value: object) -> bool:
        """Whether an attribute or a setting with this value could count the units, or equal parts of them."""
        if type(value) is not int or value <= 0 or value % self.units:
            return False
        return any(indices.shape[1] % (value // self.units) == 0 for indices in self.places.values())

    def within(self, tensors: Collection[str]) -> Self:
        """The set as far as it lies in those tensors."""
        return replace(self, places={axis: each for axis, each in self.places.items() if axis[0] in tensors})

    def renumbered(self, kept: Tensor, masks: dict[Axis, Tensor]) -> Self:
        """The set in tensors that have been cut by `masks`, which leave it the units in the mask `kept`."""
        places = {}
        for axis, indices in self.places.items():
            own = indices[kept]  # A set that crosses this one may have taken some of them, or all.
            places[axis] = (masks[axis].cumsum(0) - 1)[own[masks[axis][own]]].view(len(own), -1)
        return replace(self, places=places)


def common_module(tensors: Iterable[str]) -> list[str]:
    """The parts of the path of the innermost module that holds all these tensors."""
    by_depth = zip(*(name.split(".")[:-1] for name in tensors), strict=False)
    return [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, by_depth)]


def form_sets(tracer: Tracer) -> tuple[list[ChannelSet], dict[str, str]]:
    """The sets, and for each layer with outputs outside them, why those must stay."""
    frozen, unit_of = tracer.labels.frozen, tracer.labels.units()
    along = {axis: unit_of[span] for axis, span in tracer.labels.spans.items()}  # the unit at each index
    first_freeze = torch.full((tracer.labels.count,), len(frozen))  # by unit; past the end if it is free
    for index in reversed(range(len(frozen))):
        first_freeze[unit_of[frozen[index][0]]] = index
    whole = {}
    for name, axis in tracer.producers:
        index = int(first_freeze[along[name, axis]].min())
        if index < len(frozen):
            whole[name] = frozen[index][1]

    attended = set(unit_of[torch.cat(tracer.attended)].tolist()) if tracer.attended else set()
    sets = []
    statistics = [(path, each, set(unit_of[each.numbers].tolist())) for path, each in tracer.statistics]
    views = _views_by_unit(tracer, unit_of)
    divisions: dict[int, dict[int, str]] = defaultdict(dict)  # by unit
    for number, (divided, operation) in enumerate(tracer.labels.divisions):
        for unit in unit_of[divided].unique().tolist():
            divisions[unit][number] = operation
    for units, axes in _alike(along, first_freeze == len(frozen), [*tracer.producers, *along]):
        producers = tuple(axis for axis in tracer.producers if axis in axes)
        consumers = tuple(axis for axis in tracer.consumers if axis in axes)
        if producers and consumers and len(units) > 1:
            places = {axis: _places(along[axis], torch.tensor(units)) for axis in axes}
            norms = {path: each for path, each, spanned in statistics if units[0] in spanned}
            heads = units[0] in attended and not norms
            found = ChannelSet(places, producers, consumers, heads, norms=norms, views=tuple(views[units[0]]))
            dividing = {number: name for unit in units for number, name in divisions[unit].items()}
            sets.append(found if heads else replace(found, divisions=dividing))
            continue
        reason = ALL_AT_ONCE
        for name, _ in producers:
            whole.setdefault(name, reason if len(units) == 1 else "no layer reads them")
    for axes in tracer.equally_wide:
        members = [each for each in sets if not each.places.keys().isdisjoint(axes)]
        complete = all(any(axis in each.places for each in members) for axis in axes)
        if complete and len({each.units for each in members}) == 1:
            sets[sets.index(members[0])] = ChannelSet.joining(members)
        elif members:
            reason = next((whole[name] for name, _ in axes if name in whole), "its units are read in different ways")
            for name, _ in (axis for each in members for axis in each.producers):
                whole.setdefault(name, f"a recurrent layer has one hidden size, and in a part of it {reason}")
        sets = [each for each in sets if each not in members or (complete and len(members) == 1)]
    return sets, whole


def query_sets(strict: Tracer, loose: Tracer, groups: Sequence[ChannelSet]) -> list[ChannelSet]:
    """Query heads that `loose` has kept apart, in one part for each unit of `strict`. Those may be cut as `groups`."""
    unit_of, found = strict.labels.units(), []
    for heads in (each for each in form_sets(loose)[0] if each.heads):
        axis = heads.producers[0]
        group_of = unit_of[strict.labels.spans[axis]][heads.places[axis][:, 0]]
        members = [group_of == group for group in group_of.unique()]
        if len(members) < heads.units and len({int(each.sum()) for each in members}) == 1:
            parts = [replace(heads, places={axis: at[own] for axis, at in heads.places.items()}) for own in members]
            crosses = next((each for each in groups if each.overlaps(heads)), None)
            found.append(replace(ChannelSet.joining(parts), queries=True, crosses=crosses))
    return found


def _views_by_unit(tracer: Tracer, unit_of: Tensor) -> dict[int, dict[tuple[View, int], None]]:
    """The views in whose result the units differ along one axis alone, and that axis."""
    views: dict[int, dict[tuple[View, int], None]] = defaultdict(dict)
    for view, labels in tracer.views:
        units = unit_of[numbers(labels)].view(labels.shape)
        axes = [axis for axis, size in enumerate(units.shape) if size > 1 and units.diff(dim=axis).any()]
        for unit in units.unique().tolist() if len(axes) == 1 else ():
            views[unit][view, axes[0]] = None
    return views


def _alike(along: dict[Axis, Tensor], free: Tensor, order: list[Axis]) -> list[tuple[list[int], list[Axis]]]:
    """The free units, gathered by the axes that they lie on and how often."""
    signatures: dict[int, list[tuple[Axis, int]]] = defaultdict(list)
    for axis in dict.fromkeys(order):
        units, counts = along[axis][free[along[axis]]].unique(return_counts=True)
        for unit, count in zip(units.tolist(), counts.tolist(), strict=True):
            signatures[unit].append((axis, count))
    alike = defaultdict(list)
    for unit, signature in signatures.items():
        alike[tuple(signature)].append(unit)
    return [(sorted(units), [axis for axis, _ in signature]) for signature, units in alike.items()]


def _places(along: Tensor, units: Tensor) -> Tensor:
    """[units, indices of one unit]"""
    indices = torch.isin(along, units).nonzero().flatten()
    return indices[along[indices].argsort(stable=True)].view(len(units), -1)


def removed_counts(sets: Sequence[ChannelSet], kept: Sequence[Tensor]) -> dict[Axis | ChannelSet, int]:
    """Of indices along each axis, and of each set's units. `kept` has a mask over each set's units."""
    removed: dict[Axis | ChannelSet, int] = defaultdict(int)
    for each, units in zip(sets, kept, strict=True):
        removed[each] = int((~units).sum()) * each.units // units.numel()
        # What went with a whole group is counted already.
        left, groups = (each.crosses.units - removed[each.crosses], each.crosses.units) if each.crosses else (1, 1)
        for axis, places in each.places.items():
            removed[axis] += removed[each] * places.shape[1] * left // groups
    return removed


def axis_masks(sets: Sequence[ChannelSet], kept: Sequence[Tensor], state: State) -> Masks:
    """`kept` has a mask over each set's units."""
    masks: Masks = {}
    for each, rows in zip(sets, kept, strict=True):
        for part, units in each.by_part(rows):
            for (name, axis), places in part.places.items():
                mask = masks.setdefault((name, axis), torch.ones(state[name].shape[axis], dtype=torch.bool))
                mask[places[~units]] = False
    return masks


def cut(state: State, masks: Masks) -> State:
    """The tensors that the masks name."""
    tensors: State = {}
    for (name, axis), mask in masks.items():
        tensor = tensors.get(name, state[name])
        tensors[name] = tensor if mask.all() else tensor.index_select(axis, mask.nonzero().flatten().to(tensor.device))
    return tensors
