"""The one training loop."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from evoprune.pruning.compression.base import Constraint
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.teams import Team
from evoprune.pruning.spec.errors import is_out_of_memory

_REPORTS = 10
LEAST_BATCH_NORM_ROWS = 8  # The statistics of smaller batches are mostly noise.


@dataclass(frozen=True)
class Schedule:
    """The learning rate rises linearly to its peak, holds, and falls linearly to zero."""

    steps: int
    warm_up: float  # this and the next: shares of the steps
    decay_from: float

    def share_of_peak(self, progress: float) -> float:
        return min(progress / self.warm_up, 1, (1 - progress) / (1 - self.decay_from))


@dataclass(frozen=True)
class Step:
    """One batch of training."""

    rows: int  # 1 where the batch cannot be divided
    loss: Callable[[slice], Tensor]  # runs those rows through the model, and gives their mean

    @classmethod
    def whole(cls, loss: Callable[[slice], Tensor]) -> "Step":
        return cls(1, lambda _: loss(slice(None)))


@dataclass(frozen=True)
class TrainingRun:
    steps: int
    cut_short: bool  # whether the deadline had a say


class FixedMasks(Constraint):
    """Entries that are zero stay so. With no gradient they gather no momentum, and weight decay only scales them."""

    def __init__(self, parameters: Sequence[Tensor], zeros_of: Sequence[Tensor] | None = None) -> None:
        pairs = zip(parameters, zeros_of or parameters, strict=True)
        self._masks = [(parameter, like != 0) for parameter, like in pairs if not like.all()]

    def before_step(self) -> None:
        for parameter, mask in self._masks:
            if parameter.grad is not None:
                parameter.grad.mul_(mask)


def train(
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Step],
    schedule: Schedule,
    constraints: Sequence[Constraint] = (),
    *,
    clip_norm: float = 0.0,
    deadline: Deadline = Deadline(),  # noqa: B008 (It is frozen.)
    team: Team = Team(),  # noqa: B008 (It has no state.)
    on_progress: Callable[[float], None] = lambda _: None,
    on_shrinking: Callable[[], None] = lambda: None,
) -> TrainingRun:
    """Take one step for each batch. One that does not fit the memory is run in parts, whose gradients add up.

    The optimizer's learning rates are the peaks. Under a deadline the schedule is compressed, so that it still ends
    gently. All members of a `team` bring the same batches and weights, and end with the same weights.
    """
    parameters = [parameter for each in optimizer.param_groups for parameter in each["params"]]
    peaks = [each["lr"] for each in optimizer.param_groups]
    started, allowed_seconds = time.time(), max(deadline.remaining(), 1e-9)
    steps, reports, cut_short, most_rows = 0, 0, False, sys.maxsize
    try:
        for step, batch in zip(range(schedule.steps), batches, strict=False):
            rows = team.share(batch.rows)
            while not _has_gradients(batch, rows, most_rows, parameters):
                most_rows = math.ceil(min(most_rows, len(rows)) / 2)
                on_shrinking()
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.to_dense()  # An embedding's may be sparse.
                elif team.size > 1:  # Another member's rows may have used it.
                    parameter.grad = torch.zeros_like(parameter)
            # After a fifth of the time allowed, the clock may overtake the steps.
            by_steps = (step + 0.5) / schedule.steps
            by_clock = team.largest(1.25 * (time.time() - started) / allowed_seconds - 0.25)
            team.sum_gradients(parameters)
            progress, cut_short = min(max(by_steps, by_clock), 1.0), cut_short or by_clock > by_steps
            for each, peak in zip(optimizer.param_groups, peaks, strict=True):
                each["lr"] = peak * schedule.share_of_peak(progress)
            _step(optimizer, parameters, constraints, clip_norm, progress)
            steps += 1
            if progress >= 1:
                break
            if int(progress * _REPORTS) > reports:
                reports = int(progress * _REPORTS)
                on_progress(reports / _REPORTS)
                if not all(parameter.isfinite().all() for parameter in parameters):
                    break  # It has diverged, which the caller's scores will show.
    finally:
        optimizer.zero_grad()
    with torch.no_grad():
        for constraint in constraints:
            constraint.after_step(1.0)
    return TrainingRun(steps, cut_short)


def _has_gradients(batch: Step, rows: range, most_rows: int, parameters: list[Tensor]) -> bool:
    """Leaves those rows' part of the batch's gradient in the parameters. False if fewer rows at a time might fit."""
    try:
        for start in rows[::most_rows]:
            part = slice(start, min(start + most_rows, rows.stop))
            loss, share = batch.loss(part), (part.stop - part.start) / batch.rows
            (loss if share == 1 else share * loss).backward(inputs=parameters)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error) or min(most_rows, len(rows)) < 2:
            raise
        for parameter in parameters:
            parameter.grad = None
        return False
    return True


@torch.no_grad()
def _step(
    optimizer: torch.optim.Optimizer,
    parameters: list[Tensor],
    constraints: Sequence[Constraint],
    clip_norm: float,
    progress: float,
) -> None:
    for constraint in constraints:
        constraint.before_step()
    if clip_norm:
        torch.nn.utils.clip_grad_norm_(parameters, clip_norm)
    optimizer.step()
    for constraint in constraints:
        constraint.after_step(progress)
    optimizer.zero_grad()


def adamw(groups: list[dict[str, object]], parameters: Sequence[Tensor], momentum: float) -> torch.optim.Optimizer:
    """Each group has its `params` and `lr`, and may have a `weight_decay`."""
    return torch.optim.AdamW(
        groups,
        betas=(momentum, 0.99),  # Runs are short, so the usual 0.999 would never forget its first steps.
        eps=1e-12,  # Near the dense model, gradients are far below the usual 1e-8.
        weight_decay=0.0,
        fused=all(parameter.is_contiguous() for parameter in parameters),
    )


def typical_size(tensor: Tensor) -> float:
    """The root mean square of its non-zero values. Learning rates are relative to it, so that no scale needs tuning."""
    return float(tensor.detach().float().norm() / tensor.count_nonzero().clamp(min=1).sqrt())


@contextmanager
def tracking_statistics(model: nn.Module, vectors: list[str], batch_size: int) -> Iterator[list[str]]:
    """Put the trained BatchNorm layers, and only them, in training mode. Gives the names of their buffers.

    Dropout stays off: a sparse model underfits, and the dense model's outputs are regular enough.
    """
    owners = {name.rpartition(".")[0] for name in vectors if batch_size >= LEAST_BATCH_NORM_ROWS}
    norms = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, _BatchNorm) and (path in owners or not module.affine)
    }
    try:
        for module in norms.values():
            module.train()
        yield [name for path, module in norms.items() for name, _ in module.named_buffers(path)]
    finally:
        for module in norms.values():
            module.eval()
