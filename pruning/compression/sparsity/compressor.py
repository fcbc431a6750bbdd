"""The decisions of sparsity: how many weights each group keeps, or whether it takes an N:M pattern."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from functools import partial
from random import Random

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from evoprune.pruning.compression.base import (
    CalibrationCall,
    Compressor,
    Constraint,
    Decision,
    InspectedModel,
    Options,
    Refit,
    Rule,
    Source,
)
from evoprune.pruning.compression.calibration import dealt
from evoprune.pruning.compression.cost import VALUES
from evoprune.pruning.compression.sparsity.admm import Admm
from evoprune.pruning.compression.sparsity.layers import LayerPruner, method_for
from evoprune.pruning.compression.sparsity.methods import GradualMasks, Pattern
from evoprune.pruning.compression.sparsity.rules import brain_damage_rule, magnitude_rules
from evoprune.pruning.compression.sparsity.statistics import record_inputs, record_sensitivities
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.weights import Group, Weight, form_groups, select_weights
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.spec.structures import parse_pattern
from evoprune.pruning.tasks.scores import Array


def plan_compressor(model: InspectedModel, structure: str) -> Compressor:
    spec = model.spec
    weights, skipped = select_weights(spec, model.dense, model.module, model.inspection, model.spared, model.warnings)
    pattern = None if structure == "weights" else Pattern(*parse_pattern(structure))
    for weight in weights:
        if pattern and (reason := _unfit_for(pattern, weight)):
            skipped[weight.name] = reason
        elif not weight.price(spec.minimized):
            skipped[weight.name] = "it takes no multiplications, so minimize: macs gains nothing from it"
    weights = [weight for weight in weights if weight.name not in skipped]
    groups = form_groups(spec, weights, model.module, list(model.inspection.layouts)) if weights else []
    if pattern:
        return PatternSparsity(weights, groups, skipped, spec.minimized, pattern, model.dense.state)
    return UnstructuredSparsity(weights, groups, skipped, spec.minimized)


class UnstructuredSparsity(Compressor):
    """An option is how many of a group's weights stay non-zero. After channels were cut, it stands for that share."""

    limit = "each group keeps a weight"
    prunes_gradually = True

    def __init__(self, weights: list[Weight], groups: list[Group], skipped: dict[str, str], minimized: str) -> None:
        self.weights, self.skipped, self._groups, self._minimized = weights, skipped, groups, minimized
        self._group_of = np.zeros(len(weights), int)
        for index, group in enumerate(groups):
            self._group_of[list(group.members)] = index
        self._sizes = self._by_group([weight.size for weight in weights])
        nonzero = self._by_group([weight.nonzero for weight in weights])
        self.decisions = [
            # No layer is ever emptied.
            Decision(group.name, int(size), range(len(group.members), int(most) + 1), "weights", self._names(group))
            for group, size, most in zip(groups, self._sizes, nonzero, strict=True)
        ]

    def remaining(self, options: Options) -> Array:
        remaining = np.ones((len(self.weights), 3))
        remaining[:, VALUES] = (options / self._sizes)[self._group_of]
        return remaining

    def measure(self, state: State) -> Options:
        tensors = [state[weight.name] for weight in self.weights]
        nonzero = self._by_group([int(tensor.count_nonzero()) for tensor in tensors])
        density = nonzero / self._by_group([tensor.numel() for tensor in tensors])
        return tuple(round(count) for count in density * self._sizes)

    def apply(self, source: Source, options: Options, refit: Refit, wanted: Collection[str]) -> State:
        counts = {index: keep for index, keep in self._pruned(source, options).items() if self._name(index) in wanted}
        if refit.wanted == "search":
            return {self._name(index): self._pruner(source, index).for_search(keep) for index, keep in counts.items()}
        # Each recipe in an order of its own, so that devices which work side by side find each other's factorisations.
        order = Random(hash(options)).sample(list(counts), len(counts))
        tensors = {index: self._pruner(source, index).finished(counts[index], refit) for index in order}
        return {self._name(index): tensors[index] for index in counts}

    def dependencies(self, source: Source, options: Options) -> dict[str, Hashable]:
        return {self._name(index): keep for index, keep in self._pruned(source, options).items()}

    def calibration(self, plan: Plan) -> list[list[CalibrationCall]]:
        recorders = [record_inputs] if plan.calibrates else []
        if any(method_for(weight, plan, in_search=False) is Admm for weight in self.weights):
            recorders.append(record_sensitivities)
        parts = dealt(range(len(self.weights)), math.ceil(plan.calibration_calls / 2))
        return [[partial(record, self.weights, part) for record in recorders for part in parts]]

    def shared_work(self, source: Source, options: Options, refit: Refit) -> dict[Hashable, Callable[[Source], int]]:
        if not source.plan.calibrates:  # Then masking is quicker than reading a file.
            return {}
        return {
            # Sorted by these keys, the largest layers come first and the devices end at about the same time.
            (-self.weights[index].size, index, keep): partial(
                _share, self.weights[index], index, self._pattern(index), keep, refit
            )
            for index, keep in self._pruned(source, options).items()
            if refit.wanted != "search" or self._pruner(source, index).is_worth_keeping
        }

    def rules(self, source: Source) -> dict[str, Rule]:
        return magnitude_rules(self.weights, source, self._log_shares)

    def saliency_rule(self, source: Source) -> Rule | None:
        return brain_damage_rule(self.weights, source, self._log_shares, self._minimized)

    def gradual(self, source: Source, options: Options, parameters: Mapping[str, Tensor]) -> Constraint:
        counts = self._pruned(source, options)
        # A weight that loses no more values needs its mask too, or training would fill its zeros in.
        own = {index: parameters[each.name] for index, each in enumerate(self.weights) if each.name in parameters}
        return GradualMasks([*own.values()], [counts.get(i, int(each.count_nonzero())) for i, each in own.items()])

    def _pruned(self, source: Source, options: Options) -> dict[int, int]:
        """By index: how many values each weight keeps, of those that lose any."""
        nonzero = source.remembered("nonzero", lambda: [_nonzero(weight, source) for weight in self.weights])
        counts: dict[int, int] = {}
        for group, decision, option in zip(self._groups, self.decisions, options, strict=True):
            shares = self._shared_out(source, group, option / decision.size, [nonzero[i] for i in group.members])
            counts |= zip(group.members, shares, strict=True)
        return {index: counts[index] for index in sorted(counts) if counts[index] < nonzero[index]}

    def _shared_out(self, source: Source, group: Group, density: float, nonzero: list[int]) -> list[int]:
        tensors = [source.tensor(name) for name in self._names(group)]
        keep = min(max(round(density * sum(each.numel() for each in tensors)), len(tensors)), sum(nonzero))
        if len(tensors) == 1:
            return [keep]
        # The cost assumes one density, so one threshold may share them out only where all weights cost the same.
        if source.plan.calibrates or len({self.weights[i].price(self._minimized) for i in group.members}) > 1:
            return _at_one_density(np.array([each.numel() for each in tensors]), np.array(nonzero), keep)
        owners = source.remembered(("owners", group.name), lambda: _owners_by_magnitude(tensors))
        return np.bincount(owners[:keep], minlength=len(tensors)).tolist()

    def _pruner(self, source: Source, index: int) -> LayerPruner:
        return LayerPruner(source, self.weights[index], index, self._pattern(index))

    def _pattern(self, index: int) -> Pattern | None:
        return None

    def _name(self, index: int) -> str:
        return self.weights[index].name

    def _names(self, group: Group) -> tuple[str, ...]:
        return tuple(map(self._name, group.members))

    def _by_group(self, values: list[int] | list[float]) -> Array:
        return np.bincount(self._group_of, values, len(self._groups)).astype(np.float64)

    def _log_shares(self, counts: list[float]) -> Array:
        return np.log(self._by_group(counts) / self._sizes)


class PatternSparsity(UnstructuredSparsity):
    """A group either takes the pattern or stays as it is."""

    limit = "the pattern keeps the rest"
    prunes_gradually = False

    def __init__(
        self,
        weights: list[Weight],
        groups: list[Group],
        skipped: dict[str, str],
        minimized: str,
        pattern: Pattern,
        dense: State,
    ) -> None:
        super().__init__(weights, groups, skipped, minimized)
        self._patterns = [replace(pattern, kernel=math.prod(weight.shape[2:])) for weight in weights]
        masked = [self._masked(index, dense[weight.name]) for index, weight in enumerate(weights)]
        kept, self._lost = self._by_group([count for count, _ in masked]), self._by_group([lost for _, lost in masked])
        self.decisions = [
            replace(decision, options=sorted({int(count), decision.options[-1]}))
            for decision, count in zip(self.decisions, kept, strict=True)
        ]

    def rules(self, source: Source) -> dict[str, Rule]:
        """Groups take the pattern in the order of the squared norm that they lose, for the cost that they save."""
        prices = self._by_group([weight.size * weight.price(self._minimized) for weight in self.weights])
        low, high = (np.array([each.options[end] for each in self.decisions]) / self._sizes for end in (0, -1))
        ranks = (self._lost / np.maximum(prices * (high - low), 1e-9)).argsort().argsort()
        on_the_edge = np.log(low * high) / 2  # between each group's two options, so that its rank decides
        return {"magnitude": lambda _: on_the_edge + 0.01 * ranks / len(ranks)}

    def saliency_rule(self, source: Source) -> Rule | None:
        return None

    def expected_losses(self, source: Source) -> list[Array] | None:
        return [
            np.array([lost, 0.0][-len(each.options) :]) for lost, each in zip(self._lost, self.decisions, strict=True)
        ]

    def _shared_out(self, source: Source, group: Group, density: float, nonzero: list[int]) -> list[int]:
        decision = self.decisions[self._group_of[group.members[0]]]
        if round(density * decision.size) >= decision.options[-1]:
            return nonzero
        return source.remembered(
            ("pattern", group.name), lambda: [self._masked(i, source.tensor(self._name(i)))[0] for i in group.members]
        )

    def _pattern(self, index: int) -> Pattern:
        return self._patterns[index]

    def _masked(self, index: int, tensor: Tensor) -> tuple[int, float]:
        """By magnitude: how many values the pattern keeps, and the share of the squared norm that it loses."""
        squares = self.weights[index].layout.matrices(tensor).double().square()
        kept = self._patterns[index].mask(squares) & (squares > 0)
        return int(kept.sum()), float(squares[~kept].sum() / squares.sum())


def _unfit_for(pattern: Pattern, weight: Weight) -> str | None:
    name, inputs = f"{pattern.keep}:{pattern.block}", weight.shape[0 if weight.layout.transposed else 1]
    if not weight.layout.multiplies or weight.layout.embeds:
        return f"{name} applies to matrix products and convolutions, outside scripted code"
    if inputs % pattern.block:
        return f"{name} needs a number of inputs that {pattern.block} divides, not {inputs}"
    return None


def _share(weight: Weight, index: int, pattern: Pattern | None, keep: int, refit: Refit, source: Source) -> int:
    pruner = LayerPruner(source, weight, index, pattern)
    return pruner.share(keep) if refit.wanted == "search" else pruner.share_finished(keep, refit)


def _nonzero(weight: Weight, source: Source) -> int:
    return int(source.changed[weight.name].count_nonzero()) if weight.name in source.changed else weight.nonzero


def _at_one_density(sizes: Array, nonzero: Array, keep: int) -> list[int]:
    """Share `keep` among tensors at the same density, as far as the zeros that they already have allow."""
    low, high = 0.0, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if np.clip(sizes * middle, 1, nonzero).sum() > keep else (middle, high)
    exact = np.clip(sizes * high, 1, nonzero)
    counts = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: keep - counts.sum()]] += 1
    return counts.tolist()


def _owners_by_magnitude(tensors: list[Tensor]) -> NDArray[np.int32]:
    """Which tensor each of the pooled weights lies in, the largest first. Each tensor's own largest leads."""
    magnitudes = [tensor.flatten().float().abs().cpu().numpy() for tensor in tensors]
    for each in magnitudes:
        each[each.argmax()] = np.inf
    owners = np.repeat(np.arange(len(tensors), dtype=np.int32), [len(each) for each in magnitudes])
    return owners[np.argsort(-np.concatenate(magnitudes), kind="stable")]
