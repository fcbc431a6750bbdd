"""SparseGPT (Frantar and Alistarh, 2023): prune input by input, and let the later inputs make up for each error."""

import torch
from torch import Tensor

from evoprune.pruning.compression.sparsity.masks import keep_best
from evoprune.pruning.compression.sparsity.methods import IllConditionedError, Layer, Method

_SPAN = 128  # inputs whose mask is chosen together, as in the paper
_DAMPINGS = (0.01, 0.1, 1.0)  # the paper's, and more where that leaves the matrix singular


class SparseGpt(Method):
    refits = True

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self._scale = layer.input_scale() * layer.usage_scale()
        self._factor = _inverse_factor(layer)

    def prune(self, keep: int, thorough: bool) -> Tensor:
        layer, factor = self.layer, self._factor
        weight = layer.weight * self._scale
        pivots = factor.diagonal(dim1=1, dim2=2).unsqueeze(1)
        # Each span gets the share of `keep` that it would win now: equal shares would be spent on dead inputs too.
        planned = layer.eligible((weight / pivots).abs(), keep)
        chosen, pattern = layer.best(planned, keep), layer.pattern
        quotas = [int(span.sum()) for span in chosen.sum((0, 1)).cpu().split(_SPAN)]
        for start, quota in zip(range(0, weight.shape[2], _SPAN), quotas, strict=True):
            span = slice(start, start + _SPAN)
            part, local = weight[..., span], factor[:, span, span]
            settled = (planned[..., span] < 0) | planned[..., span].isinf()
            scores = planned[..., span].where(settled, (part / pivots[..., span]).abs())
            if pattern is None:
                kept = keep_best(scores, quota)
            elif _SPAN % (pattern.block * pattern.kernel):  # Its blocks cross the spans.
                kept = chosen[..., span]
            else:
                kept = pattern.mask(scores) & layer.allowed[..., span]
            errors = torch.zeros_like(part)
            for column in range(part.shape[2]):
                this = slice(column, column + 1)
                errors[..., this] = part[..., this].where(~kept[..., this], 0) / local[:, this, this]
                part[..., column:] -= errors[..., this] * local[:, this, column:]
            part.masked_fill_(~kept, 0)
            weight[..., span.stop :] -= errors @ factor[:, span, span.stop :]
        return weight / self._scale


def _inverse_factor(layer: Layer) -> Tensor:
    """The upper Cholesky factor of the inverse Gram matrix, with as little damping as will do."""
    for damping in _DAMPINGS:
        lower, failed = torch.linalg.cholesky_ex(layer.correlation(damping))
        if not failed.any():
            upper, failed = torch.linalg.cholesky_ex(torch.cholesky_inverse(lower), upper=True)
            if not failed.any():
                return upper
    raise IllConditionedError
