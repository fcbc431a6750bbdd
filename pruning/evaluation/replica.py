"""The model and the data on one device."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter
from pathlib import Path

import torch
from torch import Tensor, nn

from pruning.data.examples import Examples, batches
from pruning.evaluation.levels import Levels
from pruning.evaluation.results import ResultTensor
from pruning.evaluation.workload import Keeps, Split, Workload
from pruning.metrics.catalog import DIVERGENCE, OWN_SCORE, Scores
from pruning.models.outputs import forward, tensor_at

_DENSE_OUTPUT_BYTES = 1 << 29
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
    """Lives for the whole job. Nothing that it returns depends on what it did before."""

    def __init__(self, workload: Workload, device: torch.device, scratch: Path, results: ResultTensor) -> None:
        self.workload, self.device, self.scratch, self.results = workload, device, scratch, results
        self.notes: list[str] = []
        self.dense = workload.dense.build().to(device)
        self.model = workload.dense.build().to(device)
        self.levels = Levels(workload, device, scratch, self.notes)
        self._buffers = {name: buffer.clone() for name, buffer in self.dense.named_buffers()}
        self._held: list[int | None] = list(workload.dense_keeps)
        self._splits: dict[Split, Examples] = {}
        self._dense_outputs: dict[tuple[Split, int], Tensor] = {}
        self._dense_output_bytes = 0

    def examples(self, split: Split) -> Examples:
        """Moved to the device when first needed, and kept there."""
        if split not in self._splits:
            self._splits[split] = self.workload.splits[split].to(self.device)
        return self._splits[split]

    def inputs(self, split: Split) -> tuple[Tensor, ...]:
        effort = self.workload.effort
        return batches(
            self.examples(split).x, effort.gradient_batch_size if split == "calibration" else effort.batch_size
        )

    def parameter(self, index: int) -> Tensor:
        return tensor_at(self.model, self.workload.weights[index].name)

    def swap_in(self, keeps: Keeps) -> None:
        """Make `model` the candidate with these levels, touching only the weights that differ."""
        for index, (weight, keep) in enumerate(zip(self.workload.weights, keeps, strict=True)):
            if keep != self._held[index]:
                whole = keep >= weight.nonzero
                tensor = (
                    tensor_at(self.dense, weight.name) if whole else self.levels.get(index, keep).expand(weight.shape)
                )
                self.parameter(index).copy_(tensor)
                self._held[index] = keep

    def put(self, tensors: dict[str, Tensor]) -> None:
        """Make `model` the dense model with these weights in place of its own."""
        for index, weight in enumerate(self.workload.weights):
            self.parameter(index).copy_(tensors.get(weight.name, tensor_at(self.dense, weight.name)))
            self._held[index] = None

    def reset(self, model: nn.Module) -> None:
        """Undo what earlier passes may have left in buffers or the random state, for models that use them in eval."""
        for name, buffer in list(model.named_buffers()):
            if name in self._buffers and buffer.shape == self._buffers[name].shape:
                path, _, leaf = name.rpartition(".")
                setattr(attrgetter(path)(model) if path else model, leaf, self._buffers[name].clone())
        torch.default_generator.manual_seed(self.workload.seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(self.workload.seed)

    def own_random_state(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [])

    def dense_outputs(self, split: Split, batch: int) -> Tensor:
        if (outputs := self._dense_outputs.get((split, batch))) is None:
            with torch.no_grad(), self.own_random_state():
                self.reset(self.dense)
                outputs = forward(self.dense, self.inputs(split)[batch])
            if self._dense_output_bytes + outputs.nbytes <= _DENSE_OUTPUT_BYTES:
                self._dense_outputs[split, batch] = outputs
                self._dense_output_bytes += outputs.nbytes
        return outputs

    def score(self, model: nn.Module, split: Split, metrics: bool = True, divergence: bool = False) -> Scores:
        """Observations stay on the device until the last batch is done."""
        task, own = self.workload.task, self.workload.own_score if metrics else None
        targets, inputs = self.examples(split).targets, self.inputs(split)
        self.reset(model)
        observed, kept = [], []
        for batch, (x, y) in enumerate(zip(inputs, targets.tensor_split(len(inputs)), strict=True)):
            outputs = forward(model, x)
            observed.append(task.observe(outputs, y) if metrics else {})
            if divergence:
                observed[-1][DIVERGENCE] = task.divergence(outputs, self.dense_outputs(split, batch), y)
            if own:
                kept.append(outputs)
        sums = {key: torch.cat([each[key] for each in observed]).cpu().double().numpy() for key in observed[0]}
        counts = task.counts(targets).cpu().double().numpy()
        if own and (given := self.examples(split).given) is not None:
            observations = own.observe(torch.cat(kept).cpu(), given)
            # Scores are weighted by each row's targets. Shifted, their mean is still the function's own value.
            sums[OWN_SCORE] = (observations + observations.mean() - observations @ counts / counts.sum()) * counts
        return Scores(sums, counts)

    def divergence(self) -> float:
        """Of `model` from the dense model, on the probe."""
        return self.score(self.model, "probe", metrics=False, divergence=True).divergence
