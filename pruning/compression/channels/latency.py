"""The latency table: each layer timed at its possible widths, and what lies between the layers.

The table is JSON, as docs/speed.md describes it. Its times are for one batch through the whole model.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.compression.channels.finding import ChannelGraph
from evoprune.pruning.compression.channels.labels import Axis, Step, numbers
from evoprune.pruning.compression.channels.operations import Watcher
from evoprune.pruning.compression.channels.tracer import Tracer
from evoprune.pruning.compression.cost import VALUES
from evoprune.pruning.models.outputs import forward
from evoprune.pruning.models.recurrence import Cell, Recurrence
from evoprune.pruning.models.tensors import tensors_in
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.timing import latency_batch, milliseconds, sizes_to_time, using_threads
from evoprune.pruning.tasks.scores import Array

_MACS_PER_TABLE, _FEWEST_CELLS, _MOST_CELLS = 2e10, 6, 144  # about a second of timing for each distinct layer
_PASSES = 4  # The least time of all counts, since noise only adds.


class LatencyModel:
    """Milliseconds, interpolated in the table."""

    def __init__(self, table: dict[str, Any], graph: ChannelGraph, weights: list[Weight]) -> None:
        rows = {weight.name: row for row, weight in enumerate(weights)}
        self._fixed_ms, self._shapes = table["fixed_ms"], np.array([weight.shape[:2] for weight in weights])
        self._layers = {rows[layer["name"]]: layer for layer in table["layers"]}
        # Normalisation, pooling and attention shrink with the outputs of the layers that feed them.
        self._between_ms = np.zeros((len(weights), 2))
        for channels, between in zip(graph.sets, table["between_layers"], strict=True):
            producers = [(rows[name], axis) for name, axis in channels.producers if name in rows]
            for place in producers:
                self._between_ms[place] += between["ms_per_unit"] * channels.units / len(producers)

    def __call__(self, remaining: Array) -> float:
        runs = remaining[:, VALUES] > 0  # A layer of a block that was removed does not.
        shares = remaining[:, :VALUES]
        total, sizes = self._fixed_ms + (self._between_ms * shares)[runs].sum(), self._shapes * shares
        for row, layer in self._layers.items():
            if not runs[row]:
                continue
            (firsts, seconds), ms = layer["sizes"], layer["ms"]
            place = float(np.interp(sizes[row, 0], firsts, range(len(ms))))
            below, above = (np.interp(sizes[row, 1], seconds, ms[end]) for end in (math.floor(place), math.ceil(place)))
            total += below + (above - below) * (place % 1)
        return float(total)


def time_layers(graph: ChannelGraph, weights: list[Weight], replica: Replica) -> dict[str, Any]:
    model, device, plan = replica.teacher.model, replica.worker.device, replica.workload.plan
    x, timer = latency_batch(replica.data), _Timer(graph, weights, device, plan.latency_batch_size)
    tracer = Tracer(model, timer)
    with using_threads(plan.latency_threads):
        whole_ms = [milliseconds(partial(forward, model, x), device) for _ in range(_PASSES)]
        tracer.trace([x])

    owners = torch.full((tracer.labels.count,), len(graph.sets))  # The last stands for channels that are in no set.
    for index, each in enumerate(graph.sets):
        for axis, places in each.places.items():
            if axis in tracer.labels.spans:
                owners[tracer.labels.spans[axis].start + places] = index
    between_ms = np.zeros(len(graph.sets) + 1)
    for labels, ms in timer.between:
        between_ms += ms * owners[labels].bincount(minlength=len(between_ms)).numpy() / len(labels)
    shrinking_ms = between_ms[:-1].sum() + sum(ms[-1, -1] for ms in timer.layers.values())
    return {
        "layers": [{"name": name, "sizes": timer.sizes[name], "ms": ms.tolist()} for name, ms in timer.layers.items()],
        "between_layers": [
            {"name": each.name, "ms_per_unit": float(ms) / each.units}
            for each, ms in zip(graph.sets, between_ms, strict=False)
        ],
        "fixed_ms": float(max(statistics.median(whole_ms[1:]) - shrinking_ms, between_ms[-1])),
    }


class _Timer(Watcher):
    def __init__(self, graph: ChannelGraph, weights: list[Weight], device: torch.device, batch_size: int) -> None:
        self._graph, self._device, self._batch_size = graph, device, batch_size
        self._weights = {each.name: each for each in weights if each.macs}
        self._known: dict[str, Array] = {}  # Like layers are timed once.
        self.sizes: dict[str, tuple[list[int], list[int]]] = {}
        self.layers: dict[str, Array] = {}
        self.between: list[tuple[Tensor, float]] = []

    def step(self, step: Step, layer: str | None, labels: Tensor | None) -> None:
        if layer in self._weights and step.name != "embedding":
            weight = self._weights[layer]
            layout = [(v.shape, v.stride()) if isinstance(v, Tensor) else v for v in step.given.values()]
            self._time(weight, weight.macs, [step.name, layout], partial(_narrowed, step, weight.layout.transposed))
        elif labels is not None and not layer and not step.func.is_view and not _is_random(step):
            given = {k: v.clone() if step.func._schema.is_mutable and k == "self" else v for k, v in step.given.items()}
            self.between.append((numbers(labels), self._least([partial(step.func, **given)])[0]))

    def recurrence(self, recurrence: Recurrence, layer: str) -> None:
        """A whole stack stands under its first weight, whose axes give its hidden size and its input's."""
        if layer in self._weights:
            weight, tensors = self._weights[layer], tensors_in(recurrence.cells)
            macs = weight.macs * sum(each.numel() for each in tensors) / weight.size
            layout = [recurrence.kind, recurrence.x.shape, [each.shape for each in tensors]]
            self._time(weight, macs, layout, partial(_narrowed_recurrence, recurrence))

    def _least(self, calls: list[Callable[[], Any]]) -> Array:
        return np.min([[milliseconds(call, self._device) for call in calls] for _ in range(_PASSES)], axis=0)

    def _time(self, weight: Weight, macs: float, layout: Any, narrowed: Callable[..., Callable[[], Any]]) -> None:
        """Add one call to the weight's table. `narrowed` gives that call for other sizes of the weight's axes."""
        name = weight.name
        possible = [self._possible((name, axis), weight.shape[axis]) for axis in (0, 1)]
        cells = min(max(_MACS_PER_TABLE / (macs * self._batch_size), _FEWEST_CELLS), _MOST_CELLS)
        points = max(3, round(cells ** (1 / max(1, sum(len(each) > 1 for each in possible)))))
        first, second = self.sizes[name] = sizes_to_time(possible[0], points), sizes_to_time(possible[1], points)
        if (key := repr([layout, first, second])) not in self._known:
            calls = [narrowed(sizes) for sizes in product(first, second)]
            self._known[key] = self._least(calls).reshape(len(first), len(second))
        self.layers[name] = self.layers.get(name, 0) + self.share * self._known[key]

    def _possible(self, axis: Axis, size: int) -> list[int]:
        """With several sets along the axis, the sizes that they reach as they narrow one after another."""
        sizes = [size]
        for each, widths in zip(self._graph.sets, self._graph.widths, strict=True):
            if axis in each.places:
                step = each.places[axis].shape[1]
                if each.crosses:  # By now, only its fewest groups are left.
                    step = step * self._graph.widths[self._graph.sets.index(each.crosses)][0] // each.crosses.units
                sizes += [sizes[-1] - (each.units - width) * step for width in widths[-2::-1]]
        return sizes[::-1]


def _is_random(step: Step) -> bool:
    return torch.Tag.nondeterministic_seeded in step.func.tags and "attention" not in step.name


def _narrowed(step: Step, transposed: bool, sizes: tuple[int, int]) -> Callable[[], Any]:
    """The layer's call for a weight with these first two axes. Its tensors share the memory of the dense call's."""
    given = dict(step.given)
    if step.name == "convolution":
        weight, x = given["weight"], given["input"]
        given["groups"] = groups = 1 if given["groups"] == 1 else given["groups"] * sizes[0] // len(weight)
        inputs, outputs = (sizes[0], sizes[1] * groups) if given["transposed"] else (sizes[1] * groups, sizes[0])
        given |= {"weight": _part(weight, *sizes, *weight.shape[2:]), "input": _part(x, len(x), inputs, *x.shape[2:])}
        bias = "bias"
    else:
        inputs, outputs = sizes if transposed else sizes[::-1]
        x, bias = ("mat1", "self") if step.name == "addmm" else ("self", "")
        weight = _part(given["mat2"], *sizes)
        given |= {"mat2": weight if transposed else weight.T, x: _part(given[x], len(given[x]), inputs)}
    if given.get(bias) is not None:
        given[bias] = given[bias][..., :outputs]
    return partial(step.func, *given.values()) if len(given) <= 3 or bias == "bias" else partial(step.func, **given)


def _narrowed_recurrence(recurrence: Recurrence, sizes: tuple[int, int]) -> Callable[[], Any]:
    """The same for a recurrent call and its first weight. A projection narrows in step with the hidden size."""
    (rows, inputs), directions, cells = sizes, recurrence.directions, []
    widths = [max(1, each.shape[-1] * rows // len(recurrence.cells[0].w_ih)) for each in recurrence.start]
    for index, cell in enumerate(recurrence.cells):
        reads = inputs if index < directions else directions * widths[0]
        shapes = (rows, reads), (rows, widths[0]), (rows,), (rows,), (widths[0], widths[-1])
        parts: list[Any] = [each if each is None else _part(each, *to) for each, to in zip(cell, shapes, strict=True)]
        cells.append(Cell(*parts))
    start = [_part(each, *each.shape[:-1], width) for each, width in zip(recurrence.start, widths, strict=True)]
    return replace(recurrence, x=_part(recurrence.x, *recurrence.x.shape[:-1], inputs), start=start, cells=cells).run


def _part(tensor: Tensor, *shape: int) -> Tensor:
    memory = tensor.T if tensor.dim() == 2 and tensor.T.is_contiguous() else tensor
    return memory.flatten()[: math.prod(shape)].view(shape)
