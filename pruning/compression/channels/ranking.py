"""Which of a set's units go first, and how the layers that read the others make up for them by least squares.

The units that the refitted layers would miss least go first. This is Optimal Brain Surgeon (Hassibi and Stork, 1993) on
whole units, summed over those layers.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from evoprune.pruning.compression.channels.statistics import Statistics

_SHARE_AT_ONCE = 0.02  # of the units left: one at a time, a layer of thousands would take minutes
_CONJUGATE_STEPS = 30


class Surgeon:
    """One consumer, from which units are removed one batch after another."""

    def __init__(self, matrix: Tensor, columns: Tensor, statistics: Statistics | None) -> None:
        """`columns` [units, columns of one] are the set's. Without statistics, a unit costs its squared norm."""
        self._each, own = columns.shape[1], columns.flatten().to(matrix.device)
        self._matrix, self._inverse = matrix[:, own].double(), None
        if statistics is not None:
            scale = statistics.covariance.diagonal().double().sqrt()
            inverse = torch.cholesky_inverse(factorised(statistics.covariance / scale / scale.unsqueeze(1)))
            self._inverse = inverse[own][:, own]
            self._matrix *= scale[own]
            if (fisher := statistics.fisher) is not None:
                by_output = self._matrix.view(len(fisher), -1)
                root = factorised(fisher.double()).T if fisher.dim() == 2 else fisher.double().sqrt().unsqueeze(1)
                self._matrix = (root @ by_output if fisher.dim() == 2 else root * by_output).view(-1, len(own))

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


def rank_units(surgeons: Sequence[Surgeon], units: int) -> tuple[Tensor, Tensor]:
    """[units]: each unit's rank, 0 for the last to go. And [units + 1]: the loss that is expected at each width."""
    left, ranks = torch.arange(units), torch.zeros(units, dtype=torch.long)
    losses, total = torch.zeros(units + 1, dtype=torch.float64), 0.0
    while len(left):
        costs = torch.stack([each.costs() for each in surgeons]).sum(0).nan_to_num()
        count = max(1, int(_SHARE_AT_ONCE * len(left)))
        cheapest = costs.argsort(stable=True)[:count]
        gone = torch.zeros_like(costs, dtype=torch.bool).index_fill_(0, cheapest, True)
        widths = len(left) - 1 - torch.arange(count)
        ranks[left[cheapest.cpu()]] = widths
        cost = max(0.0, sum(each.remove(gone) for each in surgeons))
        losses[widths] = total + cost * torch.arange(1, count + 1, dtype=torch.float64) / count
        left, total = left[~gone.cpu()], total + cost
    return ranks, losses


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
    else:
        change = _within(own != 0, wanted, among[:, kept])
    change = change / scale[kept]
    return own + change, matrix[:, ~kept] @ statistics.mean[~kept] - change @ statistics.mean[kept]


def _within(allowed: Tensor, wanted: Tensor, gram: Tensor) -> Tensor:
    """Conjugate gradients, row by row, since the input's own zeros never return."""
    change, residual = torch.zeros_like(wanted), wanted * allowed
    direction, size = residual, residual.square().sum(1, keepdim=True)
    for _ in range(_CONJUGATE_STEPS):
        bent = direction @ gram * allowed
        length = size / (direction * bent).sum(1, keepdim=True).clamp(min=1e-30)
        change, residual = change + length * direction, residual - length * bent
        before, size = size, residual.square().sum(1, keepdim=True)
        direction = residual + size / before.clamp(min=1e-30) * direction
    return change
