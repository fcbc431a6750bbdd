"""The decisions of channel pruning: how wide each group of coupled layers stays."""

import math
from collections.abc import Collection, Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.compression.base import (
    CalibrationCall,
    Compressor,
    Decision,
    InspectedModel,
    Options,
    Refit,
    Source,
    to_stored,
)
from evoprune.pruning.compression.calibration import dealt
from evoprune.pruning.compression.channels.attributes import attribute_values
from evoprune.pruning.compression.channels.consumers import (
    SHARDS,
    Surgeon,
    rank_units,
    read_statistics,
    record_consumers,
    refit_columns,
)
from evoprune.pruning.compression.channels.finding import ChannelGraph, find_channels
from evoprune.pruning.compression.channels.latency import LatencyModel, time_layers
from evoprune.pruning.compression.channels.norms import read_moments, record_norms
from evoprune.pruning.compression.channels.sets import (
    ChannelSet,
    Masks,
    axis_masks,
    cut,
    removed_counts,
)
from evoprune.pruning.compression.cost import VALUES, CostModel
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.tensors import Attributes
from evoprune.pruning.models.weights import Group, Weight
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.tasks.scores import Array

_KEPT = "#kept"  # stored beside a checkpoint's tensors: a mask over the dense model's units, set after set
_MANY_UNITS = 1024
_RANKING_CELLS = 2e7  # of the inverses that rank a residual stream: with their matrices, 320 MB


def plan_compressor(model: InspectedModel, structure: str) -> Compressor:
    return ChannelPruning(*find_channels(model))


class ChannelPruning(Compressor):
    """An option is how many channels or heads a group keeps. Its sets all keep about the same share."""

    limit = "each layer keeps some channels"

    def __init__(
        self, graph: ChannelGraph, weights: list[Weight], groups: list[Group], skipped: dict[str, str]
    ) -> None:
        self.graph, self.weights, self.skipped, self._groups = graph, weights, skipped, groups
        self._widths = [self._widths_by_option(group) for group in groups]
        self.decisions = [self._decision(group, list(each)) for group, each in zip(groups, self._widths, strict=True)]
        # [weights, 2, sets]: the share of each weight's first two axes that goes with one unit of each set
        self._shares = np.array([[self._unit_shares(weight, axis) for axis in (0, 1)] for weight in weights])
        self._sets_behind = {name: self._sets_in(name) for name in graph.tensors}
        for consumer in graph.consumers:
            if consumer.shift:
                self._sets_behind[consumer.shift[0]] += self._sets_in(consumer.name)

    @property
    def tensors(self) -> list[str]:
        return self.graph.tensors

    def remaining(self, options: Options) -> Array:
        remaining = np.ones((len(self.weights), 3))
        units = dict(zip(self.graph.sets, self._units(options), strict=True))
        # Query heads that went with their whole group are counted there.
        removed = [
            (each.units - count) * (units[each.crosses] / each.crosses.units if each.crosses else 1)
            for each, count in units.items()
        ]
        remaining[:, :VALUES] -= self._shares @ np.array(removed)
        return remaining

    def measure(self, state: State) -> Options:
        units = [int(mask[0].sum()) for mask in self._kept_units(state)]
        return tuple(self._option(group, [units[index] for index in group.members]) for group in self._groups)

    def apply(self, source: Source, options: Options, refit: Refit, wanted: Collection[str]) -> State:
        """Each consumer is refitted by itself, on the source's statistics."""
        ranks = [torch.atleast_2d(self._ranking(source, index)["ranks"]) for index in range(len(self.graph.sets))]
        kept = [each < count for each, count in zip(ranks, self._units(options), strict=True)]
        # The tensors of a block that was removed are empty, and stay so.
        tensors = {name: source.tensor(name) for name in self.tensors if source.tensor(name).numel()}
        parts = [part.within(tensors) for each in self._parts(source) for part in each]
        masks = axis_masks(parts, [row for rows in kept for row in rows], tensors)
        for norm in self.graph.norms:
            mask, moments = masks.get(norm.gain), read_moments(source).get(norm.path)
            if mask is not None and moments is not None and not mask.all():
                tensors |= norm.corrected(tensors, mask, moments)
        for index, consumer in enumerate(self.graph.consumers):
            mask = masks.get(consumer.axis)
            if mask is None or mask.all():
                continue
            key = index, mask.numpy().tobytes()
            if refitted := source.cached_tensors(key, partial(self._refitted, source, index, mask)):
                tensors[consumer.name], missing = refitted
                del masks[consumer.axis]  # The refit has cut that axis.
                if consumer.shift:
                    name, sign = consumer.shift
                    tensors[name] = to_stored(tensors[name].to(missing) + sign * missing, tensors[name].dtype)
        before = torch.cat([each.flatten() for each in self._kept_units(source.changed)])
        after = before.masked_scatter(before, torch.cat([each.flatten() for each in kept]))
        return tensors | cut(tensors, masks) | {_KEPT: after}

    def dependencies(self, source: Source, options: Options) -> dict[str, Hashable]:
        units = self._units(options)
        return {name: tuple(units[index] for index in sets) for name, sets in self._sets_behind.items()}

    def calibration(self, plan: Plan) -> list[list[CalibrationCall]]:
        shards = range(SHARDS) if plan.calibrates else []
        parts = dealt(range(len(self.graph.consumers)), math.ceil(plan.calibration_calls / SHARDS))
        recordings: list[CalibrationCall] = [
            partial(record_consumers, self.graph.consumers, part, shard) for part in parts for shard in shards
        ]
        if recordings and self.graph.norms:
            recordings.append(partial(record_norms, self.graph.norms))
        return [
            recordings,
            [partial(self._rank, index) for index in range(len(self.graph.sets))],
        ]

    def expected_losses(self, source: Source) -> list[Array]:
        by_width = [self._ranking(source, index)["losses"].numpy() for index in range(len(self.graph.sets))]

        def loss(group: Group, units: tuple[int, ...]) -> float:
            # A checkpoint has no more units than it has kept, so wider options lose nothing.
            return sum(
                by_width[index].take(count, mode="clip") for index, count in zip(group.members, units, strict=True)
            )

        pairs = zip(self._groups, self._widths, strict=True)
        return [np.array([loss(group, units) for units in widths.values()]) for group, widths in pairs]

    def can_continue(self, dense: State, changed: State) -> bool:
        """Its mask does not name the sets. Read as theirs, it must give every tensor the shape that it has."""
        if len(changed.get(_KEPT, ())) > sum(len(each.parts) * each.units for each in self.graph.sets):
            return False
        kept = self._kept_units(changed)
        if any(len(rows.sum(1).unique()) > 1 for rows in kept):  # The parts of a set must be equally wide.
            return False
        for group, widths in zip(self._groups, self._widths, strict=True):  # A group's sets must have one rate.
            if tuple(int(kept[index][0].sum()) for index in group.members) not in widths.values():
                return False
        shapes = {name: list(tensor.shape) for name, tensor in dense.items()}
        for (name, axis), mask in axis_masks(self.graph.sets, kept, dense).items():
            shapes[name][axis] = int(mask.sum())
        return all(list(changed.get(name, dense[name]).shape) == shape for name, shape in shapes.items())

    def attributes(self, tensors: State) -> Attributes:
        return self.graph.adjustments.values(self._kept_units(tensors))

    def config_settings(self, tensors: State) -> dict[str, int]:
        return attribute_values(self.graph.settings, removed_counts(self.graph.sets, self._kept_units(tensors)))

    def kept_indices(self, dense: State, changed: State) -> Masks:
        """Zeros cannot stand in for channels that a norm spans, so their masks are under no name that is padded."""
        spanned = {axis for each in self.graph.sets if each.norms for axis in each.places}
        masks = axis_masks(self.graph.sets, self._kept_units(changed), dense)
        plain = {axis: mask for axis, mask in masks.items() if axis not in spanned}
        return plain | {(f"{name}#spanned", axis): masks[name, axis] for name, axis in sorted(spanned)}

    def time_layers(self, replica: Replica) -> dict[str, Any]:
        return time_layers(self.graph, self.weights, replica)

    def latency_model(self, table: dict[str, Any], weights: list[Weight], later: CostModel) -> CostModel:
        return LatencyModel(table, self.graph, weights)

    def _widths_by_option(self, group: Group) -> dict[int, tuple[int, ...]]:
        """Each allowed width of each of its sets, with the others as near to the same share as they can get."""
        widths = [np.array(self.graph.widths[index]) for index in group.members]
        log_shares = [np.log(each / each[-1]) for each in widths]
        choices = {
            tuple(int(each[np.abs(own - share).argmin()]) for each, own in zip(widths, log_shares, strict=True))
            for share in np.concatenate(log_shares)
        }
        return {self._option(group, units): units for units in sorted(choices)}

    def _option(self, group: Group, units: Collection[int]) -> int:
        sets = [self.graph.sets[index] for index in group.members]
        if all(each.heads for each in sets):
            return sum(units)
        return sum(count * each.channels_each for count, each in zip(units, sets, strict=True))

    def _decision(self, group: Group, options: list[int]) -> Decision:
        sets = [self.graph.sets[index] for index in group.members]
        names = dict.fromkeys(name for each in sets for name, _ in (*each.producers, *each.consumers))
        unit = "heads" if all(each.heads for each in sets) else "channels"
        return Decision(group.name, options[-1], options, unit, tuple(names))

    def _units(self, options: Options) -> list[int]:
        """How many each set keeps."""
        units = [0] * len(self.graph.sets)
        for group, widths, option in zip(self._groups, self._widths, options, strict=True):
            for index, count in zip(group.members, widths[option], strict=True):
                units[index] = count
        return units

    def _unit_shares(self, weight: Weight, axis: int) -> list[float]:
        places = (each.places.get((weight.name, axis)) for each in self.graph.sets)
        return [0.0 if each is None else each.shape[1] / weight.shape[axis] for each in places]

    def _sets_in(self, tensor: str) -> list[int]:
        return [index for index, each in enumerate(self.graph.sets) if any(name == tensor for name, _ in each.places)]

    def _kept_units(self, tensors: State) -> list[Tensor]:
        """[parts, units] for each set. The first release's masks end before the sets that it did not find."""
        sizes = [len(each.parts) * each.units for each in self.graph.sets]
        stored = tensors.get(_KEPT, torch.ones(0, dtype=torch.bool))
        mask = torch.cat([stored, stored.new_ones(sum(sizes) - len(stored))])
        return [flat.view(len(each.parts), -1) for each, flat in zip(self.graph.sets, mask.split(sizes), strict=True)]

    def _parts(self, source: Source) -> list[list[ChannelSet]]:
        """Of each set, with the indices that they have in the source's tensors, which may have been cut before."""

        def renumbered() -> list[list[ChannelSet]]:
            kept = self._kept_units(source.changed)
            masks = axis_masks(self.graph.sets, kept, source.dense)
            return [
                [part.renumbered(units, masks) for part, units in zip(each.parts, rows, strict=True)]
                for each, rows in zip(self.graph.sets, kept, strict=True)
            ]

        return source.remembered("channel sets", renumbered)

    def _matrix(self, source: Source, index: int) -> Tensor:
        consumer = self.graph.consumers[index]
        return consumer.matrix(source.tensor(consumer.name).to(source.device, torch.float32))

    def _rank(self, index: int, source: Source, replica: Replica, deadline: Deadline) -> None:
        ranks, losses = zip(*(self._rank_part(part, source) for part in self._parts(source)[index]), strict=True)
        source.write(f"ranking-{index}", {"ranks": torch.stack(ranks), "losses": torch.stack(losses).sum(0)})

    def _rank_part(self, channels: ChannelSet, source: Source) -> tuple[Tensor, Tensor]:
        readers = [
            (place, consumer)
            for place, consumer in enumerate(self.graph.consumers)
            if consumer.axis in channels.consumers
            if source.tensor(consumer.name).numel() and channels.places[consumer.axis].numel()
        ]
        if not readers:
            return torch.arange(channels.units), torch.zeros(channels.units + 1, dtype=torch.float64)
        # Every block reads a residual stream, so in a large model an even sample of them stands for all.
        most = max(5, int(_RANKING_CELLS / channels.units**2)) if channels.norms else len(readers)
        chosen = np.linspace(len(readers) - 1, 0, min(most, len(readers))).round().astype(int)[::-1]
        surgeons = []
        for place, consumer in (readers[each] for each in chosen):
            columns = consumer.columns(channels.places[consumer.axis])
            surgeons.append(Surgeon(self._matrix(source, place), columns, read_statistics(source, consumer, place)))
        ranks, losses = rank_units(
            surgeons, channels.units, quickly=bool(channels.norms) or channels.units > _MANY_UNITS
        )
        return ranks, losses * (len(readers) / len(chosen))

    def _ranking(self, source: Source, index: int) -> State:
        name = f"ranking-{index}"
        return source.remembered(name, lambda: source.read(name))

    def _refitted(self, source: Source, index: int, mask: Tensor) -> tuple[Tensor, Tensor] | None:
        """That consumer's weight with only the inputs in the mask, and the constant that each output then lacks."""
        consumer = self.graph.consumers[index]
        statistics = read_statistics(source, consumer, index)
        if statistics is None:
            return None
        before, matrix = source.tensor(consumer.name), self._matrix(source, index)
        kept = torch.zeros(matrix.shape[1], dtype=torch.bool).index_fill_(0, consumer.columns(mask.nonzero()[:, 0]), 1)
        matrix, missing = refit_columns(matrix, kept.to(source.device), statistics)
        weight = to_stored(consumer.stored(matrix, before), before.dtype)
        if not weight.isfinite().all():
            source.warnings.append(f"{consumer.name}: its refit overflowed {before.dtype}, so it was only cut.")
            return None
        return weight, missing.view(-1, consumer.taps).sum(1).cpu()
