"""What a model loses against the dense one on the same rows, with confidence bounds, and budgets on that loss."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import stdtrit

from evoprune.pruning.spec.metrics import Metric
from evoprune.pruning.spec.quantities import Budget
from evoprune.pruning.tasks.scores import Scores

ESTIMATE = 0.5  # the confidence at which the bound is the estimate itself
SURELY_WITHIN = 0.85  # of a budget. The rest is for what the served file loses beside the checkpoint.
# Near ties flip at once, so changed answers grow about as this power of the divergence. For the reranker in
# benchmarks/unlabelled it is a half.
_POWER_OF_CHANGES = 0.6
_TAIL = 3.0  # With it, a 90% bound holds on 200 log-normal losses with a sigma of 1.5.


@dataclass(frozen=True)
class Loss:
    """How much worse than the dense model another is, in the metric's units: positive is worse, for every metric."""

    metric: Metric
    dense_mean: float
    worsening: float  # of the observation's mean
    deviation: float  # of one row's worsening
    spread: float  # how much one row could plausibly worsen
    rows: int

    @classmethod
    def between(cls, metric: Metric, dense: Scores, pruned: Scores) -> Self:
        before, after, counts = dense.sums[metric.observation], pruned.sums[metric.observation], dense.counts
        dense_mean, rows = dense.mean(metric.observation), len(counts)
        if not np.isfinite(after).all():
            return cls(metric, dense_mean, math.inf, 0.0, 0.0, rows)
        worse = before - after if metric.higher_is_better else after - before
        worsening = float(worse.sum() / counts.sum())
        # A ratio estimator over whole rows, since the tokens of one window are not independent.
        deviation = float((worse - worsening * counts).std(ddof=1) / counts.mean()) if rows > 1 else 0.0
        if metric.spread is None and metric.label_free:
            # A few rows lose much, and a sample that lacks them looks both good and certain.
            large = np.abs(worse**3).sum() / max(np.square(worse).sum(), 1e-300)
            spread = float(_TAIL * large / counts.mean())
        elif metric.spread is None:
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

    def scaled(self, factor: float) -> Self:
        """What a model that is so many times as far from the dense one should lose.

        The share of predictions that change grows with the divergence, and so does the variance of their sum.
        """
        return replace(self, worsening=factor * self.worsening, deviation=math.sqrt(factor) * self.deviation)

    def _margin(self, confidence: float, rows: int) -> float:
        """Wilson's score bound around Student's t: it keeps a width of t^2 / rows where no prediction differs."""
        if confidence == ESTIMATE:
            return 0.0
        t = float(stdtrit(max(rows - 1, 1), confidence))
        unseen = t * t * self.spread / (2 * rows)
        return unseen + math.sqrt((t * self.deviation) ** 2 / rows + unseen**2)

    def _in_units(self, worsening: float) -> float:
        if self.metric.transform is None or math.isinf(worsening):
            return worsening
        return self.metric.from_mean(self.dense_mean + worsening) - self.dense


@dataclass(frozen=True)
class BudgetUse:
    """One budget and what a model uses of it, in the metric's own units."""

    metric: str
    allowed: float
    used: float
    bound: float

    @property
    def spent(self) -> float:
        """The share of the budget that the bound takes. It holds up to 1."""
        if not self.allowed:
            return 0.0 if self.bound <= 0 else 2 + self.bound
        return round(self.bound / self.allowed, 9)  # so that losing exactly the budget is not decided by the last bit


@dataclass(frozen=True)
class BudgetCheck:
    """The budgets, against the dense model's scores on one split."""

    budgets: list[Budget]
    metrics: dict[str, Metric]
    dense: Scores
    confidence: float = ESTIMATE
    rows: int | None = None  # To foresee the held-out test from other rows, the bound is for a sample of this size.

    def uses(self, pruned: Scores) -> list[BudgetUse]:
        return [self._use(budget, self._loss(budget, pruned)) for budget in self.budgets]

    def spent(self, pruned: Scores) -> float:
        """The largest share of any budget. All must hold, so they need no correction for multiple tests."""
        return max(use.spent for use in self.uses(pruned))

    def lost(self, pruned: Scores) -> float:
        """The estimated loss under the first budget, in that budget's unit."""
        loss = self._loss(self.budgets[0], pruned)
        return self.budgets[0].in_unit(loss.estimate, loss.dense)

    def margin(self, pruned: Scores) -> float:
        """How much more of a budget the bound takes than the estimate."""
        return self.spent(pruned) - replace(self, confidence=ESTIMATE).spent(pruned)

    def noise(self, pruned: Scores) -> float:
        """About four standard errors of the estimate, as a share of the budget."""
        margin = replace(self, confidence=0.9, rows=None).margin(pruned)
        return 3 * margin if math.isfinite(margin) else math.inf

    def likely_spent(self, pruned: Scores) -> tuple[float, float]:
        """The least and the most that other rows of this kind are likely to take."""
        estimate, noise = replace(self, confidence=ESTIMATE).spent(pruned), self.noise(pruned)
        return (estimate - noise, estimate + noise) if math.isfinite(estimate) else (estimate, estimate)

    def clearly_spent(self, pruned: Scores) -> float:
        """The estimated loss over one that this split can tell from noise, which is from one to three budgets."""
        shares = []
        for use in replace(self, confidence=0.9, rows=None).uses(pruned):
            clear = min(max(3 * (use.bound - use.used), use.allowed), 3 * use.allowed) if use.used < math.inf else 1
            shares.append(BudgetUse(use.metric, clear, use.used, use.used).spent)
        return max(shares)

    def allowed_divergence(self, candidates: list[Scores], reach: float = 4.0) -> float:
        """At which the first budget runs out, if losses grow with it from what they are in these candidates.

        It is at most `reach` times theirs.
        """
        known = [each for each in candidates if 0 < each.divergence < math.inf]
        if not known:
            return 0.0 if any(each.divergence for each in candidates) else math.inf
        total, per_divergence = sum(each.divergence for each in known), []
        for budget in self.budgets:
            losses = [self._loss(budget, each) for each in known]
            worsening, deviation = sum(each.worsening for each in losses), math.hypot(*(e.deviation for e in losses))
            pooled = replace(losses[0], worsening=max(worsening, 0.0), deviation=deviation)
            power = _POWER_OF_CHANGES if pooled.metric.label_free and pooled.metric.spread else 1.0
            per_divergence.append((budget, pooled.scaled(1 / sum(each.divergence**power for each in known)), power))
        tried = np.geomspace(1e-4, reach, 256) * total / len(known)  # about 4% apart

        def is_over(divergence: float) -> bool:
            uses = (self._use(budget, loss.scaled(divergence**power)) for budget, loss, power in per_divergence)
            return any(use.spent > 1 for use in uses)

        return float(tried[max(bisect_left(tried, True, key=is_over) - 1, 0)])

    def without_decoding(self) -> Self:
        """With budgets that teacher-forced scores answer. A point of BLEU goes with about one of token accuracy."""
        budgets = []
        for budget in self.budgets:
            metric = self.metrics[budget.metric]
            if metric.stand_in:
                budget = Budget(metric.stand_in, budget.allowed(self.dense.value(metric)), "pt")
            budgets.append(budget)
        return replace(self, budgets=budgets)

    def _loss(self, budget: Budget, pruned: Scores) -> Loss:
        return Loss.between(self.metrics[budget.metric], self.dense, pruned)

    def _use(self, budget: Budget, loss: Loss) -> BudgetUse:
        return BudgetUse(
            budget.metric, budget.allowed(loss.dense), loss.estimate, loss.upper(self.confidence, self.rows)
        )


def tightest_budget(budget: Budget, metric: Metric, dense: Scores, rows: int, confidence: float) -> Budget:
    """The least that `rows` held-out rows can confirm, in that budget's unit: the bound when no prediction differs."""
    loss = Loss.between(metric, dense, dense)
    amount = budget.in_unit(loss.upper(confidence, rows), loss.dense)
    return Budget(budget.metric, float(f"{amount:.2g}"), budget.unit)
