"""A job's compressors as one: a recipe has the decisions of all, and each is applied to what the earlier ones left.

Quantisation is no compressor, since it waits for the end of training. Its decisions come last in a recipe.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib import import_module
from typing import Any, Self

import numpy as np

from evoprune.pruning.compression.base import (
    Compressor,
    Decision,
    InspectedModel,
    NoPruning,
    Options,
    Recipe,
    Rule,
    Source,
)
from evoprune.pruning.compression.cost import BITS, VALUES, CodedSize, CostModel, CountedCost
from evoprune.pruning.compression.gains import GAINS, size_scale, times
from evoprune.pruning.compression.onnx_latency import OnnxLatency
from evoprune.pruning.compression.quantization.decisions import Quantization
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.tensors import Attributes, fusing_attributes
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.spec.errors import SpecError, listing
from evoprune.pruning.spec.quantities import FLOAT_BITS
from evoprune.pruning.spec.structures import structure_named
from evoprune.pruning.tasks.scores import Array

COST_DIGITS = 5  # of a recipe, so that a count of weights is a whole number
_LEAST_COST = 1e-4  # Without any of its blocks, a model may have no prunable weight left.


@dataclass(frozen=True)
class Compression:
    compressors: tuple[Compressor, ...]
    minimized: str
    changes_shapes: bool
    fused: Attributes = field(default_factory=dict)  # the model's `fusing_attributes`
    latency_table: dict[str, Any] | None = None  # Until it is measured, MACs stand in for latency.
    quantization: Quantization | None = None
    coded_size: CodedSize | None = None  # under minimize: bytes
    dense_size: dict[str, float] | None = None  # of the whole model. Without it, a gain counts only prunable layers.

    @classmethod
    def plan(cls, model: InspectedModel, structures: list[str]) -> Self:
        """A structure that the model has nothing of is left out, as long as another is there."""
        planned = {}
        for structure in structures:
            folder = import_module(f"{__package__}.{structure_named(structure).folder}")
            planned[structure] = folder.plan_compressor(model, structure)
        useful = {structure: compressor for structure, compressor in planned.items() if compressor.decisions}
        quantization = Quantization.plan(model) if model.spec.bit_options else None
        if not useful and not (quantization and quantization.decisions and model.spec.bits_change_the_cost):
            reasons = listing([f"{name} ({reason})" for name, reason in planned[structures[-1]].skipped.items()])
            other = "channels" if structures == ["blocks"] else "weights with minimize: weights"
            raise SpecError(
                f"There is nothing to prune under structure: {', '.join(structures)}: {reasons}. "
                f"Try structure: {other}, or check include."
            )
        changes_shapes = any(structure_named(structure).changes_shapes for structure in useful)
        compressors = tuple(useful.values())
        if not compressors and quantization:
            weights = [weight for weight in quantization.weights if weight.name not in model.spared]
            compressors = (NoPruning(weights or quantization.weights, planned[structures[-1]].skipped),)
        fused = fusing_attributes(model.module)
        compression = cls(compressors, model.spec.minimized, changes_shapes, fused, quantization=quantization)
        if model.spec.minimized != "bytes":
            return compression
        return replace(compression, coded_size=CodedSize.of(compression.layers, model.dense, bool(quantization)))

    @cached_property
    def decisions(self) -> list[Decision]:
        """A width and a density may both be named after one weight, so the later then has its unit in its name."""
        named: dict[str, Decision] = {}
        for decision in (decision for compressor in self.compressors for decision in compressor.decisions):
            name = f"{decision.name}#{decision.unit}" if decision.name in named else decision.name
            named[name] = replace(decision, name=name)
        return [*named.values(), *(self.quantization.decisions if self.quantization else ())]

    @cached_property
    def weights(self) -> list[Weight]:
        """Those that are pruned and trained."""
        return list({weight.name: weight for each in self.compressors for weight in each.weights}.values())

    @cached_property
    def layers(self) -> list[Weight]:
        """The weights, and after them those that are only quantised."""
        quantized = self.quantization.weights if self.quantization else []
        return list({weight.name: weight for weight in (*self.weights, *quantized)}.values())

    @property
    def skipped(self) -> dict[str, str]:
        """What the last compressor leaves alone, as it works on the smallest units. An earlier one may remove it."""
        return self.compressors[-1].skipped

    @property
    def prunes_gradually(self) -> bool:
        return len(self.compressors) == 1 and self.compressors[0].prunes_gradually

    def split(self, options: tuple[Any, ...]) -> Iterator[tuple[Compressor, Options]]:
        """Each compressor with its own part of the options."""
        start = 0
        for compressor in self.compressors:
            yield compressor, options[start : start + len(compressor.decisions)]
            start += len(compressor.decisions)

    def bits(self, options: tuple[Any, ...]) -> Options:
        """Quantisation's part of the options."""
        return options[sum(len(each.decisions) for each in self.compressors) :]

    def cost(self, options: tuple[float, ...]) -> float:
        """An amount from a range need not be whole."""
        return max(self._cost_model(self.remaining(options)), _LEAST_COST)

    def macs_share(self, recipe: Recipe) -> float:
        """What the recipe leaves of the multiply-adds of all the layers that can change, whatever is minimised."""
        counted = CountedCost.of(self.weights, "macs")
        remaining = self.remaining(recipe.options)[: len(self.weights)]
        remaining[:, VALUES] = remaining[:, VALUES] > 0  # Zeros are multiplied like any other weight.
        return counted(remaining) / max(counted.dense.sum(), 1)

    def remaining(self, options: tuple[float, ...]) -> Array:
        """[layers, 4], with the columns that cost.py names."""
        remaining = np.ones((len(self.layers), 4))
        bits = self.quantization.bits_by_weight(self.bits(options)) if self.quantization else {}
        remaining[:, BITS] = [bits.get(weight.name, FLOAT_BITS) for weight in self.layers]
        for rows, (compressor, own) in zip(self._rows, self.split(options), strict=True):
            remaining[rows, :BITS] *= compressor.remaining(own)
        return remaining

    def recipe(self, options: Options) -> Recipe:
        rates = tuple(decision.rate(option) for decision, option in zip(self.decisions, options, strict=True))
        return Recipe(options, rates, round(self.cost(options), COST_DIGITS))

    def measure(self, state: State) -> Recipe:
        """The recipe that a model with these tensors follows."""
        options = tuple(option for compressor in self.compressors for option in compressor.measure(state))
        return self.recipe(options + (self.quantization.measure(state) if self.quantization else ()))

    @cached_property
    def dense_cost(self) -> float:
        if self.coded_size:
            return self.coded_size.dense_bytes
        return self.recipe(tuple(decision.dense_option for decision in self.decisions)).cost

    def factor(self, cost: float, nonzero: int | None = None) -> float:
        """How many times less than the whole dense model it costs.

        A checkpoint gives its `nonzero` parameters, which are fewer than its cost says once dead units are cleared.
        """
        if self.dense_size is None:
            return self.dense_cost / cost
        if self.minimized == "weights" and nonzero is not None:
            return self.dense_size["parameters"] / max(nonzero, 1)
        whole, fixed = size_scale(self.minimized, self.dense_cost, self.dense_size)
        return whole / (fixed + cost)

    def gain(self, cost: float, nonzero: int | None = None) -> str:
        """That factor in words."""
        return f"{times(self.factor(cost, nonzero))} {GAINS[self.minimized]}"

    def rules(self, source: Source) -> dict[str, Rule]:
        """Each compressor's own, which leave the decisions of the others alone. The last compressor's come first."""
        rules: dict[str, Rule] = {}
        for compressor, places in reversed(list(self.split(tuple(range(len(self.decisions)))))):
            for name, rule in compressor.rules(source).items() if compressor in self.calibrated_together else ():
                rules.setdefault(name, partial(_widened_rule, rule, list(places), len(self.decisions)))
        return rules

    def saliency_rule(self, source: Source) -> Rule | None:
        first, *later = self.compressors
        rule = None if later else first.saliency_rule(source)
        return rule and partial(_widened_rule, rule, list(range(len(first.decisions))), len(self.decisions))

    def expected_losses(self, source: Source) -> list[Array] | None:
        """None unless every compressor can tell. There are none for the bits."""
        if self.calibrated_together != self.compressors:
            return None
        losses = [compressor.expected_losses(source) for compressor in self.compressors]
        return None if None in losses else [curve for each in losses for curve in each or ()]

    @cached_property
    def calibrated_together(self) -> tuple[Compressor, ...]:
        """Those that the statistics of one source serve. Later ones need theirs from what a recipe leaves."""
        changing = [index for index, each in enumerate(self.compressors) if not each.keeps_statistics]
        return self.compressors[: changing[0] + 1] if changing else self.compressors

    def can_continue(self, dense: State, changed: State) -> bool:
        """From an earlier release's checkpoint. Keys with a # are not the model's."""
        has_these_keys = all(name in dense or "#" in name for name in changed)
        return has_these_keys and all(each.can_continue(dense, changed) for each in self.compressors)

    def attributes(self, tensors: State) -> Attributes:
        """Where several change a module's `forward`, the first decides: what is removed is not narrowed."""
        attributes = dict(self._dense_attributes)
        for compressor in reversed(self.compressors):
            attributes |= {
                name: new for name, new in compressor.attributes(tensors).items() if new != self._dense_attributes[name]
            }
        replaced = [name for name, value in attributes.items() if isinstance(value, dict)]
        for name, value in self.fused.items():
            owner = name[: name.rfind(".") + 1]
            attributes[name] = 0 if any(each.startswith(owner) for each in replaced) else value
        return attributes

    @cached_property
    def _dense_attributes(self) -> Attributes:
        return {name: value for each in self.compressors for name, value in each.attributes({}).items()}

    @cached_property
    def _rows(self) -> list[Any]:
        """Where each compressor's layers stand among all."""
        rows = {weight.name: row for row, weight in enumerate(self.weights)}
        return [np.array([rows[weight.name] for weight in each.weights]) for each in self.compressors]

    @cached_property
    def _cost_model(self) -> CostModel:
        if self.coded_size:
            return self.coded_size
        if self.latency_table and self.latency_table.get("runtime") == "onnx":
            return OnnxLatency(self.latency_table, self.layers)
        return partial(_of_the_first, len(self.weights), self._pruning_cost())

    def _pruning_cost(self) -> CostModel:
        if self.latency_table:
            model: CostModel = partial(_constant, self.latency_table.get("dense_ms", 0.0))
            for compressor in reversed(self.compressors):
                model = compressor.latency_model(self.latency_table, self.weights, model)
            return model
        return CountedCost.of(self.weights, self.minimized)


def _widened_rule(rule: Rule, places: list[int], count: int, strength: float) -> Array:
    point = np.zeros(count)
    point[places] = rule(strength)
    return point


def _of_the_first(rows: int, model: CostModel, remaining: Array) -> float:
    return model(remaining[:rows, :BITS])


def _constant(value: float, remaining: Array) -> float:
    return value
