"""Least squares: the columns that a consumer keeps make up for those that go."""

import torch
from torch import Tensor

from evoprune.pruning.compression.channels.ranking import factorised
from evoprune.pruning.compression.channels.statistics import Statistics

_SPARSE_STEPS = 30


def refit_columns(matrix: Tensor, kept: Tensor, statistics: Statistics) -> tuple[Tensor, Tensor]:
    """The columns in the mask `kept`, refitted, and for each row the constant that is then still missing.

    The change is solved for, so damping draws towards the dense weights and not towards zero.
    """
    scale = statistics.covariance.diagonal().sqrt()
    among = statistics.covariance[kept] / scale[kept].unsqueeze(1) / scale
    wanted, own = (matrix[:, ~kept] * scale[~kept]) @ among[:, ~kept].T, matrix[:, kept]
    if own.all():
        change = torch.cholesky_solve(wanted.T, factorised(among[:, kept])).T
    else:
        change = _within(own != 0, wanted, among[:, kept])
    change = change / scale[kept]
    return own + change, matrix[:, ~kept] @ statistics.mean[~kept] - change @ statistics.mean[kept]


def _within(allowed: Tensor, wanted: Tensor, gram: Tensor) -> Tensor:
    """Conjugate gradients, row by row, since the input's own zeros never return."""
    change, residual = torch.zeros_like(wanted), wanted * allowed
    direction, size = residual, residual.square().sum(1, keepdim=True)
    for _ in range(_SPARSE_STEPS):
        bent = direction @ gram * allowed
        length = size / (direction * bent).sum(1, keepdim=True).clamp(min=1e-30)
        change, residual = change + length * direction, residual - length * bent
        before, size = size, residual.square().sum(1, keepdim=True)
        direction = residual + size / before.clamp(min=1e-30) * direction
    return change
