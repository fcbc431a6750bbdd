"""How far from the dense model a candidate will be once it has been trained, judged without training it.

A hard cut shifts the inputs of BatchNorm, and shrinks and skews the outputs. The first steps of recovery undo both, so
neither should count. benchmarks/speed/fitness.py checks this by rank correlation with the trained divergence.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from evoprune.pruning.models.precision import in_bfloat16
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import probe_divergence
from evoprune.pruning.tasks.divergences import KlDivergence
from evoprune.pruning.training.loop import LEAST_BATCH_NORM_ROWS

_ROWS_PER_OUTPUT = 16  # With fewer, a map between the outputs would be fitted to noise.


def recoverable_divergence(replica: Replica) -> float:
    workload, student = replica.workload, replica.student
    batches, divergence = replica.data.batches("probe"), workload.divergence
    dense = list(replica.teacher.cached_outputs("probe"))
    has_statistics = min(len(batch.x) for batch in batches) >= LEAST_BATCH_NORM_ROWS
    with batch_statistics(student.model) if has_statistics else nullcontext():
        if any(each[0].dim() > 2 for each in dense):  # Scores for each token are too many to hold, let alone to map.
            for _ in replica.teacher.targets("probe"):  # The teacher must not be caught in the student's precision.
                pass
            with in_bfloat16(replica.worker.device, workload.plan.search_in_bfloat16):
                return probe_divergence(replica)
        with in_bfloat16(replica.worker.device, workload.plan.search_in_bfloat16):
            outputs = list(student.outputs("probe"))

    main, wanted = (torch.cat([each[0].reshape(len(each[0]), -1) for each in side]) for side in (outputs, dense))
    if not main.isfinite().all():
        return torch.inf
    if isinstance(divergence.main, KlDivergence):
        logits, wanted_logits = (
            divergence.main.log_probabilities(each)[:, 0].clamp(min=-30) for each in (main, wanted)
        )
        logits, wanted_logits = (each - each.mean(1, keepdim=True) for each in (logits, wanted_logits))
        total = _mapped_kl(logits, wanted_logits)
    else:
        total = divergence.main.per_row(_mapped(main, wanted), (wanted,), None).mean()
    for index, other in enumerate(divergence.others, 1):
        errors = [
            other.per_row(own[index], other.target(its[index]), None) for own, its in zip(outputs, dense, strict=True)
        ]
        total = total + divergence.other_weight * torch.cat(errors).mean()
    return float(total)


def _mapped_kl(logits: Tensor, wanted: Tensor) -> Tensor:
    classes = KlDivergence(wanted.shape[1])
    return classes.per_row(_mapped(logits, wanted), classes.target(wanted), None).mean()


def _mapped(outputs: Tensor, wanted: Tensor) -> Tensor:
    """The outputs after the affine map that brings them nearest: a full one, or one scale and a shift of each."""
    centred, mean = (outputs - outputs.mean(0)).double(), wanted.mean(0)
    aim = (wanted - mean).double()
    if len(outputs) < _ROWS_PER_OUTPUT * outputs.shape[1]:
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
