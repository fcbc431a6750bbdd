"""Compression at equal loss on the test file."""

import math
from collections.abc import Callable

import numpy as np

from benchmarks.peers.session import Point

_SLOPE, _SLOPE_WEIGHT = 1.7, 0.3  # a prior on how log loss grows with log compression, for when the points are noisy


def bisected(measure: Callable[[float], Point], allowed: float, steps: int = 5, most: float = 32) -> float:
    """For a method that is quick to try: the compression at which its loss is `allowed`."""
    within, over = (1.0, 0.0), (most, math.inf)
    for _ in range(steps):
        point = measure(math.sqrt(within[0] * over[0]))
        within, over = (point, over) if point[1] <= allowed else (within, point)
    return within[0] + (over[0] - within[0]) * (allowed - within[1]) / (over[1] - within[1])


def fitted(points: dict[str, list[Point]], allowed: float) -> dict[str, float]:
    """For methods with a few costly points each: parallel lines of log loss against log compression."""
    rows = [[*(name == each for each in points), math.log(size)] for name in points for size, _ in points[name]]
    losses = [math.log(max(loss / allowed, 0.1)) for each in points.values() for _, loss in each]
    rows, losses = [*rows, [0.0] * len(points) + [_SLOPE_WEIGHT]], [*losses, _SLOPE_WEIGHT * _SLOPE]
    *heights, slope = np.linalg.lstsq(np.array(rows), np.array(losses))[0]
    return {name: math.exp(-height / slope) for name, height in zip(points, heights, strict=True)}
