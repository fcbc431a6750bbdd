"""The layers that read a set's channels: their statistics, which units they miss least, and their refit.

Units are ranked by Optimal Brain Surgeon (Hassibi and Stork, 1993), summed over those layers. Each layer then makes up
for the removed units by least squares.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from evoprune.pruning.compression.base import Source
from evoprune.pruning.compression.calibration import (
    TALLEST_FISHER,
    calibrating_gradients,
    calibration_inputs,
    conjugate_gradients,
    passes,
)
from evoprune.pruning.compression.channels.labels import Axis
from evoprune.pruning.compression.channels.sets import ChannelSet
from evoprune.pruning.models.outputs import ModelInput, device_of, forward_all, moved, tensor_at
from evoprune.pruning.models.precision import in_bfloat16
from evoprune.pruning.models.recording import Recorder, Use, attention_arguments, is_attention
from evoprune.pruning.models.recurrence import RECURRENT, Recurrence
from evoprune.pruning.models.standalone import narrow_attention
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.spec.errors import is_out_of_memory
from evoprune.pruning.tasks.model_divergence import ModelDivergence

_WIDEST = 4096  # Beyond this many inputs, a channel's positions share their statistics.
SHARDS = 2  # Batches are dealt out to this many calls, so that the sums do not depend on the number of devices.
_EVEN_SHARE = 0.1  # of the mean emphasis, which every vector gets
_DAMPING, _SCARCITY_DAMPING = 1e-3, 0.1  # The second counts once for each input per calibration vector.
_OUTPUT_DAMPING = 0.3  # The Fisher matrix holds only for small changes, so it is mixed with the identity.
_SHARE_AT_ONCE = 0.02  # of the units left: one at a time, a layer of thousands would take minutes
_QUICK_SHARE = 0.06  # where they are thousands, or dozens of layers read them
_CONJUGATE_STEPS = 30
Sums = dict[str, Tensor]


@dataclass(frozen=True)
class Consumer:
    """A layer that reads a set's channels, seen as a matrix whose columns are its inputs."""

    axis: Axis
    convolves: bool
    kernel: int  # inputs for each index along the axis
    taps: int  # neighbouring inputs that count as one column, as if they were further examples of it
    shift: tuple[str, int] | None  # the bias or running mean that can take up a constant, and its sign
    tied: bool  # whether the same axis also produces the channels, as a tied embedding's does: a refit would move them

    @classmethod
    def of(cls, axis: Axis, shape: Sequence[int], sets: Sequence[ChannelSet], shift: tuple[str, int] | None) -> Self:
        kernel, width, taps = math.prod(shape[2:]), shape[axis[1]], 1
        if width * kernel > _WIDEST:
            owners = torch.full((width,), -1)
            for places in (each.places[axis] for each in sets if axis in each.places):
                owners[places] = places[:, :1]
            taps = kernel * math.gcd(width, *(owners.diff().nonzero().flatten() + 1).tolist())
        return cls(axis, len(shape) > 2, kernel, taps, shift, any(axis in each.producers for each in sets))

    @property
    def name(self) -> str:
        return self.axis[0]

    def sums_bytes(self, weight: Tensor) -> int:
        """About what `consumer_sums` gathers for it."""
        outputs = weight.shape[1 - self.axis[1]]
        columns = weight.numel() // max(outputs, 1) // self.taps
        return 4 * (columns**2 + (outputs**2 if outputs <= TALLEST_FISHER else outputs))

    def matrix(self, weight: Tensor) -> Tensor:
        """[outputs * taps, columns]"""
        return self.rows(weight.movedim(self.axis[1], 1).flatten(1))

    def rows(self, vectors: Tensor) -> Tensor:
        """From [vectors, inputs] to [vectors * taps, columns]."""
        return vectors.unflatten(1, (-1, self.taps)).mT.flatten(0, 1)

    def stored(self, matrix: Tensor, like: Tensor) -> Tensor:
        """The inverse of `matrix`, for any number of columns."""
        flat = matrix.unflatten(0, (-1, self.taps)).mT.flatten(1)
        return flat.unflatten(1, (-1, *like.shape[2:])).movedim(1, self.axis[1]).contiguous()

    def columns(self, indices: Tensor) -> Tensor:
        """Of indices along the axis. Both lie along the last dimension."""
        inputs = (indices.unsqueeze(-1) * self.kernel + torch.arange(self.kernel)).flatten(-2)
        return inputs[..., :: self.taps] // self.taps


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
        if consumer.tied:  # No input can then stand in for another.
            covariance = variances.diag()
        fisher = sums["fisher"].clone() if "fisher" in sums and sums["fisher"].any() else None
        if fisher is not None:
            diagonal = fisher.diagonal() if fisher.dim() == 2 else fisher
            diagonal += _OUTPUT_DAMPING * diagonal.mean()
        return cls(covariance, mean, fisher)


def record_consumers(
    consumers: Sequence[Consumer], part: list[int], shard: int, source: Source, replica: Replica, deadline: Deadline
) -> None:
    """Of the consumers at those indices, on one shard of the batches."""
    plan, seed = source.plan, replica.workload.seed ^ shard
    model, divergence = replica.student.model, replica.workload.divergence
    sizes = {index: consumers[index].sums_bytes(tensor_at(model, consumers[index].name)) for index in part}
    for indices, end in passes(sizes, replica, deadline):
        batches = calibration_inputs(replica, plan.statistics_rows, plan.gradient_batch_size, end, shard, SHARDS)
        generator = replica.worker.generator(seed)
        replica.worker.seed(seed)  # A convolution's patches are sampled.
        with calibrating_gradients(replica, []):
            own = [consumers[index] for index in indices]
            sums = consumer_sums(model, own, divergence, batches, generator, plan.search_in_bfloat16)
        for index in indices:
            if consumers[index].name in sums:
                source.write(f"sums{shard}-{index}", sums.pop(consumers[index].name))


def read_statistics(source: Source, consumer: Consumer, index: int) -> Statistics | None:
    def read() -> Statistics | None:
        sums: Sums = {}
        for shard in range(SHARDS):
            found = moved(source.read(f"sums{shard}-{index}"), source.device)
            sums |= {key: sums.get(key, 0) + each for key, each in found.items()}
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
        if name in self._wanted and use.layout.multiplies and use.inputs is not None:
            self.uses.append((name, use.inputs()[0].detach()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in RECURRENT and not kwargs:
            return Recurrence.of(func, args).replay(self._linear)
        if is_attention(func) and (given := attention_arguments(args, kwargs)):
            return narrow_attention(**given, linear=self._linear)
        result = super().__torch_function__(func, types, args, kwargs)
        if len(self.uses) == len(self.taps):
            return result
        self.taps.append(result.new_zeros(()).requires_grad_().expand_as(result))
        return result + self.taps[-1]

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: slice | None = None) -> Tensor:
        """With the whole weight, so that the slopes of all its uses have one shape."""
        output = self.__torch_function__(nn.functional.linear, (), (x, weight, bias))
        return output if rows is None else output[..., rows]


def consumer_sums(
    model: nn.Module,
    consumers: Sequence[Consumer],
    divergence: ModelDivergence,
    batches: Iterable[ModelInput],
    generator: torch.Generator,
    autocast: bool = False,
) -> dict[str, Sums]:
    """Input vectors are weighted by how much their outputs matter: in a classifier's last block, one token's alone.

    Gradients must be enabled.
    """
    by_name, sums = {each.name: each for each in consumers}, defaultdict[str, Sums](dict)

    def add(batch: ModelInput) -> None:
        with in_bfloat16(device_of(batch), autocast), _Tapped(model, set(by_name)) as tapped:
            outputs = forward_all(model, batch, divergence.axes)
        slopes: Sequence[Tensor | None]
        try:
            sample = divergence.fisher_sample(outputs, generator)
            slopes = torch.autograd.grad(sample, tapped.taps, allow_unused=True)
        except RuntimeError as error:  # The model is not differentiable, so all vectors and outputs count alike.
            if is_out_of_memory(error):
                raise
            slopes = [None] * len(tapped.taps)
        for name, x, slope in _gathered(tapped.uses, slopes, by_name):
            for key, term in _terms(by_name[name], x.float(), slope).items():
                sums[name][key] = sums[name][key].add_(term) if key in sums[name] else term
        tapped.uses.clear()  # It refers to itself, and would hold them until the next collection of garbage.

    for batch in batches:
        add(batch)
    return sums


def _gathered(
    uses: list[tuple[str, Tensor]], slopes: Sequence[Tensor | None], consumers: dict[str, Consumer]
) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """With the steps of a recurrent layer as one use: each alone has too few vectors for a quick product."""
    steps = defaultdict(list)
    for (name, x), slope in zip(uses, slopes, strict=True):
        if slope is None or consumers[name].convolves:
            yield name, x, slope
        else:
            steps[name].append((x, slope.reshape(-1, slope.shape[-1])))
    for name, pairs in steps.items():
        x, slope = pairs[0] if len(pairs) == 1 else map(torch.cat, zip(*pairs, strict=True))
        yield name, x, slope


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


class Surgeon:
    """One consumer, from which units are removed one batch after another."""

    def __init__(self, matrix: Tensor, columns: Tensor, statistics: Statistics | None) -> None:
        """`columns` [units, columns of one] are the set's. Without statistics, a unit costs its squared norm."""
        self._each, own = columns.shape[1], columns.flatten().to(matrix.device)
        self._matrix, self._inverse = matrix[:, own].double(), None
        self.has_fisher = statistics is not None and statistics.fisher is not None
        if statistics is not None:
            scale = statistics.covariance.diagonal().double().sqrt()
            inverse = torch.cholesky_inverse(factorised(statistics.covariance / scale / scale.unsqueeze(1)))
            self._inverse = inverse[own][:, own]
            self._matrix *= scale[own]
            if (fisher := statistics.fisher) is not None:
                by_output = self._matrix.view(len(fisher), -1)
                root = factorised(fisher.double()).T if fisher.dim() == 2 else fisher.double().sqrt().unsqueeze(1)
                self._matrix = (root @ by_output if fisher.dim() == 2 else root * by_output).view(-1, len(own))
        if len(self._matrix) > 2 * len(own):  # Costs depend only on the columns' inner products, which this keeps.
            self._matrix = torch.linalg.qr(self._matrix, mode="r").R

    def costs(self) -> Tensor:
        """[units left]: of removing each alone."""
        blocks = self._matrix.unflatten(1, (-1, self._each)).transpose(0, 1)
        if self._inverse is None:
            return blocks.square().sum((1, 2))
        units = len(blocks)
        pivots = self._inverse.view(units, self._each, units, self._each).diagonal(dim1=0, dim2=2).movedim(2, 0)
        return (torch.linalg.inv_ex(pivots).inverse * (blocks.mT @ blocks)).sum((1, 2))

    def remove(self, gone: Tensor) -> float:
        """`gone` is a mask over the units left. Returns what that cost."""
        gone = gone.repeat_interleave(self._each)
        lost, self._matrix = self._matrix[:, gone], self._matrix[:, ~gone]
        if self._inverse is None:
            return float(lost.square().sum())
        rows = self._inverse[gone]
        pivot, cross = torch.linalg.inv_ex(rows[:, gone]).inverse, rows[:, ~gone]
        self._inverse = self._inverse[~gone][:, ~gone].addmm_(cross.T, pivot @ cross, alpha=-1)
        self._matrix.addmm_(lost, pivot @ cross, alpha=-1)
        return float((lost @ pivot * lost).sum())


def rank_units(surgeons: Sequence[Surgeon], units: int, quickly: bool = False) -> tuple[Tensor, Tensor]:
    """[units]: each unit's rank, 0 for the last to go. And [units + 1]: the loss that is expected at each width."""
    left, ranks = torch.arange(units), torch.zeros(units, dtype=torch.long)
    losses, total = torch.zeros(units + 1, dtype=torch.float64), 0.0
    scales = _comparable(surgeons)
    while len(left):
        costs = (
            torch.stack([scale * each.costs() for each, scale in zip(surgeons, scales, strict=True)])
            .sum(0)
            .nan_to_num()
        )
        count = max(1, int((_QUICK_SHARE if quickly else _SHARE_AT_ONCE) * len(left)))
        cheapest = costs.argsort(stable=True)[:count]
        gone = torch.zeros_like(costs, dtype=torch.bool).index_fill_(0, cheapest, True)
        widths = len(left) - 1 - torch.arange(count)
        ranks[left[cheapest.cpu()]] = widths
        cost = max(0.0, sum(scale * each.remove(gone) for each, scale in zip(surgeons, scales, strict=True)))
        losses[widths] = total + cost * torch.arange(1, count + 1, dtype=torch.float64) / count
        left, total = left[~gone.cpu()], total + cost
    return ranks, losses


def _comparable(surgeons: Sequence[Surgeon]) -> list[float]:
    """Costs without a Fisher matrix are in another unit, so such a layer counts like the least that has one."""
    if len({each.has_fisher for each in surgeons}) == 1:
        return [1.0] * len(surgeons)
    totals = [(float(each.costs().nan_to_num().sum()), each.has_fisher) for each in surgeons]
    least = min(total for total, has_fisher in totals if has_fisher)
    return [1.0 if has_fisher or not total else least / total for total, has_fisher in totals]


def factorised(matrix: Tensor) -> Tensor:
    """The lower Cholesky factor, with more damping for as long as rounding prevents one."""
    for damping in (0.0, 1e-3, 1e-1):
        lower, failed = torch.linalg.cholesky_ex(matrix + damping * matrix.diagonal().diag() if damping else matrix)
        if not failed:
            return lower
    return matrix.diagonal().abs().sqrt().diag()


def refit_columns(matrix: Tensor, kept: Tensor, statistics: Statistics) -> tuple[Tensor, Tensor]:
    """The columns in the mask `kept`, refitted, and for each row the constant that is then still missing.

    The change is solved for, so damping draws towards the dense weights and not towards zero.
    """
    scale = statistics.covariance.diagonal().sqrt()
    among = statistics.covariance[kept] / scale[kept].unsqueeze(1) / scale
    wanted, own = (matrix[:, ~kept] * scale[~kept]) @ among[:, ~kept].T, matrix[:, kept]
    if own.all():
        change = torch.cholesky_solve(wanted.T, factorised(among[:, kept])).T
    else:  # The input's own zeros never return, so each row has a system of its own.
        allowed, gram, start = own != 0, among[:, kept], torch.zeros_like(wanted)
        change = conjugate_gradients(lambda x: x @ gram * allowed, start, wanted * allowed, _CONJUGATE_STEPS, axis=1)
    change = change / scale[kept]
    return own + change, matrix[:, ~kept] @ statistics.mean[~kept] - change @ statistics.mean[kept]
