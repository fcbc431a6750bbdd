"""Running a model over a device's batches: any model, the dense one with its cached outputs, and the student."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from evoprune.pruning.data.text import StatefulRunner
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.outputs import ModelInput, Outputs, concatenated, forward_all, moved, tensor_at
from evoprune.pruning.models.precision import channels_last, in_bfloat16, native_products
from evoprune.pruning.models.standalone import set_attributes
from evoprune.pruning.models.tensors import Attributes
from evoprune.pruning.runtime.batching import DeviceData
from evoprune.pruning.runtime.memory import tensor_bytes
from evoprune.pruning.runtime.placement import HOST, Placement
from evoprune.pruning.runtime.prefixes import PrefixCache
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.tasks.divergences import Target

T = TypeVar("T")


class Runner:
    """Runs a model over splits, each time from the same buffers and random state."""

    def __init__(self, model: nn.Module, data: DeviceData, is_resident: bool = True) -> None:
        """`model` is on the host. If it `is_resident`, all of it goes to the device when it is first used."""
        self.model, self.data, self.is_resident = model, data, is_resident
        self.placement = Placement(model, data.device, data.workload.plan.offload_window_bytes)
        self._buffers = {name: buffer.to(HOST, copy=True) for name, buffer in model.named_buffers()}

    def keep_buffers(self, names: Collection[str]) -> None:
        """Later passes start from those buffers as they are now."""
        self._buffers |= {name: each.to(HOST, copy=True) for name, each in self.model.named_buffers() if name in names}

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
        run = partial(forward_all, others=workload.divergence.axes)
        stateful = self._stateful(split)
        reorders = workload.plan.channels_last and (fast or split in ("probe", "calibration", "train"))

        def forward(x: ModelInput) -> Outputs:
            with native_products(model, self.data.device), channels_last(reorders):
                if stateful is None:
                    return run(model, x)
                if split == "train" or self.data.has_stretches(split):
                    return stateful.step(x, run)
                return concatenated(stateful.step(x[row : row + 1], run) for row in range(len(x)))

        return forward

    def carries_state(self, split: Split) -> bool:
        """From one batch of that split to the next."""
        return self._stateful(split) is not None

    def reset(self) -> None:
        """Undo what earlier passes left in buffers or in the random state, for models that use those in eval mode."""
        if self.is_resident:
            self.placement.move_in()
        for name, buffer in list(self.model.named_buffers()):
            if name in self._buffers and buffer.shape == self._buffers[name].shape:
                set_attributes(self.model, {name: self._buffers[name].to(buffer.device, copy=True, non_blocking=True)})
        self._seed(0)

    def vacate(self) -> None:
        """Leave the device, until it is next used."""
        self.placement.offload()

    def _seed(self, batch: int) -> None:
        """A model that samples must draw the same numbers for a batch as the dense one that it is compared with."""
        self.data.worker.seed(self.data.workload.seed + batch)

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
    """The dense model. What it gives for a split's first batches is kept on the host, as far as there is room."""

    def __init__(
        self, model: nn.Module, data: DeviceData, dense: nn.Module | None = None, is_resident: bool = True
    ) -> None:
        """`dense` is the module itself, where `model` is a file that was exported from it."""
        super().__init__(model, data, is_resident)
        self.dense = model if dense is None else dense
        self.forget()

    def forget(self) -> None:
        self._cached: dict[Hashable, list[Any]] = {}
        self._remembered: dict[Hashable, Any] = {}
        self._cached_bytes, self._remembered_bytes = 0, 0

    def vacate(self) -> None:
        self.placement.offload(self.data.workload.dense.state)

    def remembered(self, key: Hashable, compute: Callable[[], T], room_bytes: int) -> T:
        """Its answer to a batch of training. Nothing is evicted, since every epoch reads them all."""
        if key in self._remembered:
            return moved(self._remembered[key], self.data.device)
        answer = compute()
        if self._remembered_bytes + tensor_bytes(answer) <= room_bytes:
            self._remembered[key] = moved(answer, HOST)
            self._remembered_bytes += tensor_bytes(answer)
        return answer

    def answer(self, x: ModelInput, split: Split, index: int, bfloat16: bool) -> Outputs:
        """To some rows of the batch with that index."""
        return self._answer(self.forward_for(split), x, index, bfloat16)

    def cached_outputs(self, split: Split, bfloat16: bool = False) -> Iterator[Outputs]:
        return self._cached_pass(split, "outputs", lambda outputs: outputs, bfloat16)

    def targets(self, split: Split) -> Iterator[list[Target]]:
        """The outputs as the divergence takes them."""
        return self._cached_pass(split, "targets", self.data.workload.divergence.target, bfloat16=False)

    def _cached_pass(self, split: Split, kind: str, prepare: Callable[[Outputs], T], bfloat16: bool) -> Iterator[T]:
        cached, batches = self._cached.setdefault((split, kind, bfloat16), []), self.data.batches(split)
        plan, device = self.data.workload.plan, self.data.device
        if len(cached) == len(batches):
            yield from (moved(each, device) for each in cached)
            return
        room_bytes = plan.probe_cache_bytes if split == "probe" else plan.teacher_cache_bytes
        forward, can_skip = self.forward_for(split), not self.carries_state(split)
        for index in range(len(batches)):
            if index < len(cached) and can_skip:
                yield moved(cached[index], device)
                continue
            with torch.no_grad(), in_bfloat16(device, bfloat16):
                prepared = prepare(self._answer(forward, batches[index].x, index, bfloat16))
            if index == len(cached) and self._cached_bytes + tensor_bytes(prepared) <= room_bytes:
                cached.append(moved(prepared, HOST))
                self._cached_bytes += tensor_bytes(prepared)
            yield prepared

    def _answer(self, forward: Callable[[ModelInput], Outputs], x: ModelInput, index: int, bfloat16: bool) -> Outputs:
        with torch.no_grad(), self.data.worker.fork_rng(), in_bfloat16(self.data.device, bfloat16):
            self.reset()
            self._seed(index)
            return forward(x)


class Student(Runner):
    """The model that becomes each candidate and checkpoint in turn."""

    def __init__(
        self, teacher: Teacher, changing: Collection[str], attributes: Callable[[State], Attributes], is_resident: bool
    ) -> None:
        """`changing` names the tensors that may differ from the dense ones. `attributes` says what modules' widths and
        head counts must be, given the tensors of a checkpoint.
        """
        data = teacher.data
        # On another device than the host, only the copies there are written to.
        super().__init__(data.workload.dense.build(set(changing if data.device == HOST else ())), data, is_resident)
        self._dense = teacher.model
        self._changing, self._attributes = list(changing), attributes
        self._versions: Mapping[str, Hashable] = {}
        self._prefixes: PrefixCache | None = None
        # These two shrink if memory runs out in training.
        self.training_bytes = data.workload.plan.training_bytes
        self.activation_bytes = data.workload.plan.training_activation_bytes
        self.is_training = False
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

    def vacate(self) -> None:
        """It becomes the dense model, whose tensors the host has anyway."""
        self._prefixes, self._versions = None, {}
        if self.data.device != HOST:
            self.placement.offload(self.data.workload.dense.state)
            self._assign(self._changing, {})

    def forget_prefixes(self) -> None:
        self._prefixes = None

    def _assign(self, names: list[str], tensors: State) -> None:
        for name in names:
            own, tensor = tensor_at(self.model, name), tensors.get(name, self.data.workload.dense.state[name])
            if self.placement.is_offloaded(own):
                own.data = tensor.to(own)
            elif own.shape == tensor.shape:
                own.copy_(tensor)
            else:
                own.data = tensor.to(own, copy=True)
            if name in self._buffers:
                self._buffers[name] = own.to(HOST, copy=True)
        set_attributes(self.model, self._attributes(tensors))
        self.on_change(tensors)

    def _around_batch(self, split: Split, index: int) -> AbstractContextManager[None]:
        if split != "probe" or not self._versions or not self.data.workload.dense.by_keywords:
            return nullcontext()
        if self._prefixes is None:
            self._prefixes = PrefixCache(self.model, self._dense, self.data.batches("probe")[0].x[:1])
        return self._prefixes.reusing(index, self._versions)
