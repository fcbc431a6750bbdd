"""The model and the data on one device."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import count
from operator import attrgetter
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from evoprune.pruning.data.examples import Batches
from evoprune.pruning.data.text.running import StatefulRunner
from evoprune.pruning.evaluation.levels import levels_folder
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.memory_format import channels_last
from evoprune.pruning.models.outputs import ModelInput, forward_in_parts, tensor_at
from evoprune.pruning.models.precision import in_bfloat16, native_products
from evoprune.pruning.models.tensors import set_attributes
from evoprune.pruning.runtime.memory import forgo_huge_pages, release_freed
from evoprune.pruning.runtime.prefixes import Prefixes
from evoprune.pruning.runtime.results import ResultTensor
from evoprune.pruning.runtime.workload import Keeps, Split, Workload
from evoprune.pruning.tasks.base import Reference

_KEPT_BYTES = 1 << 29
_TIDY_EVERY, _PULSE_SECONDS = 4, 5.0
_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def isolated() -> Iterator[None]:
    """Torch's global state as a job needs it, and afterwards as the caller had it.

    One thread, because the order of a sum depends on the number of threads and the answer must not.
    """
    cudnn = torch.backends.cudnn
    with _ONE_AT_A_TIME, ExitStack() as stack:
        for context in (torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad()):
            stack.enter_context(context)
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        before = torch.get_num_threads(), cudnn.benchmark, cudnn.deterministic
        torch.set_num_threads(1)
        cudnn.benchmark, cudnn.deterministic = False, True
        try:
            yield
        finally:
            threads, cudnn.benchmark, cudnn.deterministic = before
            torch.set_num_threads(threads)


class Replica:
    """Lives for the whole job. Nothing that it returns depends on what it did before.

    Levels are cut from the *base*: the dense model, or the weights that a round of retraining left.
    """

    def __init__(self, workload: Workload, device: torch.device, scratch: Path, results: ResultTensor) -> None:
        self.workload, self.device, self.scratch, self.results = workload, device, scratch, results
        if workload.effort.large:
            forgo_huge_pages()
        self.notes: list[str] = []
        self.report: Callable[[float], None] = lambda _: None  # how much of a long call is done
        self._changing = {
            *(weight.name for weight in workload.weights),
            *workload.vectors,
            *workload.structure.changes(),
        }
        self.dense = workload.dense.build(own=set()).to(device)
        self.model = workload.dense.build(own=self._changing).to(device)
        self._prefixes: Prefixes | None = None
        self.base: State = {}  # where it differs from the dense model
        self.levels = workload.structure.levels(workload, device, scratch, self.notes)
        self._base_path: Path | None = None
        self._buffers = {name: buffer.clone() for name, buffer in self.dense.named_buffers()}
        self._moved_buffers: State = {}
        self._held: list[Hashable] | None = None
        self._batches: dict[Split, Batches] = {}
        self._kept: dict[tuple[Split, bool, bool], list[Reference]] = {}  # of the dense model's outputs
        self._kept_bytes = 0
        self._batches_seen, self._pulsed_at = count(), time.monotonic()
        self.pulse: Callable[[], None] = lambda: None  # says that a long call is still moving

    def batches(self, split: Split) -> Batches:
        """Moved to the device when first needed, and kept there as far as there is room."""
        if split not in self._batches:
            effort = self.workload.effort
            size = effort.gradient_batch_size if split == "calibration" else effort.batch_size
            self._batches[split] = self.workload.splits[split].batches(size, self.device)
        return self._batches[split]

    def parameter(self, index: int) -> Tensor:
        return tensor_at(self.model, self.workload.weights[index].name)

    def start_from(self, base: Path | None) -> None:
        """Take this rung's file as the base, or with None the dense model."""
        if base != self._base_path:
            self.base, self._base_path, self._held = load_file(base) if base else {}, base, None
            workload, folder = self.workload.after(self.base), levels_folder(self.scratch, base)
            self.levels = workload.structure.levels(workload, self.device, folder, self.notes)

    def swap_in(self, keeps: Keeps) -> None:
        """Make `model` the candidate with these levels, touching only the weights that differ."""
        if self._held is None:
            self.put(self.base)
        held, marks = self._held or self.levels.marks(None), self.levels.marks(keeps)
        self._assign(self.levels.quick(keeps, [index for index, mark in enumerate(marks) if mark != held[index]]))
        self._held = marks

    def put(self, tensors: State) -> None:
        """Make `model` the dense model with these parameters and buffers in place of its own."""
        self._moved_buffers, self._held = {}, None
        self._assign(({name: tensor_at(self.dense, name) for name in self._changing} | tensors).items())
        self.reset(self.model)

    def _assign(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in tensors:
            if name in self._buffers:
                self._moved_buffers[name] = tensor.to(self._buffers[name])
            if name in self._changing and (own := tensor_at(self.model, name)).shape == tensor.shape:
                own.copy_(tensor)
            elif name in self._changing:
                own.data = tensor.to(own, copy=True)
        if self.workload.structure.reshapes:
            tensors_now = {name: tensor_at(self.model, name) for name in self._changing}
            set_attributes(self.model, self.workload.structure.attributes(tensors_now))

    def reset(self, model: nn.Module) -> None:
        """Undo what earlier passes may have left in buffers or the random state, for models that use them in eval."""
        buffers = {self.dense: self._buffers, self.model: self._buffers | self._moved_buffers}.get(model, {})
        for name, buffer in list(model.named_buffers()):
            if name in buffers and buffer.shape == buffers[name].shape:
                path, _, leaf = name.rpartition(".")
                setattr(attrgetter(path)(model) if path else model, leaf, buffers[name].clone())
        torch.default_generator.manual_seed(self.workload.seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(self.workload.seed)

    def own_random_state(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [])

    def outputs(self, model: nn.Module, split: Split, rough: bool = False) -> Iterator[Tensor]:
        """Batch by batch. Through running text, a recurrent model keeps its state.

        If `rough`, and on the splits whose scores are never reported, rounding may differ from a plain pass.
        """
        run = self._runner(model, split, rough)
        self.reset(model)
        for index, batch in enumerate(self.batches(split)):
            with self._reuse(index) if model is self.model and split == "probe" else nullcontext():
                outputs = run(batch.x)
            yield outputs

    def _runner(self, model: nn.Module, split: Split, rough: bool = False) -> Callable[[ModelInput], Tensor]:
        carry = self._carry(model, split)
        reorders = self.workload.effort.channels_last and (rough or split in ("probe", "calibration"))

        def run(x: ModelInput) -> Tensor:
            with native_products(model), channels_last(reorders):
                return carry.in_order(x) if carry else forward_in_parts(model, x, self.notes)

        return run

    def _carry(self, model: nn.Module, split: Split) -> StatefulRunner | None:
        examples = self.workload.splits[split]
        return carry if examples.running and (carry := StatefulRunner(model, examples)).has_state else None

    def _reuse(self, batch: int) -> AbstractContextManager[None]:
        if self._held is None or not self.workload.dense.by_keywords:
            return nullcontext()
        if self._prefixes is None:
            names = [weight.name for weight in self.workload.weights]
            self._prefixes = Prefixes(self.model, names, self.batches("probe")[0].x[:1])
        return self._prefixes.reusing((self._base_path, batch), tuple(self._held))

    def make_room(self) -> None:
        """For a large model, drop what only the search needs."""
        if self.workload.effort.large:
            self.levels.clear()
            self._prefixes = None
            release_freed()

    def tidy(self) -> None:
        """Call this between the batches of a long pass."""
        if time.monotonic() - self._pulsed_at > _PULSE_SECONDS:
            self._pulsed_at = time.monotonic()
            self.pulse()
        if self.workload.effort.large and not next(self._batches_seen) % _TIDY_EVERY:
            release_freed()

    def dense_outputs(self, split: Split, coarse: bool = False) -> Iterator[Tensor]:
        """If `coarse`, computed in bfloat16."""
        return (outputs for (outputs,) in self._dense_pass(split, as_references=False, coarse=coarse))

    def references(self, split: Split) -> Iterator[Reference]:
        return self._dense_pass(split, as_references=True, coarse=False)

    def _dense_pass(self, split: Split, as_references: bool, coarse: bool) -> Iterator[Reference]:
        """What the first batches give is kept, as far as there is room."""
        kept, large = self._kept.setdefault((split, as_references, coarse), []), self.workload.effort.large
        if len(kept) == len(self.batches(split)):
            yield from kept
            return
        run, carries = self._runner(self.dense, split), self._carry(self.dense, split) is not None
        room_bytes = _KEPT_BYTES // (1 if not large else 2 if split == "probe" else 16)
        for index, batch in enumerate(self.batches(split)):
            if index < len(kept) and not carries:
                yield kept[index]
                continue
            with torch.no_grad(), self.own_random_state(), in_bfloat16(self.device, coarse):
                self.reset(self.dense)
                found = self.workload.task.reference(run(batch.x)) if as_references else (run(batch.x),)
            size_bytes = sum(each.nbytes for each in found)
            if index == len(kept) and self._kept_bytes + size_bytes <= room_bytes:
                kept.append(found)
                self._kept_bytes += size_bytes
            yield found
