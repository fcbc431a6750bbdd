"""What each consumer's inputs look like, and how much an error in its outputs moves the model's predictions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from evoprune.pruning.compression.base import Source
from evoprune.pruning.compression.calibration import TALLEST_FISHER, calibration_inputs, keeps_bfloat16
from evoprune.pruning.compression.channels.consumers import Consumer
from evoprune.pruning.models.outputs import ModelInput, differentiable, forward_all
from evoprune.pruning.models.recording.layout import Use
from evoprune.pruning.models.recording.recorder import Recorder
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.tasks.divergences import ModelDivergence

SHARDS = 2  # Batches are dealt out to this many calls, so that the sums do not depend on the number of devices.
_EVEN_SHARE = 0.1  # of the mean emphasis, which every vector gets
_DAMPING, _SCARCITY_DAMPING = 1e-3, 0.1  # The second counts once for each input per calibration vector.
_OUTPUT_DAMPING = 0.3  # The Fisher matrix holds only for small changes, so it is mixed with the identity.
Sums = dict[str, Tensor]


def record_consumers(
    consumers: Sequence[Consumer], shard: int, source: Source, replica: Replica, deadline: Deadline
) -> None:
    plan, seed = source.plan, replica.workload.seed ^ shard
    batches = calibration_inputs(replica, plan.statistics_rows, plan.gradient_batch_size, deadline, shard, SHARDS)
    generator = torch.Generator(source.device).manual_seed(seed)
    torch.manual_seed(seed)  # A convolution's patches are sampled.
    model, divergence = replica.student.model, replica.workload.divergence
    sums = consumer_sums(model, consumers, divergence, batches, generator, keeps_bfloat16(replica))
    for index, consumer in enumerate(consumers):
        if consumer.name in sums:
            source.write(f"sums{shard}-{index}", sums.pop(consumer.name))


def read_statistics(source: Source, consumer: Consumer, index: int) -> "Statistics | None":
    def read() -> Statistics | None:
        sums: Sums = {}
        for shard in range(SHARDS):
            sums |= {key: sums.get(key, 0) + each for key, each in source.read(f"sums{shard}-{index}").items()}
        statistics = Statistics.of(consumer, sums)
        if statistics is None and source.plan.calibrates:
            warning = f"{consumer.name}: its inputs could not be recorded, so they were cut by norm, with no refit."
            source.warnings.append(warning)
        return statistics

    return source.cached_statistics(("consumer", index), read)


class _Tapped(Recorder):
    """Adds a zero to each consumer's output. Its gradient is that output's, whatever is then done to it in place."""

    def __init__(self, model: nn.Module, names: set[str]) -> None:
        super().__init__(model, self._note)
        self._wanted = names
        self.uses: list[tuple[str, Tensor]] = []
        self.taps: list[Tensor] = []

    def _note(self, name: str, use: Use) -> None:
        if name in self._wanted and use.inputs is not None:
            self.uses.append((name, use.inputs()[0].detach()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if len(self.uses) == len(self.taps):
            return result
        self.taps.append(result.new_zeros(()).requires_grad_().expand_as(result))
        return result + self.taps[-1]


def consumer_sums(
    model: nn.Module,
    consumers: Sequence[Consumer],
    divergence: ModelDivergence,
    batches: Iterable[ModelInput],
    generator: torch.Generator,
    keep_bfloat16: bool = False,
) -> dict[str, Sums]:
    """Input vectors are weighted by how much their outputs matter: in a classifier's last block, one token's alone."""
    by_name, sums = {each.name: each for each in consumers}, defaultdict[str, Sums](dict)
    with differentiable(model, [], keep_bfloat16):
        for batch in batches:
            with _Tapped(model, set(by_name)) as tapped:
                outputs = forward_all(model, batch, divergence.axes)
            slopes: Sequence[Tensor | None]
            try:
                sample = divergence.fisher_sample(outputs, generator)
                slopes = torch.autograd.grad(sample, tapped.taps, allow_unused=True)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # The model is not differentiable, so all vectors and outputs count alike.
                slopes = [None] * len(tapped.taps)
            for (name, x), slope in zip(tapped.uses, slopes, strict=True):
                for key, term in _terms(by_name[name], x.float(), slope).items():
                    sums[name][key] = sums[name][key].add_(term) if key in sums[name] else term
    return sums


def _terms(consumer: Consumer, x: Tensor, slope: Tensor | None) -> Sums:
    terms, emphasis = {}, x.new_ones(len(x))
    if slope is not None:
        slope = (slope.movedim(1, -1) if consumer.convolves else slope).float()
        slope = slope.reshape(-1, slope.shape[-1])
        terms["fisher"] = slope.T @ slope if slope.shape[1] <= TALLEST_FISHER else slope.square().sum(0)
        if not consumer.convolves:  # Its patches are only a sample.
            emphasis = slope.norm(dim=1)
            emphasis += _EVEN_SHARE * emphasis.mean()
    x, emphasis = consumer.rows(x), emphasis.repeat_interleave(consumer.taps)
    weighted = x * emphasis.unsqueeze(1)
    totals = torch.stack([emphasis.sum(), emphasis.square().sum()]).double()
    return terms | {"gram": weighted.T @ x, "sum": weighted.sum(0), "totals": totals}


@dataclass(frozen=True)
class Statistics:
    """A change E in a consumer's matrix costs about trace(E^T fisher E covariance)."""

    covariance: Tensor  # [columns, columns], damped. About the mean, where a constant can be taken up.
    mean: Tensor
    fisher: Tensor | None  # [outputs, outputs], or its diagonal

    @classmethod
    def of(cls, consumer: Consumer, sums: Sums) -> Self | None:
        if not sums or not all(each.isfinite().all() for each in sums.values()) or not sums["gram"].any():
            return None
        total, squares = sums["totals"].tolist()
        mean = sums["sum"] / total if consumer.shift else torch.zeros_like(sums["sum"])
        covariance = (sums["gram"] / total).addr_(mean, mean, alpha=-1)
        scarcity, variances = len(mean) * squares / total**2, covariance.diagonal()
        floor = 1e-5 * mean.square() + 1e-8 * (variances.abs().mean() + mean.square().mean())  # against rounding
        variances += (_DAMPING + _SCARCITY_DAMPING * min(scarcity, 10)) * variances.abs() + floor
        fisher = sums["fisher"].clone() if "fisher" in sums and sums["fisher"].any() else None
        if fisher is not None:
            diagonal = fisher.diagonal() if fisher.dim() == 2 else fisher
            diagonal += _OUTPUT_DAMPING * diagonal.mean()
        return cls(covariance, mean, fisher)
