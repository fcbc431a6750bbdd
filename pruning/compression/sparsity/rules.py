"""Fixed rules that share out a number of weights among the layers."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.compression.base import Rule, Source
from evoprune.pruning.compression.sparsity.statistics import read_statistics
from evoprune.pruning.models.parallel import in_threads
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.tasks.scores import Array

_CURVE_POINTS = 512
_SAMPLED_FROM, _SAMPLE = 1 << 22, 1 << 20  # Of billions of weights, sorting all would take longer than the search.
_DAMPING = 0.3  # of the mean, added to each input's and each output's share, which are noisy
_CURVATURE = "energy", "sensitivity"
Curve = tuple[Array, Array]  # the log score of the last weight kept, rising, and the log of how many are kept
LogShares = Callable[[list[float]], Array]  # from a count for each weight to the log of each group's density


def magnitude_rules(weights: list[Weight], source: Source, log_shares: LogShares) -> dict[str, Rule]:
    """Fixed rules for single weights. Most give every weight a score, and keep those above one threshold."""
    curves = partial(in_threads, partial(_magnitude_curves, source), weights, _size_bytes(weights))
    magnitude, lamp = (list(each) for each in zip(*source.remembered("magnitude curves", curves), strict=True))
    uniform = log_shares([weight.size for weight in weights])
    erk = log_shares([sum(weight.shape) for weight in weights])  # Erdos-Renyi-Kernel (Evci and others, 2020)
    return {
        "lamp": _above_one_threshold(lamp, log_shares),
        "uniform": lambda _: uniform,
        "erk": lambda _: erk,
        "global": _above_one_threshold(magnitude, log_shares),
    }


def brain_damage_rule(weights: list[Weight], source: Source, log_shares: LogShares, minimized: str) -> Rule | None:
    """Optimal Brain Damage (LeCun and others, 1990), if calibration found every layer's curvature."""
    found = in_threads(lambda pair: _saliency_curve(source, *pair, minimized), enumerate(weights), _size_bytes(weights))
    curves = [curve for curve in found if curve is not None]
    return _above_one_threshold(curves, log_shares) if len(curves) == len(weights) else None


def _magnitude_curves(source: Source, weight: Weight) -> tuple[Curve, Curve]:
    """By magnitude, and by LAMP (Lee and others, 2021): each square over the sum of those at least as large."""
    falling, nonzero = _falling(source.tensor(weight.name))
    squares = falling**2 + 1e-300
    return _curve(squares, nonzero), _curve(squares / squares.cumsum() * (len(squares) / nonzero), nonzero)


def _saliency_curve(source: Source, index: int, weight: Weight, minimized: str) -> Curve | None:
    statistics = read_statistics(source, index, with_matrices=False)
    if weight.layout.embeds or not all(key in statistics and statistics[key].any() for key in _CURVATURE):
        return None
    energy, sensitivity = (statistics[key] for key in _CURVATURE)
    # The sensitivities already hold the inputs' total energy.
    inputs, outputs = (each + _DAMPING * each.mean() for each in (energy / energy.sum(), sensitivity))
    squares = weight.layout.matrices(source.tensor(weight.name)).to(torch.float32, copy=True).square_()
    saliencies, nonzero = _falling(squares.mul_(inputs.unsqueeze(1)).mul_(outputs.unsqueeze(2)))
    return _curve(saliencies / weight.price(minimized), nonzero)


def _size_bytes(weights: list[Weight]) -> int:
    return sum(4 * weight.size for weight in weights)


def _above_one_threshold(curves: list[Curve], log_shares: LogShares) -> Rule:
    lowest, highest = min(scores[0] for scores, _ in curves) - 1, max(scores[-1] for scores, _ in curves) + 1

    def rule(strength: float) -> Array:
        threshold = lowest + strength * (highest - lowest)
        return log_shares([np.exp(np.interp(threshold, scores, counts)) for scores, counts in curves])

    return rule


def _falling(scores: Tensor) -> tuple[Array, int]:
    """The sizes of the non-zero scores, or of a sample of them, and how many there are."""
    flat, nonzero = scores.flatten(), max(int(scores.count_nonzero()), 1)
    if nonzero > _SAMPLED_FROM:
        flat = flat[np.sort(np.random.default_rng(0).integers(0, len(flat), _SAMPLE))]
    count = max(1, round(nonzero * len(flat) / scores.numel()))
    return np.sort(flat.float().abs().numpy())[::-1][:count].astype(np.float64), nonzero


def _curve(falling: Array, nonzero: int) -> Curve:
    kept = np.unique(np.geomspace(1, len(falling), _CURVE_POINTS).round().astype(np.int64))[::-1]
    return np.log(falling[kept - 1] + 1e-300), np.log(kept * (nonzero / len(falling)))
