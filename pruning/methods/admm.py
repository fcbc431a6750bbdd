"""ADMM on the layer's least-squares problem, with a gradually tightened mask.

It minimises trace(E^T F E G) over sparse weights, where E is the change in the weights, G the inputs' Gram matrix and
F the outputs' Fisher matrix. With F, an error goes where the model minds it least, and outputs make up for each other.
In the eigenvectors of F and G the problem is diagonal, so one factorisation serves every step and every rate.
"""

import torch
from torch import Tensor

from pruning.methods.base import IllConditionedError, Layer, Method, relative
from pruning.methods.masks import threshold

_QUICK, _THOROUGH = (20, 0.2), (60, 0.05)  # steps, and the first penalty
_LAST_PENALTY = 1.5  # Below 1, pruned weights outscore kept ones where inputs are uncorrelated, and the mask flickers.
_RELAXATION = 1.7
_TIGHTENED_BY, _FROZEN_FROM = 0.8, 0.9  # shares of the steps
_INPUT_DAMPING = 0.003
# F holds only for small changes: a saturated gate looks harmless until it is pruned. So it is mixed with the identity.
_OUTPUT_DAMPING = 0.5


class Admm(Method):
    refits = True

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        rows = layer.usage_scale()
        self._curvature, self._right = _eigen(layer.correlation(_INPUT_DAMPING))
        self._curvature = self._curvature.unsqueeze(1)
        self._left = None
        dense = layer.weight
        if layer.sensitivity is not None and layer.common is not None and layer.sensitivity.sum() > 0:
            rows = (relative(layer.sensitivity) + _OUTPUT_DAMPING).sqrt().unsqueeze(2)
            if layer.fisher is not None:
                fisher = layer.fisher / layer.sensitivity.mean() / rows / rows.mT
                fisher.diagonal(dim1=1, dim2=2).fill_(1)
                values, self._left = _eigen(fisher)
                self._curvature = values.unsqueeze(2) * self._curvature
            elif layer.common.sum() < 1e-4 * layer.sensitivity.sum() and layer.allowed.all():
                # A softmax ignores what all rows share, so no kept weight need be spent on it.
                dense = dense - (dense * rows**2).sum(1, keepdim=True) / (rows**2).sum(1, keepdim=True)
        self._scale = rows * layer.input_scale()
        self._dense = dense * self._scale
        self._pull = self._rotate(self._dense) * self._curvature
        self._nonzero = int(layer.allowed.sum())
        self._plain = layer.usage is None and self._nonzero == dense.numel()

    def _rotate(self, weight: Tensor) -> Tensor:
        return (weight if self._left is None else self._left.mT @ weight) @ self._right

    def _rotate_back(self, rotated: Tensor) -> Tensor:
        return (rotated if self._left is None else self._left @ rotated) @ self._right.mT

    def prune(self, keep: int, thorough: bool) -> Tensor:
        steps, first_penalty = _THOROUGH if thorough else _QUICK
        frozen_from = round(steps * _FROZEN_FROM)
        growth = (_LAST_PENALTY / first_penalty) ** (1 / steps)
        free, dual = self._dense, torch.zeros_like(self._dense)
        for step in range(steps):
            wanted = free + dual
            if step == frozen_from:
                mask = self.layer.mask(wanted.abs(), keep)
            elif step < frozen_from:
                left = max(0.0, 1 - (step + 1) / (steps * _TIGHTENED_BY))
                count = round(keep * (self._nonzero / keep) ** (left**2))
                scores = wanted.abs() if self._plain else self.layer.eligible(wanted.abs(), count)
                mask = scores >= threshold(scores, count)
            sparse = wanted * mask
            dual = (wanted - sparse).div_(growth)
            penalty = first_penalty * growth**step
            rotated = self._rotate(sparse - dual).mul_(penalty).add_(self._pull).div_(self._curvature + penalty)
            free = sparse.lerp(self._rotate_back(rotated), _RELAXATION)
        return (self._settle((free + dual) * mask, mask, steps // 6) / self._scale).where(mask, 0)

    def _settle(self, weight: Tensor, mask: Tensor, steps: int) -> Tensor:
        """Conjugate gradients on the kept weights."""
        residual = self._rotate_back(self._pull - self._rotate(weight) * self._curvature) * mask
        direction, size = residual, residual.square().sum()
        for _ in range(steps):
            bent = self._rotate_back(self._rotate(direction) * self._curvature) * mask
            length = size / (direction * bent).sum().clamp(min=1e-30)
            weight, residual = weight + length * direction, residual - length * bent
            before, size = size, residual.square().sum()
            direction = residual + size / before.clamp(min=1e-30) * direction
        return weight


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    for precise in (matrix, matrix.double()):
        try:
            values, vectors = torch.linalg.eigh(precise)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            continue
        if values.isfinite().all() and vectors.isfinite().all():
            return values.float().clamp(min=_INPUT_DAMPING), vectors.float().contiguous()
    raise IllConditionedError
