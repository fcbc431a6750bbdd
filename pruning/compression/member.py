"""The state on one device, which applies recipes to its student, and the calibration that it needs for that."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from evoprune.pruning.compression.base import (
    FINISHED,
    CalibrationCall,
    Compressor,
    Options,
    Recipe,
    Refit,
    Source,
)
from evoprune.pruning.compression.composition import Compression
from evoprune.pruning.compression.quantization.activations import InputRounding
from evoprune.pruning.compression.quantization.quantizer import Quantizer
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.named_devices import stop_watching, watch_for_devices
from evoprune.pruning.models.outputs import forward
from evoprune.pruning.runtime.batching import DeviceData
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.memory import Cache, forgo_huge_pages, trim_heap
from evoprune.pruning.runtime.placement import HOST
from evoprune.pruning.runtime.pool import Pool, Worker
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.runners import Student, Teacher
from evoprune.pruning.runtime.workload import Workload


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
        """Every tensor in which the recipe, applied to the source, differs from the dense model.

        The weights that are trained are still float: `Quantizer.finished` rounds them.
        """
        source, last, options, _ = self._before_last(source, recipe)
        return self.quantizer(recipe).before_training(source.changed | last.apply(source, options, refit, last.tensors))

    def quantizer(self, recipe: Recipe) -> Quantizer:
        compression = self.compression
        trained = {weight.name for weight in compression.weights}
        return Quantizer(compression.quantization, compression.bits(recipe.options), trained, self)

    def become(self, source: Source, recipe: Recipe) -> None:
        """Make the student that candidate, with the quick refit of the search."""
        source, last, options, dependencies = self._before_last(source, recipe)
        quantizer = self.quantizer(recipe)
        dependencies += [last.dependencies(source, options), dict(quantizer.bits)]

        def tensors_for(stale: Collection[str]) -> State:
            return quantizer.for_search(source.changed | last.apply(source, options, Refit(), stale), stale)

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
        teacher = Teacher(workload.dense.build(own=set()), data, is_resident=workload.plan.resident_models > 1)
        if _names_another_device(teacher):
            workload = data.workload = replace(workload, dense=replace(workload.dense, names_a_device=True))
        changing = [name for compressor in compression.compressors for name in compressor.tensors]
        changing += [weight.name for weight in compression.layers]
        vectors = [*workload.vectors, *_batch_norm_statistics(teacher.model, workload.dense.state)]
        is_resident = workload.plan.resident_models > 0
        student = Student(teacher, dict.fromkeys([*changing, *vectors]), compression.attributes, is_resident)
        owners = {name.rpartition(".")[0] for name in workload.vectors}  # What is excluded keeps its statistics too.
        floats = (name for name in vectors if workload.dense.state[name].is_floating_point())
        student.vectors = [name for name in floats if name.rpartition(".")[0] in owners]
        if compression.quantization and compression.quantization.in_onnx:
            student.on_change = InputRounding(student.model, compression.quantization).follow
        sources = Sources(workload, worker.scratch, worker.device, worker.warnings)
        member = Member(worker, workload, data, teacher, student, compression, sources)
        worker.make_room, worker.close = member.make_room, member.close
        return member

    def input_files(self) -> list[tuple[Path, list[Path]]]:
        return self.workload.input_files()


def calibrate(pool: Pool[Member], compression: Compression, source: Source, deadline: Deadline) -> None:
    """Have the devices record the statistics of the dense model or a checkpoint, unless they are there."""
    for stage in _pending_calibration(source, compression.calibrated_together):
        pool.run([partial(_calibrate_checkpoint, source.path, call, deadline) for call in stage])


@contextmanager
def sharing_refits(
    pool: Pool[Member], compression: Compression, source: Source, recipes: Sequence[Recipe], deadline: Deadline
) -> Iterator[None]:
    """Around building those recipes with a full refit. Where they would leave devices idle, all refit layers first."""
    first, *later = compression.compressors
    work: dict[Any, Callable[[Source], int]] = {}
    # Across machines, the layers would take longer to reach every device than to refit.
    if len(recipes) % len(pool.devices) and pool.is_local and not later:
        for recipe in recipes:
            work |= first.shared_work(source, recipe.options[: len(first.decisions)], Refit("full", deadline))
    pool.run([partial(on_source, source.path, work[key]) for key in sorted(work)])
    try:
        yield
    finally:
        for path in source.folder.glob(f"{FINISHED}*") if work else ():
            path.unlink()


def on_source(path: Path | None, call: Callable[[Source], int], member: Member) -> int:
    return call(member.sources.of(path))


def time_layers(member: Member) -> dict[str, Any]:
    with member.timing(member.teacher, must_be_whole=True):
        return {key: each for kind in member.compression.compressors for key, each in kind.time_layers(member).items()}


def _names_another_device(teacher: Teacher) -> bool:
    """Code that passed the check on the CPU may still make its tensors there, or on the first GPU."""
    dense, data = teacher.data.workload.dense, teacher.data
    if data.device == HOST or dense.by_keywords or dense.names_a_device:
        return False
    watch_for_devices(teacher.model)
    forward(teacher.model, data.batches("probe")[0].x[:2])
    return stop_watching(teacher.model)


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
