"""One round of progressive narrowing: search on a checkpoint, train the finalists briefly, and distil the best two."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from evoprune.pruning.compression.base import Recipe
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.events import Kind, Phase, round_event
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.runtime.teams import run_in_teams
from evoprune.pruning.search.context import Search, SearchContext, SearchResult, share_of_budget
from evoprune.pruning.search.evaluator import TYPICAL_SLOPE
from evoprune.pruning.search.limits import within_limit
from evoprune.pruning.search.store import CheckpointStore, side_by_side
from evoprune.pruning.spec.quantities import EFFORTS
from evoprune.pruning.tasks.budgets import BudgetCheck
from evoprune.pruning.tasks.scores import Array
from evoprune.pruning.training.checkpoints import Checkpoint, build_recovered, try_briefly

_MORE_ROUNDS = {"quick": -1, "normal": 0, "thorough": 1, "max": 2}  # than the plan's
_RULES_KEPT = 4
_QUICK_FINALISTS, _BRIEF_SHARE = 2, 0.12  # The second is of a round's training, for each.
_CALIBRATION_SHARE, _SEARCH_SHARE, _FINALISTS_SHARE = 0.15, 0.25, 0.25  # under a time limit: of what a round has left


@dataclass(frozen=True)
class Pass:
    effort: str
    work: float  # over that of the normal pass
    rounds: int
    normal_rounds: int

    @classmethod
    def of(cls, effort: str, plan: Plan) -> Self:
        """The work of max depends on the time that is left, so that of thorough stands in for it."""
        rounds = max(plan.recovery_rounds + _MORE_ROUNDS[effort], 1)
        return cls(effort, min(EFFORTS[effort], EFFORTS["thorough"]), rounds, plan.recovery_rounds)

    @property
    def round_work(self) -> float:
        """Over that of a normal round."""
        return self.work * self.normal_rounds / self.rounds


@dataclass(frozen=True)
class Narrowed:
    checkpoint: Checkpoint
    origin: str  # of its rates
    is_final: bool  # whether it is of a pass's last planned round


class _Finalist(NamedTuple):
    origin: str
    point: Array
    recipe: Recipe


class NarrowingRounds:
    """Runs one after another, and numbers them. Each is taken from the snapshot as far as it is there."""

    first: SearchResult  # of the first search, which is on the dense model

    def __init__(
        self, context: SearchContext, store: CheckpointStore, search: Search, check: BudgetCheck | None
    ) -> None:
        self._context, self._store, self._search, self._check = context, store, search, check
        self._spec, self._pool, self._compression = context.spec, context.evaluator.pool, context.space.compression
        self._has_searched = False
        self.number, self.total, self.search_seconds = 0, 0, 0.0

    def has_next(self) -> bool:
        """Whether the snapshot has the next round's checkpoints."""
        return bool(self._store.records(self.number + 1))

    def run(
        self, settings: Pass, base: Checkpoint | None, cost: float, is_last: bool, end: Deadline, spread: float
    ) -> list[Narrowed]:
        """Cut `base`, or the dense model, to about that cost. Gives two checkpoints, which train side by side.

        Under a budget the second costs at most `spread` times as much.
        """
        self.number += 1
        record = self._context.snapshots.search(self.number)
        self._say("search", "phase", "searching the shape")
        if not record.chosen or not self._has_searched:  # The first search is needed for the report too.
            context = replace(self._store.context_on(base, end.share(_CALIBRATION_SHARE)), round=self.number)
            found = self._find(context, cost, settings.round_work, end.share(_SEARCH_SHARE))
        if not record.chosen:
            finalists = self._finalists(context, found, settings, is_last)
            ranked = self._ranked(finalists, base, settings, is_last, end.share(_FINALISTS_SHARE))
            record.chosen = [(each.origin, list(each.recipe.options)) for each in self._pair(context, ranked, spread)]
            self._context.snapshots.save(urgent=True)
        recipes = [self._compression.recipe(tuple(options)) for _, options in record.chosen]
        checkpoints = self._train(settings, base, recipes, end)
        return [Narrowed(each, origin, is_last) for each, (origin, _) in zip(checkpoints, record.chosen, strict=True)]

    def without_search(self, settings: Pass, recipes: list[Recipe], end: Deadline) -> list[Narrowed]:
        """An extra round, which cuts the dense model to those recipes."""
        self.number, self.total = self.number + 1, self.total + 1
        return [Narrowed(each, self.first.origin, is_final=False) for each in self._train(settings, None, recipes, end)]

    def _find(self, context: SearchContext, cost: float, work: float, deadline: Deadline) -> SearchResult:
        began, space = time.time(), context.space
        if cost >= space.most_cost:  # The checkpoint only trains on.
            found = SearchResult(space.high, space.most_cost, self._spec.search, None, lambda _: space.high)
        else:
            work /= max(self._compression.macs_share(space.recipe_at(space.high, cost)), 0.25)  # Narrow is cheap.
            context = replace(context, cost=cost, rounds=self.total, work=work, deadline=deadline)
            if self._has_searched and self._spec.search == "ncs":  # It can spare the rules that did badly at first.
                context = replace(context, rules=tuple(self.first.rule_divergences)[:_RULES_KEPT])
            self._pool.results.clear()
            found = self._search(context)
        if not self._has_searched:
            self.first, self._has_searched = found, True
        self.search_seconds += time.time() - began
        return found

    def _finalists(self, context: SearchContext, found: SearchResult, settings: Pass, is_last: bool) -> list[_Finalist]:
        finalists: dict[Recipe, _Finalist] = {}
        most = _QUICK_FINALISTS if settings.effort == "quick" else context.evaluator.workload.plan.finalists
        for origin, point in found.finalists or [(found.origin, found.point)]:
            if len(finalists) == most:
                break
            recipe = context.space.recipe_at(point, found.cost)
            if is_last and context.limit:
                recipe = within_limit(context, context.limit, point, found.cost)
            finalists.setdefault(recipe, _Finalist(origin, point, recipe))
        return list(finalists.values())

    def _ranked(
        self, finalists: list[_Finalist], base: Checkpoint | None, settings: Pass, is_last: bool, end: Deadline
    ) -> list[_Finalist]:
        """By how they do after a little training. Under a target two are distilled, so two need no ranking."""
        if len(finalists) <= (1 if self._check else 2) or self._context.clock.stops(end):
            return finalists
        self._say("search", "phase", f"training {len(finalists)} finalists briefly")
        trials = [partial(try_briefly, base, each.recipe, _BRIEF_SHARE * settings.round_work) for each in finalists]
        calls = side_by_side(trials, end, len(self._pool.devices))
        divergences = run_in_teams(self._pool, calls, self._context.evaluator.workload.plan.most_trainers)
        # At a target, a finalist gains nothing by being cheaper than it must be. Training flattens the usual slope.
        slope = 0.0 if is_last and not self._check else TYPICAL_SLOPE / 2
        scores = [left * each.recipe.cost**slope for left, each in zip(divergences, finalists, strict=True)]
        return [finalists[place] for place in sorted(range(len(finalists)), key=scores.__getitem__)]

    def _pair(self, context: SearchContext, ranked: list[_Finalist], spread: float) -> list[_Finalist]:
        """The best and the runner-up. Under a budget, a milder cut of the best gives the held-out test more choice."""
        best = ranked[0]
        halfway = math.sqrt(best.recipe.cost * context.space.unpruned_cost)
        milder = context.space.recipe_at(best.point, min(halfway, spread * best.recipe.cost))
        if self._check and best.recipe.cost < milder.cost < self._compression.dense_cost:
            return [best, best._replace(recipe=milder)]
        return ranked[:2]

    def _train(self, settings: Pass, base: Checkpoint | None, recipes: list[Recipe], end: Deadline) -> list[Checkpoint]:
        doing = f"distilling at {self._compression.gain(recipes[0].cost)}"
        self._say("retrain", "phase", doing)
        builds = [partial(build_recovered, base, each, settings.effort, settings.round_work) for each in recipes]
        furthest = 0.0

        def progress(done: float) -> None:
            nonlocal furthest
            if done > furthest:  # Both report theirs.
                furthest = done
                self._say("retrain", "training", f"{doing}, {done:.0%}", done=done)

        checkpoints = self._store.kept_together(self.number, base, settings.effort, builds, end, progress)
        for checkpoint in sorted(checkpoints, key=lambda each: -each.recipe.cost):
            self._announce(checkpoint)
        return checkpoints

    def _announce(self, checkpoint: Checkpoint) -> None:
        spent = self._check.spent(checkpoint.search) if self._check else math.nan
        data = self._store.described(
            checkpoint, "missed" if spent > 1 or not checkpoint.sound else "recovered", self._check
        )
        outcome = f"spends {share_of_budget(spent)}" if self._check else "is distilled"
        self._say(
            "retrain", "round", f"{data['gain']} {outcome} (divergence {checkpoint.validation.divergence:.3g})", **data
        )

    def _say(self, phase: Phase, kind: Kind, message: str, **data: Any) -> None:
        self._context.emit(round_event(self.number, self.total, phase, kind, message, data))
