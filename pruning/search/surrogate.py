"""A cheap model of the divergence, fitted to the candidates that were scored, by which others are screened.

Each group adds a loss that is a power of its density, D(x) = D_0 + sum of a_g exp(-s (x_g - c_g)) around a centre c.
The prior is that the centre is the best point at its cost, which makes each a_g that group's share of the cost.
"""

import numpy as np

from evoprune.pruning.runtime.snapshots import SurrogateData
from evoprune.pruning.search.evaluator import TYPICAL_SLOPE
from evoprune.pruning.tasks.scores import Array

_NOISE = 0.04  # in log divergence: what no smooth model of the candidates explains
_FLOOR_SHARE = 0.02
_GROUP_SPREAD, _FLOOR_SPREAD, _SLOPE_SPREAD = 1.0, 2.0, 0.3  # of the priors, in logs
_STEPS, _LONGEST_STEP = 10, 1.0
_MOST_SEEN = 600
_FAR = 3.0  # Candidates that are so much worse than the best say little about its surroundings.


class Surrogate:
    def __init__(self, centre: Array, shares: Array) -> None:
        """`shares` is how much of the cost lies with each group at the centre."""
        self._centre, self._log_shares = centre, np.log(shares / shares.sum())
        self._points, self._values = list[Array](), list[float]()
        self._logs = np.append(self._log_shares, np.log(_FLOOR_SHARE))  # log a_g, and log D_0
        self._slope = TYPICAL_SLOPE

    def state(self) -> SurrogateData:
        return SurrogateData(points=[point.tolist() for point in self._points], log_divergences=self._values)

    def restore(self, state: SurrogateData) -> None:
        self._points, self._values = [], []
        self.learn(np.array(state.points), np.array(state.log_divergences))

    def learn(self, points: Array, log_divergences: Array) -> None:
        """The fit depends only on all that was seen, and not on earlier fits."""
        seen, count = {tuple(each.tolist()) for each in self._points}, len(self._points)
        for point, value in zip(points, log_divergences, strict=True):
            if np.isfinite(value) and (key := tuple(point.tolist())) not in seen:
                seen.add(key)
                self._points.append(point)
                self._values.append(float(value))
        if len(self._points) > count:
            del self._points[:-_MOST_SEEN], self._values[:-_MOST_SEEN]
            near = np.array(self._values) < min(self._values) + _FAR
            self._fit(np.array(self._points)[near] - self._centre, np.array(self._values)[near])

    def predict(self, points: Array) -> Array:
        """The log divergence of each row."""
        return _log_sum(_terms(self._logs, self._slope, points - self._centre))

    def best(self, stride: float = 1.0) -> Array:
        """Where every group's last weight is worth the same, up to a common shift. `stride` scales the way there."""
        moves = (self._logs[:-1] - self._log_shares) / (1 + self._slope)
        return self._centre + stride * (moves - np.exp(self._log_shares) @ moves)

    def _fit(self, moves: Array, values: Array) -> None:
        """Gauss-Newton on the logs of all parameters."""
        scale = np.median(values - _log_sum(_terms(np.append(self._log_shares, -np.inf), TYPICAL_SLOPE, moves)))
        prior = np.append(scale + self._log_shares, [scale + np.log(_FLOOR_SHARE), np.log(TYPICAL_SLOPE)])
        precision = np.append(np.full(len(self._centre), _GROUP_SPREAD), [_FLOOR_SPREAD, _SLOPE_SPREAD]) ** -2.0
        fitted = prior.copy()
        for _ in range(_STEPS):
            terms = _terms(fitted[:-1], slope := np.exp(fitted[-1]), moves)
            weights = np.exp(terms - (predicted := _log_sum(terms))[:, None])
            jacobian = np.column_stack([weights, -slope * (weights[:, :-1] * moves).sum(1)]) / _NOISE
            pull = jacobian.T @ (values - predicted) / _NOISE + precision * (prior - fitted)
            step = np.linalg.solve(jacobian.T @ jacobian + np.diag(precision), pull)
            fitted += step / max(1.0, np.abs(step).max() / _LONGEST_STEP)
        self._logs, self._slope = fitted[:-1], float(np.exp(fitted[-1]))


def _terms(logs: Array, slope: float, moves: Array) -> Array:
    """[candidates, groups + 1]: the log of what each group adds, and of the floor."""
    return logs - slope * np.column_stack([moves, np.zeros(len(moves))])


def _log_sum(terms: Array) -> Array:
    """Of each row. On a few groups, SciPy's checks take ten times as long as this, and the members wait for it."""
    largest = terms.max(1)
    return largest + np.log(np.exp(terms - largest[:, None]).sum(1))
