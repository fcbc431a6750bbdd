"""Testing checkpoints against the budget on the held-out data."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from evoprune.pruning.runtime.events import Event, plain
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import score, score_dense
from evoprune.pruning.search.context import SearchContext
from evoprune.pruning.tasks.budgets import ESTIMATE, BudgetCheck
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.training.checkpoints import Checkpoint


@dataclass(frozen=True)
class Trial:
    checkpoint: Checkpoint
    holdout: Scores
    spent: float  # the largest share of any budget, which holds up to 1; NaN without a budget


class HeldOutTest:
    """Nothing scores the held-out data before the first call here, not even with the dense model."""

    def __init__(self, context: SearchContext, dense_search: Scores) -> None:
        self._pool, self._emit, self._compression = context.evaluator.pool, context.emit, context.space.compression
        workload, self._confidence = context.evaluator.workload, context.spec.confidence
        self._on_search = BudgetCheck(workload.budgets, workload.metrics, dense_search)
        self._dense: Scores | None = None
        self.trials: list[Trial] = []  # in the order of testing

    @property
    def dense(self) -> Scores:
        if self._dense is None:
            (self._dense,) = self._pool.run([partial(score_dense, "holdout")])
        return self._dense

    @property
    def check(self) -> BudgetCheck:
        return replace(self._on_search, dense=self.dense, confidence=self._confidence)

    def spent(self, search: Scores, holdout: Scores) -> float:
        if not self._on_search.budgets:
            return math.nan
        if self._confidence > ESTIMATE:
            return self.check.spent(holdout)
        # The smallest checkpoint that one sample's estimate lets through overshoots on average, so two must agree.
        return max(self._on_search.spent(search), self.check.spent(holdout))

    def passes_on_search_data(self, checkpoint: Checkpoint) -> bool:
        return self._on_search.spent(checkpoint.search) <= 1

    def measure(self, checkpoints: list[Checkpoint]) -> list[Trial]:
        """Without counting them as tested."""
        calls = [partial(_score, checkpoint.path) for checkpoint in checkpoints]
        if self._dense is None:
            self._dense, *scores = self._pool.run([partial(score_dense, "holdout"), *calls])
        else:
            scores = self._pool.run(calls)
        pairs = zip(checkpoints, scores, strict=True)
        return [Trial(checkpoint, each, self.spent(checkpoint.search, each)) for checkpoint, each in pairs]

    def test(self, checkpoints: list[Checkpoint]) -> list[Trial]:
        """They run side by side. Under a bound, those after the first miss do not count."""
        trials = []
        for trial in self.measure(checkpoints):
            trials.append(trial)
            self._announce(trial)
            if trial.spent > 1 and self._confidence > ESTIMATE:
                break
        self.trials += trials
        return trials

    def smallest_pass(self) -> Trial | None:
        passed = [trial for trial in self.trials if trial.spent <= 1]
        return min(passed, key=lambda trial: trial.checkpoint.recipe.cost, default=None)

    def _announce(self, trial: Trial) -> None:
        cost, within = trial.checkpoint.recipe.cost, trial.spent <= 1
        data = {
            "factor": self._compression.dense_cost / cost,
            "budget_spent": trial.spent,
            "within_budget": within,
            "cost": cost,
            "gain": self._compression.gain(cost),
            "lost": {
                "search": self._on_search.lost(trial.checkpoint.search),
                "holdout": self.check.lost(trial.holdout),
            },
        }
        message = f"{data['gain']} {'meets' if within else 'misses'} the budget"
        self._emit(Event("verify", "rung", message, data=plain(data)))


def _score(path: Path, replica: Replica) -> Scores:
    replica.student.load(load_file(path))
    return score(replica.student, replica.teacher, "holdout", decode=replica.workload.decodes)
