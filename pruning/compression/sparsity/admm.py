"""ADMM on the layer's least-squares problem, with a gradually tightened mask.

It minimises trace(E^T F E G) over sparse weights, where E is the change in the weights, G the inputs' Gram matrix and
F the outputs' Fisher matrix. With F, an error goes where the model minds it least, and outputs make up for each other.
In the eigenvectors of F and G the problem is diagonal, so one factorisation serves every step and every rate.
"""

import torch
from torch import Tensor

from evoprune.pruning.compression.calibration import conjugate_gradients
from evoprune.pruning.compression.sparsity.methods import (
    Factors,
    IllConditionedError,
    Layer,
    Method,
    relative,
    threshold,
)
from evoprune.pruning.models.precision import has_bfloat16

# The schedule and the dampings were tuned on the four small workloads of benchmarks/peers.
_QUICK_SCHEDULE = 20, 0.2  # steps, and the first penalty
_LAST_PENALTY = 1.5  # Below 1, pruned weights outscore kept ones where inputs are uncorrelated, and the mask flickers.
_RELAXATION = 1.7
_TIGHTENED_BY, _FROZEN_FROM = 0.8, 0.9  # shares of the steps
_INPUT_DAMPING = 0.003
# F holds only for small changes: a saturated gate looks harmless until it is pruned. So it is mixed with the identity.
_OUTPUT_DAMPING = 0.5
# In a tall layer, such as a recurrent one's gates, rotating by all of F would take most of the time and gain nothing.
_TALL_DIRECTIONS = 64


class Admm(Method):
    refits = True

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        rows = layer.usage_scale()
        self._curvature, self._right = layer.shared("right", lambda: _eigen(layer.correlation(_INPUT_DAMPING)))
        self._curvature = self._curvature.unsqueeze(1)
        self._left = None
        dense = layer.weight
        if layer.sensitivity is not None and layer.common is not None and layer.sensitivity.sum() > 0:
            rows = (relative(layer.sensitivity) + _OUTPUT_DAMPING).sqrt().unsqueeze(2)
            if layer.fisher is not None:
                values, self._left = layer.shared("left", lambda: _output_factors(layer, rows))
                self._curvature = values.unsqueeze(2) * self._curvature
            elif layer.common.sum() < 1e-4 * layer.sensitivity.sum() and layer.allowed.all():
                # A softmax ignores what all rows share, so no kept weight need be spent on it.
                dense = dense - (dense * rows**2).sum(1, keepdim=True) / (rows**2).sum(1, keepdim=True)
        self._scale = rows * layer.input_scale()
        self._dense = dense * self._scale
        # Only the change in the weights is rotated, so bfloat16 rounds that and not the weights.
        worthwhile = dense[0].numel() * dense.shape[2] >= layer.bfloat16_macs
        self._dtype = torch.bfloat16 if worthwhile and has_bfloat16(dense.device) else torch.float32
        self._right = self._right.to(self._dtype)
        self._left = None if self._left is None else self._left.to(self._dtype)
        self._nonzero = int(layer.allowed.sum())
        self._plain = layer.usage is None and self._nonzero == dense.numel()

    def _filtered(self, change: Tensor, factors: Tensor) -> Tensor:
        """The change with each of its components along the eigenvectors multiplied by a factor."""
        change, left, right = change.to(self._dtype), self._left, self._right
        if left is None:
            rotated = _product(change, right).mul_(factors)
        elif left.shape[1] == left.shape[2]:
            rotated = _product(left, _product(_product(left.mT, change), right).mul_(factors))
        else:  # The first row of factors is for all the directions that were left out.
            rotated = _product(change, right)
            along = _product(left.mT, rotated).mul_(factors[:, 1:] - factors[:, :1])
            rotated.mul_(factors[:, :1]).add_(_product(left, along))
        return _product(rotated, right.mT).float()

    def prune(self, keep: int, thorough: bool) -> Tensor:
        steps, first_penalty = self.layer.admm_schedule if thorough else _QUICK_SCHEDULE
        frozen_from = round(steps * _FROZEN_FROM)
        growth = (_LAST_PENALTY / first_penalty) ** (1 / steps)
        free, dual = self._dense, torch.zeros_like(self._dense)
        for step in range(steps):
            # Project onto the sparse weights, update the dual, then solve the dense problem near the projection.
            wanted = free + dual
            if step == frozen_from:
                mask = self.layer.mask(wanted.abs(), keep)
            elif step < frozen_from:
                left = max(0.0, 1 - (step + 1) / (steps * _TIGHTENED_BY))
                count = round(keep * (self._nonzero / keep) ** (left**2))
                scores = wanted.abs() if self._plain else self.layer.eligible(wanted.abs(), count)
                if self.layer.pattern:  # Only what the pattern would not keep gives way.
                    scores = scores.masked_fill(self.layer.best(scores, keep), torch.inf)
                mask = scores >= threshold(scores, count)
            sparse = wanted * mask
            dual = (wanted - sparse).div_(growth)
            penalty = first_penalty * growth**step
            aim = sparse - dual
            aim += self._filtered(self._dense - aim, self._curvature / (self._curvature + penalty))
            free = sparse.lerp_(aim, _RELAXATION)

        def on_kept(change: Tensor) -> Tensor:
            return self._filtered(change, self._curvature) * mask

        # With the mask fixed, what is left is least squares on the kept weights.
        weight = (free + dual) * mask
        weight = conjugate_gradients(on_kept, weight, on_kept(self._dense - weight), steps // 6)
        return (weight / self._scale).where(mask, 0)


def _product(first: Tensor, second: Tensor) -> Tensor:
    """A plain matrix product is faster than a batch of one."""
    return (first[0] @ second[0])[None] if len(first) == 1 else first @ second


def _output_factors(layer: Layer, rows: Tensor) -> Factors:
    """F's eigenvalues and vectors. Of a tall layer only the strong ones, after the mean of the other values."""
    assert layer.fisher is not None
    assert layer.sensitivity is not None
    fisher = layer.fisher / layer.sensitivity.mean() / rows / rows.mT
    fisher.diagonal(dim1=1, dim2=2).fill_(1)
    (values, vectors), (_, outputs, inputs) = _eigen(fisher), layer.weight.shape
    if outputs <= 2 * max(inputs, _TALL_DIRECTIONS):
        return values, vectors
    weak = outputs - _TALL_DIRECTIONS
    return torch.cat([values[:, :weak].mean(1, keepdim=True), values[:, weak:]], 1), vectors[..., weak:].contiguous()


def _eigen(matrix: Tensor) -> Factors:
    for precise in (matrix, matrix.double()):
        try:
            values, vectors = torch.linalg.eigh(precise)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            continue
        if values.isfinite().all() and vectors.isfinite().all():
            return values.float().clamp(min=_INPUT_DAMPING), vectors.float().contiguous()
    raise IllConditionedError
