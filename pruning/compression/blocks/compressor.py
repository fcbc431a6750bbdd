"""The decisions of depth pruning: whether each block stays."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evoprune.pruning.compression.base import (
    CalibrationCall,
    Compressor,
    Decision,
    InspectedModel,
    Options,
    Refit,
    Rule,
    Source,
    to_stored,
)
from evoprune.pruning.compression.blocks.finding import Block, emptied, find_blocks
from evoprune.pruning.compression.blocks.latency import BlockLatency, time_blocks
from evoprune.pruning.compression.calibration import calibration_inputs
from evoprune.pruning.compression.cost import VALUES, CostModel
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.modes import unfused
from evoprune.pruning.models.outputs import forward
from evoprune.pruning.models.tensors import Attributes, tensors_in
from evoprune.pruning.models.weights import Weight, select_weights
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.tasks.scores import Array

_KEPT = "#blocks"  # stored beside a checkpoint's tensors: a mask over the decisions
_ROWS_SHARE = 0.2  # of those that refits get: means need far fewer


def plan_compressor(model: InspectedModel, structure: str) -> Compressor:
    weights, skipped = select_weights(model.spec, model.dense, model.module, model.inspection, model.spared, [])
    blocks, reasons = find_blocks(model, weights)
    removable = {name for block in blocks for name in block.tensors}
    for name in (weight.name for weight in weights if weight.name not in removable):
        skipped[name] = reasons.get(name, "it is in no residual branch")
    return BlockPruning(blocks, weights, skipped, model.module)


class BlockPruning(Compressor):
    """An option is 1 where the block stays. The layers outside the blocks are among its weights, to be distilled."""

    limit = "the layers outside the residual branches stay"
    keeps_statistics = True

    def __init__(self, blocks: list[Block], weights: list[Weight], skipped: dict[str, str], model: nn.Module) -> None:
        self._whole = {name: value for block in blocks for name, value in block.attributes_in(model).items()}
        self.weights, self.skipped, self._blocks = weights, skipped, blocks
        self._chosen = [block for block in blocks if not block.parts]
        names = [weight.name for weight in weights]
        self._covers = np.array([[name in block.tensors for name in names] for block in self._chosen])
        self.decisions = [
            Decision(block.name, 1, (0, 1), "block", tuple(name for name in names if name in block.tensors))
            for block in self._chosen
        ]

    @property
    def tensors(self) -> list[str]:
        own = [name for block in self._blocks for name in (*block.tensors, block.bias) if name]
        return list(dict.fromkeys([*own, *super().tensors]))

    def remaining(self, options: Options) -> Array:
        remaining = np.ones((len(self.weights), 3))
        remaining[self._covers[np.equal(options, 0)].any(0), VALUES] = 0
        return remaining

    def measure(self, state: State) -> Options:
        return tuple(state[_KEPT].int().tolist()) if _KEPT in state else (1,) * len(self.decisions)

    def apply(self, source: Source, options: Options, refit: Refit, wanted: Collection[str]) -> State:
        means, removed = self._statistics(source), self._removed(options)
        tensors = {name: source.tensor(name) for name in self.tensors} | {_KEPT: torch.tensor(options).bool()}
        for block in removed:
            if block.bias:
                # One that an earlier checkpoint removed has no statistics, and keeps what it has learnt since.
                bias = tensors[block.bias]
                unmeasured = torch.zeros_like(bias) if tensors[block.tensors[0]].numel() else bias
                tensors[block.bias] = to_stored(means.get(f"mean {block.name}", unmeasured), bias.dtype)
        return tensors | {name: emptied(tensors[name]) for block in removed for name in block.tensors}

    def dependencies(self, source: Source, options: Options) -> dict[str, Hashable]:
        removed = self._removed(options)
        return {name: block.name for block in removed for name in (*block.tensors, block.bias) if name}

    def calibration(self, plan: Plan) -> list[list[CalibrationCall]]:
        return [[self._record]]

    def rules(self, source: Source) -> dict[str, Rule]:
        """Each gives an order in which the blocks go."""
        recorded, count = self._statistics(source), len(self.decisions)
        influence = [float(recorded.get(f"influence {block.name}", 0)) for block in self._chosen]
        layers = self._layer_numbers()
        # Every other layer from the end, then every other one of those that are left: by the power of 2 in its number.
        spacing = [math.gcd(number, 1 << 20) - place / count for place, number in enumerate(layers)]
        orders = {"influence": influence, "first-blocks": range(0, -count, -1), "every-other-block": spacing}
        return {name: partial(_dropping, np.array(each, float)) for name, each in orders.items()}

    def expected_losses(self, source: Source) -> list[Array]:
        """It cannot tell them apart, so the search tries each block alone."""
        return [np.array([1.0, 0.0]) for _ in self.decisions]

    def attributes(self, tensors: State) -> Attributes:
        attributes = dict(self._whole)
        for block in self._removed(self.measure(tensors)):
            attributes |= block.attributes
        return attributes

    def time_layers(self, replica: Replica) -> dict[str, Any]:
        return time_blocks(self._blocks, replica)

    def latency_model(self, table: dict[str, Any], weights: list[Weight], later: CostModel) -> CostModel:
        return BlockLatency(table, self._blocks, weights, later)

    def _removed(self, options: Options) -> list[Block]:
        """With the layers whose branches have all gone, which come after those."""
        gone = {block.name for block, option in zip(self._chosen, options, strict=True) if not option}
        return [block for block in self._blocks if (set(block.parts) or {block.name}) <= gone]

    def _layer_numbers(self) -> list[int]:
        """For each decision. A layer's attention and its feed-forward branch have the same."""
        layer_of = {part: block.name for block in self._blocks for part in block.parts}
        layers = [layer_of.get(block.name, block.name) for block in self._chosen]
        return [list(dict.fromkeys(layers)).index(layer) for layer in layers]

    def _statistics(self, source: Source) -> State:
        return source.remembered("blocks", lambda: source.read("blocks"))

    def _record(self, source: Source, replica: Replica, deadline: Deadline) -> None:
        """The mean of what each branch adds, and its *influence*: the size of that beside the size of its input."""
        model, plan = replica.student.model, source.plan
        modules, inputs = dict(model.named_modules()), dict[str, Tensor]()
        seen = defaultdict[str, list[Tensor]](list)

        def began(block: Block, module: nn.Module, args: Any, kwargs: Any) -> None:
            inputs[block.name] = next(e for e in tensors_in([args, kwargs]) if e.is_floating_point()).float().clone()

        def ended(block: Block, module: nn.Module, args: Any, output: Any) -> None:
            x, added = inputs.pop(block.name), tensors_in(output)[0].float()
            if block.bias:
                seen[f"mean {block.name}"].append(added.movedim(block.axis, -1).flatten(0, -2).mean(0))
            if block.is_layer:
                added = added - x
            seen[f"influence {block.name}"].append(added.square().mean() / x.square().mean().clamp(min=1e-30))

        rows = max(int(_ROWS_SHARE * plan.statistics_rows), plan.gradient_batch_size)
        with unfused(model), ExitStack() as hooks:
            for block in self._chosen:
                if source.tensor(block.tensors[0]).numel():
                    first, last = (modules[list(block.forwards)[end]] for end in (0, -1))
                    hooks.enter_context(first.register_forward_pre_hook(partial(began, block), with_kwargs=True))
                    hooks.enter_context(last.register_forward_hook(partial(ended, block)))
            for x in calibration_inputs(replica, rows, plan.gradient_batch_size, deadline):
                forward(model, x)
        source.write("blocks", {key: torch.stack(each).mean(0) for key, each in seen.items()})


def _dropping(worth: Array, strength: float) -> Array:
    """The lowest in worth go first. The shares fall with it, so that the order holds when a point is rescaled."""
    ranks = worth.argsort(kind="stable").argsort()
    order = 0.1 * ((ranks + 1) / len(ranks) - 1)
    return np.where(ranks < strength * len(ranks), np.log(0.6), 0.0) + order
