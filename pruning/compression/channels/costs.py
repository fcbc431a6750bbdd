"""What a model costs at given widths: in weights, in MACs, or in milliseconds by a table."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from evoprune.pruning.compression.channels.sets import ChannelSet
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.tasks.scores import Array


@dataclass(frozen=True)
class LayerTimes:
    sizes: tuple[list[int], list[int]]  # of the weight's first two axes, in rising order
    ms: list[list[float]]

    def at(self, first: float, second: float) -> float:
        place = float(np.interp(first, self.sizes[0], range(len(self.ms))))
        below, above = (np.interp(second, self.sizes[1], self.ms[int(row)]) for row in (place, np.ceil(place)))
        return float(below + (above - below) * (place % 1))


@dataclass(frozen=True)
class LatencyTable:
    """For one batch through the whole model."""

    layers: dict[str, LayerTimes]  # by weight
    unit_ms: list[float]  # by set: what each unit takes between the layers, in normalisation, pooling and attention
    fixed_ms: float

    @classmethod
    def from_json(cls, table: dict[str, Any]) -> Self:
        layers = {each["name"]: LayerTimes(tuple(each["sizes"]), each["ms"]) for each in table["layers"]}
        return cls(layers, [each["ms_per_unit"] for each in table["between_layers"]], table["fixed_ms"])

    def as_json(self, sets: list[str]) -> dict[str, Any]:
        between = [{"name": name, "ms_per_unit": ms} for name, ms in zip(sets, self.unit_ms, strict=True)]
        layers = [{"name": name} | asdict(times) for name, times in self.layers.items()]
        return {"layers": layers, "between_layers": between, "fixed_ms": self.fixed_ms}


@dataclass(frozen=True)
class Prices:
    weights: list[Weight]  # as in the dense model
    per_unit: Array  # [weights, 2, sets]: how many indices along either axis go with a unit
    whole: Array  # [weights, 2]: the sizes of those axes
    units: Array  # [sets]
    table: LatencyTable | None = None

    @classmethod
    def for_weights(cls, sets: Sequence[ChannelSet], weights: list[Weight]) -> Self:
        def count(each: ChannelSet, name: str, axis: int) -> int:
            return each.places[name, axis].shape[1] if (name, axis) in each.places else 0

        per_unit = np.array([[[count(each, w.name, axis) for each in sets] for axis in (0, 1)] for w in weights])
        return cls(weights, per_unit, np.array([w.shape[:2] for w in weights]), np.array([s.units for s in sets]))

    def of(self, minimized: str, keeps: Sequence[int]) -> float:
        """Until the table is measured, MACs stand in for latency."""
        sizes = self.whole - self.per_unit @ (self.units - keeps)
        if self.table is None:
            dense = [each.size if minimized == "weights" else each.macs for each in self.weights]
            return float((sizes / self.whole).prod(1) @ dense)
        tables = (self.table.layers.get(each.name) for each in self.weights)
        layers = sum(table.at(*size) for table, size in zip(tables, sizes, strict=True) if table)
        return float(self.table.fixed_ms + np.dot(self.table.unit_ms, keeps) + layers)
