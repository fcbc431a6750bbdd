"""Testing checkpoints against the budget on the held-out data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, Protocol

from safetensors.torch import load_file

from evoprune.pruning.compression.member import Member
from evoprune.pruning.compression.quantization.decisions import CHOSEN_BITS
from evoprune.pruning.export.base import compressed_model
from evoprune.pruning.export.weight_files import packed_bytes
from evoprune.pruning.runtime.events import Event, plain
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import score, score_dense
from evoprune.pruning.search.context import SearchContext
from evoprune.pruning.spec.quantities import Budget
from evoprune.pruning.tasks.budgets import ESTIMATE, BudgetCheck, BudgetUse
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.training.checkpoints import Checkpoint

Place = Literal["holdout", "torch", "search"]  # The second is the held-out data in torch, where onnxruntime serves.


@dataclass(frozen=True)
class Miss:
    budget: Budget
    on: Place
    use: BudgetUse
    dense: float  # the dense model's score there


@dataclass(frozen=True)
class Trial:
    checkpoint: Checkpoint
    holdout: Scores
    spent: float  # the largest share of any budget, which holds up to 1; NaN without a budget
    cost: float  # its recipe's, or under minimize: bytes the size of its real file
    misses: tuple[Miss, ...] = ()  # one for each budget that it misses


class Serving(Protocol):
    """Another runtime than torch. Both give scores on the held-out data."""

    def dense_scores(self) -> Scores: ...

    def scores(self, checkpoints: list[Checkpoint]) -> list[Scores]: ...


class HeldOutTest:
    """Nothing scores the held-out data before the first call here, not even with the dense model."""

    def __init__(self, context: SearchContext, dense_search: Scores, serving: Serving | None = None) -> None:
        self._pool, self._emit, self._compression = context.evaluator.pool, context.emit, context.space.compression
        workload, self._confidence = context.evaluator.workload, context.spec.confidence
        self._on_search = BudgetCheck(workload.budgets, workload.metrics, dense_search)
        self._is_foreseen = context.spec.is_label_free and not context.spec.holdout and workload.validation == "search"
        self._serving = serving
        self._dense: Scores | None = None
        self.trials: list[Trial] = []  # in the order of testing

    @property
    def in_torch(self) -> BudgetCheck:
        if self._dense is None:
            (self._dense,) = self._pool.run([partial(score_dense, "holdout")])
        return replace(self._on_search, dense=self._dense, confidence=self._confidence)

    @property
    def check(self) -> BudgetCheck:
        """In the runtime that will serve the result."""
        return replace(self.in_torch, dense=self._serving.dense_scores()) if self._serving else self.in_torch

    def passes_on_search_data(self, checkpoint: Checkpoint) -> bool:
        return self._on_search.spent(checkpoint.search) <= 1

    def likely_spent(self, checkpoint: Checkpoint) -> tuple[float, float]:
        """By the search data, where that is a fair sample of what is held out."""
        return self._on_search.likely_spent(checkpoint.search) if self._is_foreseen else (0.0, math.inf)

    def measure(self, checkpoints: list[Checkpoint]) -> list[Trial]:
        """Without counting them as tested."""
        calls = [partial(_score, checkpoint.path) for checkpoint in checkpoints]
        if self._dense is None:
            self._dense, *scores = self._pool.run([partial(score_dense, "holdout"), *calls])
        else:
            scores = self._pool.run(calls)
        served = self._serving.scores(checkpoints) if self._serving else scores
        costs: Sequence[float] = self.file_bytes(checkpoints) or [each.recipe.cost for each in checkpoints]
        return [self._trial(*each) for each in zip(checkpoints, served, scores, costs, strict=True)]

    def _trial(self, checkpoint: Checkpoint, as_served: Scores, in_torch: Scores, cost: float) -> Trial:
        tests: list[tuple[Place, BudgetCheck, Scores]] = [("holdout", self.check, as_served)]
        if self._serving:  # The weights are delivered beside the served file, so both must hold.
            tests.append(("torch", self.in_torch, in_torch))
        # The smallest checkpoint that one sample's estimate lets through overshoots on average, so two must agree.
        if self._confidence <= ESTIMATE:
            tests.append(("search", self._on_search, checkpoint.search))
        shares, misses = [], dict[Budget, Miss]()
        for place, check, scores in tests:
            for budget, use in zip(check.budgets, check.uses(scores), strict=True):
                shares.append(use.spent)
                if use.spent > 1:
                    misses.setdefault(budget, Miss(budget, place, use, check.dense.value(check.metrics[budget.metric])))
        return Trial(checkpoint, as_served, max(shares, default=math.nan), cost, tuple(misses.values()))

    def file_bytes(self, checkpoints: list[Checkpoint]) -> list[int]:
        """Of their packed files, where that is the cost. Otherwise it is empty."""
        wanted = checkpoints if self._compression.coded_size else []
        return self._pool.run([partial(_packed_bytes, each.path) for each in wanted]) if wanted else []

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
        return min(passed, key=lambda trial: trial.cost, default=None)

    def _announce(self, trial: Trial) -> None:
        cost, nonzero, within = trial.cost, trial.checkpoint.nonzero, trial.spent <= 1
        data = {
            "factor": self._compression.factor(cost, nonzero),
            "budget_spent": trial.spent,
            "within_budget": within,
            "cost": cost,
            "gain": self._compression.gain(cost, nonzero),
            "lost": {
                "search": self._on_search.lost(trial.checkpoint.search),
                "holdout": self.check.lost(trial.holdout),
            },
        }
        message = f"{data['gain']} {'meets' if within else 'misses'} the budget"
        self._emit(Event("verify", "rung", message, data=plain(data)))


def _packed_bytes(path: Path, member: Member) -> int:
    return packed_bytes(compressed_model(member.workload.dense, member.compression, load_file(path)))


def _score(path: Path, replica: Replica) -> Scores:
    tensors = load_file(path)
    tensors.pop(CHOSEN_BITS, None)  # In torch the weights are served with exact activations.
    replica.student.load(tensors)
    return score(replica.student, replica.teacher, "holdout", decode=replica.workload.decodes)
