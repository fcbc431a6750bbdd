"""The latency table of `runtime: onnx`, as a cost. export/onnx_timing.py measures it; docs/quantization.md has it."""

import math
from typing import Any

import numpy as np

from evoprune.pruning.compression.cost import BITS, VALUES
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.spec.quantities import FLOAT_BITS
from evoprune.pruning.tasks.scores import Array


class OnnxLatency:
    """Milliseconds, interpolated in the table."""

    def __init__(self, table: dict[str, Any], weights: list[Weight]) -> None:
        rows = {weight.name: row for row, weight in enumerate(weights)}
        self._fixed_ms, self._weights = table["fixed_ms"], weights
        self._layers = {rows[layer["name"]]: layer for layer in table["layers"]}  # in the order in which they run
        self._known: dict[tuple[int, float, float, bool], float] = {}

    def __call__(self, remaining: Array) -> float:
        total, after_int8, shares = self._fixed_ms, None, remaining.tolist()
        for row, layer in self._layers.items():
            if not shares[row][VALUES]:  # A layer of a block that was removed does not run.
                continue
            first, second = shares[row][:VALUES]
            key = row, first, second, shares[row][BITS] < FLOAT_BITS
            if key not in self._known:
                self._known[key] = self._interpolated(*key)
            total += self._known[key]
            # Convolutions in int8 and in float lay their inputs out differently, so a change between them takes time.
            if "conversion_ms" in layer:
                total += layer["conversion_ms"] * second * (after_int8 not in (None, key[-1]))
                after_int8 = key[-1]
        return float(total)

    def _interpolated(self, row: int, first: float, second: float, int8: bool) -> float:
        layer, weight = self._layers[row], self._weights[row]
        (firsts, seconds), ms = layer["sizes"], layer["int8_ms" if int8 else "ms"]
        place = float(np.interp(first * weight.shape[0], firsts, range(len(ms))))
        ends = math.floor(place), math.ceil(place)
        below, above = (np.interp(second * weight.shape[1], seconds, ms[end]) for end in ends)
        outputs = second if weight.layout.transposed else first
        return float(below + (above - below) * (place % 1) + outputs * layer["after_ms"])
