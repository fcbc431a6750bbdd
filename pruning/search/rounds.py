"""Rounds of search and retraining. Each goes on from the last that recovered, and only the search data judges them.

A *step* is the log of the ratio between two costs.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from evoprune.pruning.compression.base import Recipe
from evoprune.pruning.runtime.events import Kind, Phase, round_event
from evoprune.pruning.runtime.snapshots import Purpose
from evoprune.pruning.runtime.teams import run_in_teams
from evoprune.pruning.search.context import Search, SearchContext, SearchResult
from evoprune.pruning.search.pacing import next_cost
from evoprune.pruning.search.space import Space
from evoprune.pruning.search.store import CheckpointStore
from evoprune.pruning.tasks.budgets import BudgetCheck
from evoprune.pruning.tasks.scores import Array, Scores
from evoprune.pruning.training.checkpoints import Checkpoint, build_retrained
from evoprune.pruning.training.retraining import Retraining
from evoprune.pruning.training.teacher_outputs import record_outputs

Status = Literal["recovered", "missed", "diverged"]
_VERBS = {"recovered": "recovered", "missed": "did not recover", "diverged": "diverged"}
_ROUNDS_SHARE, _SEARCH_SHARE = 0.7, 0.25  # under a time limit: of what remains, and of one round's time
# The pace was tuned on the workloads of benchmarks/retraining.py.
FIRST_STEP, _SHORTEST_PLANNED_STEP, _LEAST_STEP = math.log(2), 0.08, 0.025
_BUDGETS_PER_STEP = 1.8  # Near its end, a budget is spent about this fast by a step of 1.
_NEAR_MISS = 1.6  # budgets


@dataclass(frozen=True)
class Round:
    number: int
    checkpoint: Checkpoint
    status: Status
    spent: float  # of the budget, on the search data; NaN under a target
    settings: Retraining
    origin: str  # of its rates


@dataclass(frozen=True)
class History:
    first: SearchResult  # on the dense model
    start: Checkpoint  # its recipe at a cost that needs no retraining, from which the first round starts
    rounds: list[Round]
    closing: Checkpoint | None  # where the rounds fell short of a target: the last good one, pruned the rest of the way

    @property
    def recovered(self) -> list[Round]:
        """From the largest to the smallest."""
        return [each for each in self.rounds if each.status == "recovered"]


def task_loss(scores: Scores) -> float:
    """Or, where the task has none, the divergence. Lower is better."""
    return scores.mean("loss") if "loss" in scores.sums else scores.divergence


def step_after_recovery(spent: float, rounds_left: int) -> float:
    """`spent` is the share of the budget that the round used. A miss costs less while rounds remain to retry it."""
    daring = 1 + 0.4 * min(max(rounds_left - 1, 0), 2)
    return min(daring * max((1 - spent) / _BUDGETS_PER_STEP, _SHORTEST_PLANNED_STEP), FIRST_STEP)


def step_after_miss(step: float, spent_before: float, spent: float) -> float:
    """From the last good round again: a little short of where the line between the two leaves the budget."""
    share = 0.8 * (1 - spent_before) / max(spent - spent_before, 1e-9)
    return step * min(max(share, 0.35), 0.7)


class Rounds:
    def __init__(
        self,
        context: SearchContext,
        store: CheckpointStore,
        search: Search,
        check: BudgetCheck | None,
        uses_labels: bool,
        warn: Callable[[list[str]], None],
    ) -> None:
        """`check` is on all the search data. Without one, the rounds head for `context.cost`."""
        self._context, self._store, self._search, self._check = context, store, search, check
        self._uses_labels, self._warn = uses_labels, warn
        self._spec, self._clock = context.spec, context.clock
        self._pool, self._workload = context.evaluator.pool, context.evaluator.workload
        self._compression, self._target = context.space.compression, context.cost
        self._end = self._deadline = self._clock.share(_ROUNDS_SHARE)
        self._number, self._divergences = 0, 0
        self._contexts: dict[Path, SearchContext] = {}
        self.search_seconds, self.generations, self.epochs = 0.0, 0, 0.0

    @property
    def evaluations(self) -> int:
        """Of the searches on checkpoints."""
        return sum(each.evaluator.evaluations for each in self._contexts.values())

    def run(self) -> History:
        # Classic prunes to the end of the budget and no further, as it was published.
        context, step = self._context, 0.0 if self._spec.search == "classic" else FIRST_STEP
        dense_cost = self._compression.dense_cost
        if self._spec.epochs >= 1:
            record_outputs(self._pool, len(self._workload.splits["train"]))
        self._begin(1)
        first = found = self._find(replace(context, reach=math.exp(-step)), self._next_cost(dense_cost, None))
        start = base = self._refit(None, context.space.recipe_at(first.point, first.cost * math.exp(step)), "start")
        rounds, spent_before = list[Round](), 0.5
        recipe = context.space.recipe_at(found.point, found.cost)
        while recipe.cost < dense_cost:
            last = self._round(base, recipe, found.origin, context)
            rounds.append(last)
            # Later rounds build on earlier training. A gentler first round would start over, and be as short of it.
            if last.number == 1 and last.status == "missed" and last.spent <= _NEAR_MISS and self._goes_on(last, step):
                self._begin(2, "going on from the last, which came close")
                last = self._round(
                    last.checkpoint, last.checkpoint.recipe, found.origin, self.context_on(last.checkpoint)
                )
                rounds.append(last)
            if last.status == "recovered":
                base, spent_before = last.checkpoint, self._steadied(last)
                step = step_after_recovery(spent_before, self._spec.rounds - last.number)
            elif last.status == "missed":
                step = step_after_miss(step, spent_before, last.spent)
            if not self._goes_on(last, step):
                break
            self._begin(last.number + 1)
            context = self.context_on(base)
            found = self._find(context, self._next_cost(base.recipe.cost, step), found.point)
            recipe = context.space.recipe_at(found.point, found.cost)
            if base is not start and recipe.cost >= base.recipe.cost:
                break
        return History(first, start, rounds, self._close(None if base is start else base, found.point))

    def space_on(self, base: Checkpoint) -> Space:
        return self._store.space_on(base)

    def context_on(self, base: Checkpoint) -> SearchContext:
        """For a search that starts from that checkpoint, which is calibrated for it."""
        if base.path not in self._contexts:
            deadline = self._clock.share(_SEARCH_SHARE / 2 / self._spec.rounds)
            self._contexts[base.path] = self._store.context_on(base, deadline)
        return self._contexts[base.path]

    def _say(self, phase: Phase, kind: Kind, message: str, **data: Any) -> None:
        self._context.emit(round_event(self._number, self._spec.rounds, phase, kind, message, data))

    def _begin(self, number: int, doing: str = "searching the rates") -> None:
        self._number, self._deadline = number, self._end.share(1 / (self._spec.rounds - number + 1))
        self._say("search", "phase", doing)

    def _next_cost(self, cost: float, step: float | None) -> float | None:
        if self._target:
            return next_cost(cost, self._target, self._spec.rounds - self._number + 1)
        return None if step is None else cost * math.exp(-step)

    def _find(self, context: SearchContext, cost: float | None, start: Array | None = None) -> SearchResult:
        began, deadline = time.time(), self._deadline.share(_SEARCH_SHARE)
        self._pool.results.clear()
        found = self._search(replace(context, round=self._number, cost=cost, start=start, deadline=deadline))
        self.search_seconds += time.time() - began
        self.generations += found.generations
        return found

    def _round(self, base: Checkpoint, recipe: Recipe, origin: str, context: SearchContext) -> Round:
        (untrained,) = context.evaluator.scores([recipe])
        planned = Retraining.planned(
            self._spec, self._workload, self._compression, self._number, self._uses_labels, untrained.divergence
        )
        if self._clock.intervened and self._workload.plan.calibrates:  # It will not get the steps that were planned.
            planned = replace(planned, refits=True)
        for _ in range(2):
            settings = planned.gentler(self._divergences)
            checkpoint = self._kept("round", partial(self._train, base, recipe, settings))
            self.epochs += checkpoint.epochs
            spent = self._check.spent(checkpoint.search) if self._check else math.nan
            status = self._status(checkpoint, spent, untrained)
            if status != "diverged":
                break
            self._divergences += 1
            if self._spec.learning_rate or (
                not self._record("round", self._number) and self._clock.stops(self._deadline)
            ):
                break
        data = self._store.described(checkpoint, status, self._check)
        self._say("retrain", "round", f"{data['gain']} {_VERBS[status]}", **data)
        return Round(self._number, checkpoint, status, spent, settings, origin)

    def _train(self, base: Checkpoint, recipe: Recipe, settings: Retraining, path: Path) -> Checkpoint:
        doing = f"retraining to {self._compression.gain(recipe.cost)}"
        self._say("retrain", "phase", doing)
        if settings.refits:
            self.context_on(base)
        return run_in_teams(
            self._pool,
            [partial(build_retrained, base.path, settings, recipe, path, self._deadline)],
            self._workload.plan.most_trainers,
            progress=lambda done: self._say("retrain", "training", f"{doing}, {done:.0%}", done=done),
        )[0]

    def _refit(self, base: Path | None, recipe: Recipe, purpose: Purpose) -> Checkpoint:
        deadline = self._deadline.share(_SEARCH_SHARE)
        return self._kept(purpose, partial(self._store.refitted, base, recipe, deadline))

    def _record(self, purpose: Purpose, number: int) -> bool:
        return bool(self._store.records(number, purpose, self._divergences))

    def _kept(self, purpose: Purpose, make: Callable[[Path], Checkpoint]) -> Checkpoint:
        return self._store.kept(purpose, self._number, self._divergences, make)

    def _status(self, checkpoint: Checkpoint, spent: float, untrained: Scores) -> Status:
        if not checkpoint.sound:
            return "diverged"
        if spent <= 1:
            return "recovered"
        # Clearly worse than pruning alone by both measures, since labels may well lead away from the dense model.
        trained = checkpoint.validation
        if trained.divergence > 1.5 * untrained.divergence + 0.01 and task_loss(trained) > 1.05 * task_loss(untrained):
            return "diverged"
        return "missed" if self._check else "recovered"

    def _steadied(self, last: Round) -> float:
        """The share of the budget, averaged with the search's own measure of it, which is less noisy than BLEU."""
        check = self._context.check
        return (last.spent + check.spent(last.checkpoint.validation)) / 2 if check else 0.0

    def _goes_on(self, last: Round, step: float) -> bool:
        if last.number < self._spec.rounds and self._record("round", last.number + 1):
            return True
        if last.status == "diverged":
            advice = "Lower learning_rate, or leave it out" if self._spec.learning_rate else "Check train"
            advice = "The time limit cut it short: allow more time" if last.checkpoint.cut_short else advice
            self._warn([f"Training diverged in round {last.number}, or did harm, so the rounds ended there. {advice}."])
            return False
        if last.number == self._spec.rounds or self._clock.stops(self._end):
            return False
        if self._spec.search == "classic":
            return last.status == "recovered"
        return self._target is not None or step >= _LEAST_STEP

    def _close(self, base: Checkpoint | None, point: Array) -> Checkpoint | None:
        if self._target is None or (base and base.recipe.cost <= self._target + 1e-6):
            return None
        self._deadline = self._clock.share(0.5)
        context = replace(self.context_on(base) if base else self._context, closing=True)
        found = self._find(context, self._target, point)
        return self._refit(base.path if base else None, context.space.recipe_at(found.point, found.cost), "closing")
