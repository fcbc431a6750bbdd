"""A job's compressors as one: a recipe has the decisions of all, and each is applied to what the earlier ones left."""

import hashlib
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib import import_module
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from evoprune.pruning.compression.base import (
    CalibrationCall,
    Compressor,
    Decision,
    InspectedModel,
    Options,
    Recipe,
    Refit,
    Rule,
    Source,
)
from evoprune.pruning.compression.cost import CostModel, CountedCost
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.tensors import Attributes, fusing_attributes
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.memory import Cache, forgo_huge_pages, trim_heap
from evoprune.pruning.runtime.pool import Pool, Worker
from evoprune.pruning.runtime.replica import DeviceData, Replica, Student, Teacher
from evoprune.pruning.runtime.workload import Workload
from evoprune.pruning.spec.errors import SpecError, listing
from evoprune.pruning.spec.structures import structure_named
from evoprune.pruning.tasks.scores import Array

COST_DIGITS = 5  # of a recipe, so that a count of weights is a whole number
_LEAST_COST = 1e-4  # Without any of its blocks, a model may have no prunable weight left.
_GAINS = {"weights": "fewer prunable weights", "macs": "fewer prunable MACs", "latency": "faster by the table"}


@dataclass(frozen=True)
class Compression:
    compressors: tuple[Compressor, ...]
    minimized: str
    changes_shapes: bool
    fused: Attributes = field(default_factory=dict)  # the model's `fusing_attributes`
    latency_table: dict[str, Any] | None = None  # Until it is measured, MACs stand in for latency.

    @classmethod
    def plan(cls, model: InspectedModel, structures: list[str]) -> Self:
        """A structure that the model has nothing of is left out, as long as another is there."""
        planned = {}
        for structure in structures:
            folder = import_module(f"{__package__}.{structure_named(structure).folder}")
            planned[structure] = folder.plan_compressor(model, structure)
        useful = {structure: compressor for structure, compressor in planned.items() if compressor.decisions}
        if not useful:
            reasons = listing([f"{name} ({reason})" for name, reason in planned[structures[-1]].skipped.items()])
            other = "channels" if structures == ["blocks"] else "weights with minimize: weights"
            raise SpecError(
                f"There is nothing to prune under structure: {', '.join(structures)}: {reasons}. "
                f"Try structure: {other}, or check include."
            )
        changes_shapes = any(structure_named(structure).changes_shapes for structure in useful)
        return cls(tuple(useful.values()), model.spec.minimized, changes_shapes, fusing_attributes(model.module))

    @cached_property
    def decisions(self) -> list[Decision]:
        """A width and a density may both be named after one weight, so the later then has its unit in its name."""
        named: dict[str, Decision] = {}
        for decision in (decision for compressor in self.compressors for decision in compressor.decisions):
            name = f"{decision.name}#{decision.unit}" if decision.name in named else decision.name
            named[name] = replace(decision, name=name)
        return list(named.values())

    @cached_property
    def weights(self) -> list[Weight]:
        return list({weight.name: weight for each in self.compressors for weight in each.weights}.values())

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

    def cost(self, options: tuple[float, ...]) -> float:
        """An amount from a range need not be whole."""
        return max(self._cost_model(self._remaining(options)), _LEAST_COST)

    def macs_share(self, recipe: Recipe) -> float:
        """What the recipe leaves of the multiply-adds of all the layers that can change, whatever is minimised."""
        counted = CountedCost.of(self.weights, "macs")
        return counted(self._remaining(recipe.options)) / max(counted.dense.sum(), 1)

    def _remaining(self, options: tuple[float, ...]) -> Array:
        remaining = np.ones((len(self.weights), 3))
        for rows, (compressor, own) in zip(self._rows, self.split(options), strict=True):
            remaining[rows] *= compressor.remaining(own)
        return remaining

    def recipe(self, options: Options) -> Recipe:
        rates = tuple(decision.rate(option) for decision, option in zip(self.decisions, options, strict=True))
        return Recipe(options, rates, round(self.cost(options), COST_DIGITS))

    def measure(self, state: State) -> Recipe:
        """The recipe that a model with these tensors follows."""
        return self.recipe(tuple(option for compressor in self.compressors for option in compressor.measure(state)))

    @cached_property
    def dense_cost(self) -> float:
        return self.recipe(tuple(decision.options[-1] for decision in self.decisions)).cost

    def gain(self, cost: float) -> str:
        """What a recipe of that cost gains, in words."""
        factor = self.dense_cost / cost
        return f"{factor:.{1 if factor >= 3 else 2}f}x {_GAINS[self.minimized]}"

    def rules(self, source: Source) -> dict[str, Rule]:
        """Each compressor's own, which leave the decisions of the others alone. The last compressor's come first."""
        rules: dict[str, Rule] = {}
        for compressor, places in reversed(list(self.split(tuple(range(len(self.decisions)))))):
            for name, rule in compressor.rules(source).items() if compressor in self.calibrated_together else ():
                rules.setdefault(name, partial(_widened_rule, rule, list(places), len(self.decisions)))
        return rules

    def saliency_rule(self, source: Source) -> Rule | None:
        return self.compressors[0].saliency_rule(source) if len(self.compressors) == 1 else None

    def expected_losses(self, source: Source) -> list[Array] | None:
        """None unless every compressor can tell."""
        if self.calibrated_together != self.compressors:
            return None
        losses = [compressor.expected_losses(source) for compressor in self.compressors]
        return None if None in losses else [curve for each in losses for curve in each or ()]

    @cached_property
    def calibrated_together(self) -> tuple[Compressor, ...]:
        """Those that the statistics of one source serve. Later ones need theirs from what a recipe leaves."""
        changing = [index for index, each in enumerate(self.compressors) if not each.keeps_statistics]
        return self.compressors[: changing[0] + 1] if changing else self.compressors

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


def _constant(value: float, remaining: Array) -> float:
    return value


class Sources:
    """Makes the sources of one process, which share its caches."""

    def __init__(self, workload: Workload, scratch: Path, device: torch.device, warnings: list[str]) -> None:
        plan = workload.plan
        caches = Cache(plan.tensor_cache_bytes), Cache(plan.statistics_cache_bytes)
        self.dense = Source(None, workload.dense.state, {}, scratch, plan, device, warnings, *caches)
        self._last = self.dense

    def of(self, path: Path | None) -> Source:
        """The checkpoint in that file, or with None the dense model."""
        if path is None:
            return self.dense
        if self._last.path != path:
            self._last = self.derived(path, load_file(path))
        return self._last

    def derived(self, key: Hashable, changed: State) -> Source:
        """`key` must read the same in every process, since it names the folder."""
        name = key.stem if isinstance(key, Path) else hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return replace(self.dense, key=key, changed=changed, folder=self.dense.folder / name, facts={})


@dataclass(frozen=True)
class Member(Replica):
    """The state on one device: a replica, and what it takes to apply recipes to it."""

    compression: Compression
    sources: Sources

    def apply(self, source: Source, recipe: Recipe, refit: Refit) -> State:
        """Every tensor in which the recipe, applied to the source, differs from the dense model."""
        source, last, options, _ = self._before_last(source, recipe)
        return source.changed | last.apply(source, options, refit, last.tensors)

    def become(self, source: Source, recipe: Recipe) -> None:
        """Make the student that candidate, with the quick refit of the search."""
        source, last, options, dependencies = self._before_last(source, recipe)
        dependencies.append(last.dependencies(source, options))

        def tensors_for(stale: Collection[str]) -> State:
            return source.changed | last.apply(source, options, Refit(), stale)

        self.student.swap(lambda name: (source.key, *(each.get(name) for each in dependencies)), tensors_for)

    def release_search_memory(self) -> None:
        if self.workload.plan.trim_heap_every:
            self.sources.dense.tensor_cache.clear()
            self.student.forget_prefixes()
            trim_heap()

    def _before_last(
        self, source: Source, recipe: Recipe
    ) -> tuple[Source, Compressor, Options, list[dict[str, Hashable]]]:
        """What all compressors but the last leave, calibrated for that one, and what its key does not tell apart."""
        stages, dependencies = list(self.compression.split(recipe.options)), []
        for (compressor, options), (following, _) in pairwise(stages):
            apply = partial(compressor.apply, source, options, Refit("full"), compressor.tensors)
            if compressor.keeps_statistics:
                dependencies.append(compressor.dependencies(source, options))
                source = replace(source, changed=source.changed | apply())
                continue
            key = source.folder.relative_to(self.worker.scratch).name, options
            source = self.sources.derived(key, source.changed | source.cached_tensors(options, apply))
            for stage in _pending_calibration(source, [following]):
                for call in stage:
                    _calibrate(source, call, Deadline(), self)
        return source, *stages[-1], dependencies


@dataclass(frozen=True)
class MemberSetup:
    """What a pool sends to each device."""

    workload: Workload
    compression: Compression

    def start(self, worker: Worker) -> Member:
        workload, compression = self.workload, self.compression
        if workload.plan.trim_heap_every:
            forgo_huge_pages()
        data = DeviceData(workload, worker)
        teacher = Teacher(workload.dense.build(own=set()).to(worker.device), data)
        changing = [name for compressor in compression.compressors for name in compressor.tensors]
        changing += [*workload.vectors, *_batch_norm_statistics(teacher.model, workload.dense.state)]
        student = Student(teacher, dict.fromkeys(changing), compression.attributes)
        sources = Sources(workload, worker.scratch, worker.device, worker.warnings)
        return Member(worker, workload, data, teacher, student, compression, sources)

    def input_files(self) -> list[tuple[Path, list[Path]]]:
        return self.workload.input_files()


def calibrate(pool: Pool[Member], compression: Compression, source: Source, deadline: Deadline) -> None:
    """Have the devices record the statistics of the dense model or a checkpoint, unless they are there."""
    for stage in _pending_calibration(source, compression.calibrated_together):
        pool.run([partial(_calibrate_checkpoint, source.path, call, deadline) for call in stage])


def time_layers(member: Member) -> dict[str, Any]:
    return {key: each for kind in member.compression.compressors for key, each in kind.time_layers(member).items()}


def _pending_calibration(source: Source, compressors: Sequence[Compressor]) -> Iterator[list[CalibrationCall]]:
    done = source.folder / "calibrated"
    if not done.exists():
        for stages in zip_longest(*(each.calibration(source.plan) for each in reversed(compressors)), fillvalue=()):
            yield [call for stage in stages for call in stage]
        source.folder.mkdir(exist_ok=True)
        done.touch()


def _calibrate_checkpoint(path: Path | None, call: CalibrationCall, deadline: Deadline, member: Member) -> None:
    _calibrate(member.sources.of(path), call, deadline, member)


def _calibrate(source: Source, call: CalibrationCall, deadline: Deadline, member: Member) -> None:
    member.student.load(source.changed)
    call(source, member, deadline)


def _batch_norm_statistics(model: nn.Module, state: State) -> list[str]:
    """Retraining moves them."""
    norms = ((path, each) for path, each in model.named_modules() if isinstance(each, nn.modules.batchnorm._BatchNorm))
    return [name for path, norm in norms for name, _ in norm.named_buffers(path) if name in state]
