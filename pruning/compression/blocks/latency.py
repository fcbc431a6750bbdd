"""What each block takes in the dense model, and from that what a model takes without some of them."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from evoprune.pruning.compression.blocks.finding import Block
from evoprune.pruning.compression.cost import VALUES, CostModel
from evoprune.pruning.models.outputs import forward
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.timing import latency_batch, milliseconds, now_ms, using_threads
from evoprune.pruning.tasks.scores import Array

_PASSES = 5


def time_blocks(blocks: list[Block], replica: Replica) -> dict[str, Any]:
    """From the start of a block's first module to the end of its last, as a share of a plain pass."""
    model, device, x = replica.teacher.model, replica.worker.device, latency_batch(replica.data)
    modules, marks = dict(model.named_modules()), defaultdict[tuple[str, int], list[float]](list)

    def mark(key: tuple[str, int], *_: Any) -> None:
        marks[key].append(now_ms(device))

    with using_threads(replica.workload.plan.latency_threads):
        dense_ms = float(np.median([milliseconds(partial(forward, model, x), device) for _ in range(_PASSES)]))
        with ExitStack() as hooks:
            for block in blocks:
                first, last = (modules[list(block.forwards)[end]] for end in (0, -1))
                hooks.enter_context(first.register_forward_pre_hook(partial(mark, (block.name, 0))))
                hooks.enter_context(last.register_forward_hook(partial(mark, (block.name, 1))))
            watched_ms = np.array([milliseconds(partial(forward, model, x), device) for _ in range(_PASSES)])

    def block_ms(name: str) -> float:
        spans = np.subtract(marks[name, 1], marks[name, 0])
        return dense_ms * float(np.median(spans / watched_ms)) if len(spans) == _PASSES else 0.0

    return {"dense_ms": dense_ms, "blocks": [{"name": block.name, "ms": block_ms(block.name)} for block in blocks]}


class BlockLatency:
    """`later` knows what the layers of a removed block no longer take, or nothing. This takes off the rest."""

    def __init__(self, table: dict[str, Any], blocks: list[Block], weights: list[Weight], later: CostModel) -> None:
        self._later, whole = later, np.ones((len(weights), 3))
        self._covers = np.array([[weight.name in block.tensors for weight in weights] for block in blocks])
        self._rest_ms = np.zeros(len(blocks))
        for index, timed in enumerate(table["blocks"]):  # A layer comes after its branches, which then count already.
            without = whole.copy()
            without[self._covers[index], VALUES] = 0
            self._rest_ms[index] = max(timed["ms"] - (self(whole) - self(without)), 0)
        # Timings are noisy, and their errors must not add up to a model that takes no time at all.
        spare_ms = 0.9 * later(np.zeros_like(whole)) if "layers" in table else 0.99 * table["dense_ms"]
        self._rest_ms *= min(1, spare_ms / max(self._rest_ms.sum(), 1e-12))

    def __call__(self, remaining: Array) -> float:
        stays = self._covers @ (remaining[:, VALUES] > 0)
        return self._later(remaining) - float(self._rest_ms[~stays].sum())
