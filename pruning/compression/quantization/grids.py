"""Rounding a layer to a grid: each weight becomes a whole number, its *code*, times the *step* of its output channel.

Grids are symmetric, so zeros stay zeros. Matrices are [blocks, outputs, inputs], and steps [blocks, outputs, 1].
"""

import torch
from torch import Tensor

from evoprune.pruning.models.precision import with_mantissa

_TRIED_CLIPS = 12  # each a quarter of an octave below the last
_SAMPLED_COLUMNS = 256  # of a dense matrix, to choose among those
_LEAST_WEIGHTS_PER_STEP = 48  # In sparser rows, a step for each would take more room than it saves.
_SWEEPS, _SPAN, _DAMPING = 2, 128, 0.01


def largest_code(bits: int) -> int:
    return (1 << (bits - 1)) - 1


def int8_steps(matrices: Tensor, largest: int) -> Tensor:
    """Each channel's largest weight gets the largest code, so that onnxruntime's quantiser finds the same grid."""
    return with_mantissa(_or_one(matrices.abs().amax(2, keepdim=True)) / largest, 15)


def best_steps(matrices: Tensor, largest: int) -> Tensor:
    """With the least squared error, which clips a few outliers. Two bits of mantissa make them cheap to store."""
    nonzero = matrices != 0
    if nonzero.sum() < _LEAST_WEIGHTS_PER_STEP * nonzero.any(2).sum():
        return _best_steps(matrices[nonzero][None, None], largest).expand(*matrices.shape[:2], 1).contiguous()
    return _best_steps(matrices, largest)


def _best_steps(matrices: Tensor, largest: int) -> Tensor:
    widest = _or_one(matrices.abs().amax(2, keepdim=True)) / largest
    if len(matrices[0]) > _SAMPLED_COLUMNS < matrices.shape[2] and largest < 16 and matrices.all():
        matrices = matrices[..., :: matrices.shape[2] // _SAMPLED_COLUMNS]
    tried = torch.stack([with_mantissa(widest * 2 ** (0.125 - index / 4), 2) for index in range(_TRIED_CLIPS)])
    errors = torch.stack([(nearest(matrices, each, largest) - matrices).square_().sum(2, True) for each in tried])
    return tried.gather(0, errors.argmin(0, keepdim=True))[0]


def _or_one(sizes: Tensor) -> Tensor:
    """An empty row needs a step too."""
    return sizes.where(sizes > 1e-30, 1.0)


def nearest(matrices: Tensor, steps: Tensor, largest: int) -> Tensor:
    return (matrices / steps).round_().clamp_(-largest, largest).mul_(steps)


def compensated(matrices: Tensor, steps: Tensor, largest: int, gram: Tensor) -> Tensor:
    """Rounded so that the layer's outputs change least, given the Gram matrix of its inputs.

    This is coordinate descent from the nearest codes (QuantEase; Behdin and others, 2023): each weight in turn takes
    the code that best makes up for the errors of the others. Unlike GPTQ, it keeps a sparse mask exactly.
    """
    wanted, gram = matrices / steps, gram.clone()
    curvature = gram.diagonal(dim1=1, dim2=2)
    curvature += _DAMPING * curvature.mean(1, keepdim=True) + 1e-30
    gram /= curvature.unsqueeze(2).clone()
    # Inputs come first, so that each turn works on adjacent values.
    wanted = wanted.mT.contiguous()
    codes = wanted.round().clamp_(-largest, largest)
    movable = (wanted != 0) & (codes.abs() < codes.abs().amax(1, keepdim=True).clamp(min=largest))
    columns = movable.any(2).any(0).tolist()
    for _ in range(_SWEEPS):
        for start in range(0, len(columns), _SPAN):
            span = slice(start, start + _SPAN)
            slopes, local = gram[:, span] @ (codes - wanted), gram[:, span, span]
            for place in (place for place, moves in enumerate(columns[span]) if moves):
                code = codes[:, start + place]
                best = (code - slopes[:, place]).round_().clamp_(-largest, largest)
                change = (best - code) * movable[:, start + place]
                code += change
                slopes[:, place:].baddbmm_(local[:, place:, place : place + 1], change.unsqueeze(1))
    return codes.mT * steps
