"""How far from the dense model a candidate will be once it has been trained, judged without training it.

A hard cut shifts the inputs of BatchNorm, and shrinks and skews the outputs. The first steps of recovery undo both, so
neither should count. benchmarks/speed/search.py checks this by rank correlation with the trained divergence.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from evoprune.pruning.models.outputs import moved
from evoprune.pruning.models.precision import in_bfloat16
from evoprune.pruning.runtime.placement import HOST
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import probe_divergence
from evoprune.pruning.tasks.divergences import KlDivergence
from evoprune.pruning.training.loop import LEAST_BATCH_NORM_ROWS

_TEMPERATURE = 3.0
_ROWS_PER_OUTPUT = 16  # With fewer, a map between the outputs would be fitted to noise.


def recoverable_divergence(replica: Replica) -> float:
    workload, student = replica.workload, replica.student
    batches, divergence = replica.data.batches("probe"), workload.divergence
    has_statistics = min(len(batch.x) for batch in batches) >= LEAST_BATCH_NORM_ROWS
    statistics = batch_statistics(student.model) if has_statistics else nullcontext()
    with statistics, in_bfloat16(replica.worker.device, workload.plan.search_in_bfloat16):
        if workload.task.mask(batches[0]) is not None:  # Scores for each token are too many to hold, let alone map.
            return probe_divergence(replica)
        outputs = [moved(each, HOST) for each in student.outputs("probe")]
    dense = [moved(each, HOST) for each in replica.teacher.cached_outputs("probe")]
    has_positions = isinstance(divergence.main, KlDivergence) and divergence.main.by_position(dense[0][0]).shape[1] > 1
    if has_positions or len({each[0].shape[1:] for each in (*dense, *outputs)}) > 1:
        return probe_divergence(replica)

    main, wanted = (torch.cat([each[0].reshape(len(each[0]), -1) for each in side]) for side in (outputs, dense))
    if main.isnan().any():
        return torch.inf
    if isinstance(divergence.main, KlDivergence):
        total = _softened_kl(*(divergence.main.log_probabilities(each)[:, 0] for each in (main, wanted)))
    else:
        total = divergence.main.per_row(_mapped(main, wanted), (wanted,), None).mean()
    if divergence.further:
        parts = zip(outputs, dense, (batch.to(HOST) for batch in batches), strict=True)
        errors = [divergence.further_errors(own, divergence.target(its), batch.x) for own, its, batch in parts]
        total = total + divergence.weighted([torch.cat(each).mean() for each in zip(*errors, strict=True)])
    return float(total.nan_to_num(torch.inf, torch.inf))


def _softened_kl(logs: Tensor, wanted: Tensor) -> Tensor:
    """A sure model's plain KL comes from the few rows whose class flips, which makes it noisy on a small probe."""
    logs, wanted = (each.clamp(min=-30) / _TEMPERATURE for each in (logs, wanted))
    logs, wanted = (each - each.mean(1, keepdim=True) for each in (logs, wanted))
    classes = KlDivergence(wanted.shape[1])
    return _TEMPERATURE * classes.per_row(_mapped(logs, wanted), classes.target(wanted), None).mean()


def _mapped(outputs: Tensor, wanted: Tensor) -> Tensor:
    """The outputs after the affine map that brings them nearest: a full one, or one scale and a shift of each."""
    centred, mean = (outputs - outputs.mean(0)).double(), wanted.mean(0)
    aim = (wanted - mean).double()
    if len(outputs) < _ROWS_PER_OUTPUT * outputs.shape[1] or not centred.isfinite().all():
        return (centred * (centred * aim).sum() / centred.square().sum().clamp(min=1e-30) + mean).to(wanted.dtype)
    gram = centred.T @ centred
    gram.diagonal().add_(1e-6 * gram.trace() + 1e-30)
    return (centred @ torch.linalg.solve(gram, centred.T @ aim) + mean).to(wanted.dtype)


@contextmanager
def batch_statistics(model: nn.Module) -> Iterator[None]:
    """BatchNorm takes each batch's own, and leaves its running ones alone (as in EagleEye; Li and others, 2020)."""
    norms = [each for each in model.modules() if isinstance(each, _BatchNorm) and each.track_running_stats]
    try:
        for norm in norms:
            norm.training, norm.track_running_stats = True, False
        yield
    finally:
        for norm in norms:
            norm.training, norm.track_running_stats = False, True
