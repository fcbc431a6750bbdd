"""One device's copy of a job: its batches, the dense model (the teacher) and the model that is changed (the student).

A replica lives for the whole job, and nothing that it returns depends on what it did before.
"""

import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from evoprune.pruning.data.examples import Batches
from evoprune.pruning.data.text import StatefulRunner
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.outputs import ModelInput, Outputs, concatenated, forward_in_parts, tensor_at
from evoprune.pruning.models.precision import channels_last, in_bfloat16, native_products
from evoprune.pruning.models.standalone import set_attributes
from evoprune.pruning.models.tensors import Attributes
from evoprune.pruning.runtime.memory import tensor_bytes, trim_heap
from evoprune.pruning.runtime.pool import Worker
from evoprune.pruning.runtime.prefixes import PrefixCache
from evoprune.pruning.runtime.workload import Split, Workload
from evoprune.pruning.tasks.divergences import Target

T = TypeVar("T")
_HEARTBEAT_SECONDS = 5.0


class DeviceData:
    """Each split's batches, moved to the device when first needed and kept there as far as there is room."""

    def __init__(self, workload: Workload, worker: Worker) -> None:
        self.workload, self.worker = workload, worker
        self._batches: dict[Split, Batches] = {}
        self._batches_done, self._heartbeat_at = 0, time.monotonic()

    def batches(self, split: Split) -> Batches:
        if split not in self._batches:
            plan = self.workload.plan
            batch_size = plan.gradient_batch_size if split == "calibration" else plan.batch_size
            if split in ("holdout", *self.workload.reported_splits):
                batch_size = plan.held_out_batch_size
            self._batches[split] = self.workload.splits[split].batches(batch_size, self.worker.device)
        return self._batches[split]

    def between_batches(self) -> None:
        """Housekeeping during a long pass."""
        if time.monotonic() - self._heartbeat_at > _HEARTBEAT_SECONDS:
            self._heartbeat_at = time.monotonic()
            self.worker.heartbeat()
        self._batches_done += 1
        period = self.workload.plan.trim_heap_every
        if period and self._batches_done % period == 0:
            trim_heap()


class Runner:
    """Runs a model over splits, each time from the same buffers and random state."""

    def __init__(self, model: nn.Module, data: DeviceData) -> None:
        self.model, self.data = model, data
        self._buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def keep_buffers(self, names: Collection[str]) -> None:
        """Later passes start from those buffers as they are now."""
        self._buffers |= {name: buffer.clone() for name, buffer in self.model.named_buffers() if name in names}

    def outputs(self, split: Split, fast: bool = False) -> Iterator[Outputs]:
        """Batch by batch. If `fast`, and on splits that only steer the job, rounding may differ from a plain pass."""
        forward = self.forward_for(split, fast)
        self.reset()
        for index, batch in enumerate(self.data.batches(split)):
            self._seed(index)
            with self._around_batch(split, index):
                outputs = forward(batch.x)
            yield outputs

    def forward_for(self, split: Split, fast: bool = False) -> Callable[[ModelInput], Outputs]:
        """The function to call on that split's batches, in their order."""
        workload, model = self.data.workload, self.model
        run = partial(forward_in_parts, others=workload.divergence.axes, warnings=self.data.worker.warnings)
        stateful = self._stateful(split)
        reorders = workload.plan.channels_last and (fast or split in ("probe", "calibration", "train"))

        def forward(x: ModelInput) -> Outputs:
            with native_products(model), channels_last(reorders):
                if stateful is None:
                    return run(model, x)
                if split == "train":  # There each row of a batch reads on in a stretch of text of its own.
                    return stateful.step(x, run)
                return concatenated(stateful.step(x[row : row + 1], run) for row in range(len(x)))

        return forward

    def reset(self) -> None:
        """Undo what earlier passes left in buffers or in the random state, for models that use those in eval mode."""
        for name, buffer in list(self.model.named_buffers()):
            if name in self._buffers and buffer.shape == self._buffers[name].shape:
                set_attributes(self.model, {name: self._buffers[name].clone()})
        self._seed(0)

    def _seed(self, batch: int) -> None:
        """A model that samples must draw the same numbers for a batch as the dense one that it is compared with."""
        seed, device = self.data.workload.seed + batch, self.data.worker.device
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)

    def _stateful(self, split: Split) -> StatefulRunner | None:
        """For a recurrent model, which keeps its state from one window of running text to the next."""
        examples = self.data.workload.splits[split]
        if not examples.running:
            return None
        stateful = StatefulRunner(self.model, examples)
        return stateful if stateful.has_state else None

    def _around_batch(self, split: Split, index: int) -> AbstractContextManager[None]:
        return nullcontext()


class Teacher(Runner):
    """The dense model. What it gives for a split's first batches is kept, as far as there is room."""

    def __init__(self, model: nn.Module, data: DeviceData, dense: nn.Module | None = None) -> None:
        """`dense` is the module itself, where `model` is a file that was exported from it."""
        super().__init__(model, data)
        self.dense = model if dense is None else dense
        self._cached: dict[Hashable, list[Any]] = {}
        self._cached_bytes = 0
        self._remembered: dict[Hashable, Any] = {}
        self._remembered_bytes = 0

    def remembered(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Its answer to a batch of recovery. Nothing is evicted, since every epoch reads them all."""
        if key in self._remembered:
            return self._remembered[key]
        answer = compute()
        if self._remembered_bytes + tensor_bytes(answer) <= self.data.workload.plan.recovery_cache_bytes:
            self._remembered[key] = answer
            self._remembered_bytes += tensor_bytes(answer)
        return answer

    def cached_outputs(self, split: Split, bfloat16: bool = False) -> Iterator[Outputs]:
        return self._cached_pass(split, "outputs", lambda outputs: outputs, bfloat16)

    def targets(self, split: Split) -> Iterator[list[Target]]:
        """The outputs as the divergence takes them."""
        return self._cached_pass(split, "targets", self.data.workload.divergence.target, bfloat16=False)

    def _cached_pass(self, split: Split, kind: str, prepare: Callable[[Outputs], T], bfloat16: bool) -> Iterator[T]:
        cached, batches = self._cached.setdefault((split, kind, bfloat16), []), self.data.batches(split)
        if len(cached) == len(batches):
            yield from cached
            return
        plan, worker = self.data.workload.plan, self.data.worker
        room_bytes = plan.probe_cache_bytes if split == "probe" else plan.teacher_cache_bytes
        forward, can_skip = self.forward_for(split), self._stateful(split) is None
        for index, batch in enumerate(batches):
            if index < len(cached) and can_skip:
                yield cached[index]
                continue
            with torch.no_grad(), worker.fork_rng(), in_bfloat16(worker.device, bfloat16):
                self.reset()
                self._seed(index)
                prepared = prepare(forward(batch.x))
            if index == len(cached) and self._cached_bytes + tensor_bytes(prepared) <= room_bytes:
                cached.append(prepared)
                self._cached_bytes += tensor_bytes(prepared)
            yield prepared


class Student(Runner):
    """The model that becomes each candidate and checkpoint in turn."""

    def __init__(self, teacher: Teacher, changing: Collection[str], attributes: Callable[[State], Attributes]) -> None:
        """`changing` names the tensors that may differ from the dense ones. `attributes` says what modules' widths and
        head counts must be, given the tensors of a checkpoint.
        """
        data = teacher.data
        super().__init__(data.workload.dense.build(own=set(changing)).to(data.worker.device), data)
        self._dense = teacher.model
        self._changing, self._attributes = list(changing), attributes
        self._versions: Mapping[str, Hashable] = {}
        self._prefixes: PrefixCache | None = None
        self.vectors: list[str] = []  # those of the changing tensors that are biases, scales or running statistics
        self.on_change: Callable[[State], None] = lambda _: None  # hears of the tensors of what it has become

    def load(self, tensors: State) -> None:
        """Become the dense model with these tensors in place of its own."""
        self._versions = {}
        self._assign(self._changing, tensors)
        self.reset()

    def swap(self, version_of: Callable[[str], Hashable], tensors_for: Callable[[list[str]], State]) -> None:
        """Become a candidate, touching only the tensors whose version differs from the last candidate's."""
        versions = {name: version_of(name) for name in self._changing}
        stale = [name for name in versions if name not in self._versions or self._versions[name] != versions[name]]
        if stale:
            self._assign(stale, tensors_for(stale))
        self._versions = versions

    def forget_prefixes(self) -> None:
        self._prefixes = None

    def _assign(self, names: list[str], tensors: State) -> None:
        for name in names:
            own, tensor = tensor_at(self.model, name), tensors.get(name, self.data.workload.dense.state[name])
            if own.shape == tensor.shape:
                own.copy_(tensor)
            else:
                own.data = tensor.to(own, copy=True)
            if name in self._buffers:
                self._buffers[name] = own.clone()
        set_attributes(self.model, self._attributes(tensors))
        self.on_change(tensors)

    def _around_batch(self, split: Split, index: int) -> AbstractContextManager[None]:
        if split != "probe" or not self._versions or not self.data.workload.dense.by_keywords:
            return nullcontext()
        if self._prefixes is None:
            self._prefixes = PrefixCache(self.model, self._dense, self.data.batches("probe")[0].x[:1])
        return self._prefixes.reusing(index, self._versions)


@dataclass(frozen=True)
class Replica:
    worker: Worker
    workload: Workload
    data: DeviceData
    teacher: Teacher
    student: Student
