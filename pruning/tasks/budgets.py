"""Paired estimates of what a candidate loses against the dense model, and budgets on them."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from evoprune.pruning.spec.metrics import METRICS, Metric
from evoprune.pruning.spec.quantities import Budget
from evoprune.pruning.tasks.scores import Scores


@dataclass(frozen=True)
class Loss:
    """How much worse than dense a candidate is, in the metric's units: positive is worse, for every metric."""

    metric: Metric
    dense_mean: float
    worsening: float  # of the observation's mean
    deviation: float  # of one row's worsening
    spread: float  # how much one row could plausibly worsen
    rows: int

    @classmethod
    def between(cls, metric: Metric, dense: Scores, pruned: Scores) -> "Loss":
        before, after, counts = dense.sums[metric.observation], pruned.sums[metric.observation], dense.counts
        dense_mean, rows = dense.mean(metric.observation), len(counts)
        if not np.isfinite(after).all():
            return cls(metric, dense_mean, math.inf, 0.0, 0.0, rows)
        worse = before - after if metric.higher_is_better else after - before
        worsening = float(worse.sum() / counts.sum())
        # A ratio estimator over whole rows, since the tokens of one window are not independent.
        deviation = float((worse - worsening * counts).std(ddof=1) / counts.mean()) if rows > 1 else 0.0
        if metric.spread is None:
            spread = float((before - dense_mean * counts).std() / counts.mean())
        else:
            spread = metric.spread / math.sqrt(counts.mean())
        return cls(metric, dense_mean, worsening, deviation, spread, rows)

    @property
    def dense(self) -> float:
        return self.metric.from_mean(self.dense_mean)

    @property
    def estimate(self) -> float:
        return self._in_units(self.worsening)

    def upper(self, confidence: float, rows: int | None = None) -> float:
        """The one-sided bound; with `rows`, the bound that a sample of that size should give."""
        return self._in_units(self.worsening + self._margin(confidence, rows or self.rows))

    def interval(self, confidence: float = 0.95) -> tuple[float, float]:
        margin = self._margin((1 + confidence) / 2, self.rows)
        return self._in_units(self.worsening - margin), self._in_units(self.worsening + margin)

    def _margin(self, confidence: float, rows: int) -> float:
        """Wilson's score bound around Student's: it keeps a width of t^2 / rows where no prediction differs."""
        t = float(stdtrit(max(rows - 1, 1), confidence))
        unseen = t * t * self.spread / (2 * rows)
        return unseen + math.sqrt((t * self.deviation) ** 2 / rows + unseen**2)

    def _in_units(self, worsening: float) -> float:
        if not self.metric.exponential or math.isinf(worsening):
            return worsening
        return self.metric.from_mean(self.dense_mean + worsening) - self.dense


@dataclass(frozen=True)
class Judge:
    """The budgets, against the dense model's scores on one split."""

    budgets: list[Budget]
    metrics: dict[str, Metric]
    dense: Scores
    confidence: float | None = None
    rows: int | None = None  # judge as if the sample had this size

    def spent(self, pruned: Scores) -> float:
        """The largest share of any budget that the candidate spends. It is within budget up to 1."""
        shares = []
        for budget in self.budgets:
            loss = Loss.between(self.metrics[budget.metric], self.dense, pruned)
            lost = loss.upper(self.confidence, self.rows) if self.confidence else loss.estimate
            allowed = budget.allowed(loss.dense)
            # Rounded, so that losing exactly the budget is not decided by the last bit.
            shares.append(round(lost / allowed, 9) if allowed else 0.0 if lost <= 0 else 2 + lost)
        return max(shares)

    def lost(self, pruned: Scores) -> float:
        """The estimated loss under the first budget, in that budget's unit."""
        loss = Loss.between(self.metrics[self.budgets[0].metric], self.dense, pruned)
        return self.budgets[0].in_unit(loss.estimate, loss.dense)


def resolution(budget: Budget, metric: Metric, dense: Scores, rows: int, confidence: float) -> Budget:
    """The tightest budget that `rows` held-out rows can confirm: their bound when no prediction differs."""
    loss = Loss.between(metric, dense, dense)
    return Budget(budget.metric, float(f"{budget.in_unit(loss.upper(confidence, rows), loss.dense):.2g}"), budget.unit)


def without_decoding(budgets: list[Budget], metrics: dict[str, Metric], dense: Scores) -> list[Budget]:
    """Budgets that teacher-forced scores can answer. A point of BLEU goes with about a point of token accuracy."""
    return [
        Budget(metric.stand_in, budget.allowed(metric.value(dense)), "pt")
        if (metric := metrics[budget.metric]).stand_in is not None
        else budget
        for budget in budgets
    ]


def metrics_for(names: tuple[str, ...], own: Metric | None) -> dict[str, Metric]:
    return {name: METRICS[name] for name in names} | ({own.name: own} if own else {})
