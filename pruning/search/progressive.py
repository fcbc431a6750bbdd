"""Narrowing a model little by little. Each round searches on a checkpoint, cuts it further, and distils the result.

A *pass* is a few such rounds, from the dense model to the target or to where the budget ends. A job makes one pass for
each effort up to its own, and keeps the checkpoints of all. So more effort has all that less effort would have had, and
each pass knows from the last how far to go. Only the search data judges the rounds.
"""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from evoprune.pruning.compression.base import Options, Recipe
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.events import Event, Kind, Phase, plain
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.search.context import Search, SearchContext, SearchResult
from evoprune.pruning.search.evaluator import TYPICAL_SLOPE
from evoprune.pruning.search.pacing import FIRST_DEPTH, Scale, depth_at, next_cost
from evoprune.pruning.search.store import CheckpointStore
from evoprune.pruning.search.timed import within_time
from evoprune.pruning.spec.quantities import EFFORTS
from evoprune.pruning.tasks.budgets import ESTIMATE, BudgetCheck
from evoprune.pruning.tasks.scores import Array
from evoprune.pruning.training.checkpoints import Checkpoint, build_recovered, try_briefly

_MORE_ROUNDS = {"quick": -1, "normal": 0, "thorough": 1, "max": 2}  # than the plan's
_FILL = 1.4
_RULES_KEPT = 4
_FINALISTS, _BRIEF_SHARE = 4, 0.12  # of a round's training, that each finalist gets
_OVERSHOOT = (
    1.15  # in divergence. The held-out data may be kinder than the search data, so a pass goes a little too far.
)
_GAIN_OF_A_PASS = 0.4  # in depth: about how much further five times the work gets
_SAFE_SHARE, _SAFE_SHARE_FOR_A_BOUND = 0.7, 0.55  # of the budget
_GENTLER_DEPTHS = 1.0, 2.2  # below the largest checkpoint's
_CALIBRATION_SHARE, _SEARCH_SHARE, _FINALISTS_SHARE = 0.15, 0.25, 0.25  # under a time limit: of what a round has left


@dataclass(frozen=True)
class Pass:
    effort: str
    rounds: int
    round_work: float  # over that of a normal round

    @property
    def work(self) -> float:
        return self.rounds * self.round_work

    @classmethod
    def of(cls, effort: str, plan: Plan) -> "Pass":
        """The work of max depends on the time that is left, so that of thorough stands in for it."""
        rounds = max(plan.recovery_rounds + _MORE_ROUNDS[effort], 1)
        return cls(effort, rounds, min(EFFORTS[effort], EFFORTS["thorough"]) * plan.recovery_rounds / rounds)


@dataclass(frozen=True)
class Narrowed:
    checkpoint: Checkpoint
    origin: str  # of its rates
    is_final: bool  # whether it ends a pass


class Progression:
    def __init__(
        self, context: SearchContext, store: CheckpointStore, search: Search, check: BudgetCheck | None
    ) -> None:
        """`check` is on all the search data. Without one, each pass ends at `context.cost`."""
        self._context, self._store, self._search, self._check = context, store, search, check
        self._spec, self._clock, self._pool = context.spec, context.clock, context.evaluator.pool
        self._compression, self._workload = context.space.compression, context.evaluator.workload
        self._scale = Scale(context.space.least_cost, context.space.most_cost)
        self._efforts = list(EFFORTS)[: list(EFFORTS).index(self._spec.effort) + 1]
        self._number, self._total = 0, sum(Pass.of(effort, self._workload.plan).rounds for effort in self._efforts)
        self._expected_depth = FIRST_DEPTH
        self.first: SearchResult  # on the dense model
        self.made: list[Narrowed] = []
        self.search_seconds = 0.0

    def run(self) -> list[Narrowed]:
        # What is kept back is for testing a few checkpoints on the held-out data, each about as long as delivery.
        remaining = self._clock.remaining()
        end = Deadline(time.time() + max(0.75 * remaining, 0.99 * remaining - 3 * self._clock.reserve_seconds))
        for each in self._passes(end):
            self._run_pass(each, end)
            if self._check and each.effort == "quick":
                self._add_gentler(end)
        return self.made

    def _passes(self, end: Deadline) -> Iterator[Pass]:
        """As many as there is time for. The snapshot has those that were begun before."""
        begun, plan = self._context.snapshots.state.passes, self._workload.plan
        last, seconds = Pass.of("quick", plan), 0.0
        for place in itertools.count():
            if place >= len(self._efforts) and self._spec.effort != "max":
                return
            planned, started = Pass.of(self._efforts[min(place, len(self._efforts) - 1)], plan), time.time()
            if place == len(begun):
                if place and end.remaining() <= seconds:
                    self._clock.intervened |= self._spec.effort != "max"
                    return
                if planned.effort == "max":  # Too much is better than too little: training keeps to the clock.
                    planned = replace(
                        planned, round_work=_FILL * last.work * end.remaining() / seconds / planned.rounds
                    )
                begun.append(planned.round_work)
            last = replace(planned, round_work=begun[place])
            self._total = max(self._total, self._number + last.rounds)
            was_finished = bool(self._store.records(self._number + last.rounds))
            yield last
            seconds = max(seconds if was_finished else time.time() - started, 1e-3)

    def _run_pass(self, settings: Pass, end: Deadline) -> None:
        own: list[Checkpoint] = []
        latest: list[Checkpoint] = []
        for left in range(settings.rounds, 0, -1):
            self._number += 1
            if left > 1 and not self._store.records(self._number) and self._clock.stops(end):
                continue  # The last round alone still reaches a target.
            aim = self._aim(own, latest)
            if self._check:
                base = min((c for c in own if c.recipe.cost > 0.97 * aim), key=lambda c: c.recipe.cost, default=None)
            else:
                base = min(latest, key=lambda each: each.validation.divergence, default=None)
            top = base.recipe.cost if base else self._scale.dense_cost
            made = self._round(settings, base, min(next_cost(top, aim, left), top), left == 1, end.share(1 / left))
            self.made += made
            latest = [each.checkpoint for each in made if each.checkpoint.sound] or latest
            own += [each for each in latest if each not in own]
        if self._check:
            self._expected_depth = self._scale.depth(self._aim(own, latest)) + _GAIN_OF_A_PASS

    def _aim(self, own: list[Checkpoint], latest: list[Checkpoint]) -> float:
        """The cost at which this pass should end."""
        if self._context.cost is not None:
            return max(self._context.cost, self._scale.least_cost)
        if not latest:
            return self._scale.cost(self._expected_depth)
        assert self._context.check is not None
        # One checkpoint's loss is mostly noise, so the last few together say what divergence the budget allows.
        recent = [each.checkpoint for each in self.made if each.checkpoint.sound][-6:]
        allowed = self._context.check.allowed_divergence([each.validation for each in recent])
        measured = {each.path: (each.recipe.cost, each.validation.divergence) for each in own}
        last = [measured.pop(each.path) for each in latest]
        depth = depth_at(self._scale, list(measured.values()), last, _OVERSHOOT * allowed)
        # A first round says little of how deep a pass can go, so the last pass has an equal say.
        has_precedent = not measured and self._number > Pass.of("quick", self._workload.plan).rounds
        return self._scale.cost((depth + self._expected_depth) / 2 if has_precedent else depth)

    def _round(
        self, settings: Pass, base: Checkpoint | None, cost: float, is_last: bool, end: Deadline
    ) -> list[Narrowed]:
        """Two checkpoints, which train side by side."""
        record = self._context.snapshots.search(self._number)
        self._say("search", "phase", "searching the shape")
        if not record.chosen or not self.made:
            context = replace(self._store.context_on(base, end.share(_CALIBRATION_SHARE)), round=self._number)
            found = self._find(replace(context, cost=cost, work=settings.round_work), base, end.share(_SEARCH_SHARE))
            self.first = self.first if self.made else found
            if not record.chosen:
                record.chosen = self._choose(context, found, base, settings, is_last, end.share(_FINALISTS_SHARE))
                self._context.snapshots.save(urgent=True)
        recipes = [self._compression.recipe(tuple(options)) for _, options in record.chosen]
        checkpoints = self._train(settings, base, recipes, end)
        return [Narrowed(each, origin, is_last) for each, (origin, _) in zip(checkpoints, record.chosen, strict=True)]

    def _find(self, context: SearchContext, base: Checkpoint | None, deadline: Deadline) -> SearchResult:
        began, space = time.time(), context.space
        assert context.cost is not None
        if context.cost >= space.most_cost:  # The checkpoint only trains on.
            return SearchResult(space.high, space.most_cost, "ncs", None, lambda _: space.high)
        # The search has a share of the round's work, and a narrow model's candidates take less of it.
        share = self._compression.macs_share(space.recipe_at(space.high, context.cost))
        work = context.work / max(share, 0.25)
        # A search only starts from the rules, so it can spare those that did badly on the dense model.
        rules = tuple(self.first.rule_divergences)[:_RULES_KEPT] if self.made and self._spec.search == "ncs" else None
        self._pool.results.clear()
        found = self._search(replace(context, rounds=self._total, rules=rules, work=work, deadline=deadline))
        self.search_seconds += time.time() - began
        return found

    def _choose(
        self,
        context: SearchContext,
        found: SearchResult,
        base: Checkpoint | None,
        settings: Pass,
        is_last: bool,
        end: Deadline,
    ) -> list[tuple[str, list[int]]]:
        """The finalist that does best after a little training. Beside it, a milder cut or else the runner-up."""
        space, target_ms = context.space, self._spec.target_ms
        finalists: dict[Options, tuple[str, Array, Recipe]] = {}
        for origin, point in found.finalists or [(found.origin, found.point)]:
            if len(finalists) < (2 if settings.effort == "quick" else _FINALISTS):
                recipe = space.recipe_at(point, found.cost)
                if is_last and target_ms:
                    recipe = within_time(context, point, target_ms, found.cost)
                finalists.setdefault(recipe.options, (origin, point, recipe))
        ranked = list(finalists.values())
        if len(ranked) > (1 if self._check else 2) and not self._clock.stops(end):
            self._say("search", "phase", f"training {len(ranked)} finalists briefly")
            turns, work = math.ceil(len(ranked) / len(self._pool.devices)), _BRIEF_SHARE * settings.round_work
            calls = [
                partial(try_briefly, base, recipe, work, end.share((1 + place // len(self._pool.devices)) / turns))
                for place, (*_, recipe) in enumerate(ranked)
            ]
            # Under a target, a finalist gains nothing by being cheaper than it must be.
            slope = 0.0 if is_last and not self._check else TYPICAL_SLOPE / 2
            scores = [
                each * recipe.cost**slope for each, (*_, recipe) in zip(self._pool.run(calls), ranked, strict=True)
            ]
            ranked = [ranked[place] for place in sorted(range(len(ranked)), key=scores.__getitem__)]
        chosen = [(origin, recipe) for origin, _, recipe in ranked]
        if self._check:
            origin, point, best = ranked[0]
            milder = space.recipe_at(point, math.sqrt(best.cost * space.most_cost))
            if best.cost < milder.cost < self._compression.dense_cost:
                chosen.insert(1, (origin, milder))
        return [(origin, list(recipe.options)) for origin, recipe in chosen[:2]]

    def _train(self, settings: Pass, base: Checkpoint | None, recipes: list[Recipe], end: Deadline) -> list[Checkpoint]:
        doing = f"distilling at {self._compression.gain(recipes[0].cost)}"
        self._say("retrain", "phase", doing)
        checkpoints = self._store.kept_together(
            self._number,
            base,
            settings.effort,
            [partial(build_recovered, base, recipe, settings.effort, settings.round_work) for recipe in recipes],
            end,
            lambda done: self._say("retrain", "training", f"{doing}, {done:.0%}", done=done),
        )
        for checkpoint in sorted(checkpoints, key=lambda each: -each.recipe.cost):
            self._announce(checkpoint)
        return checkpoints

    def _add_gentler(self, end: Deadline) -> None:
        """Until one checkpoint is well inside the budget, to fall back on if the held-out data is harsher."""
        assert self._check is not None
        space, settings = self._context.space, Pass.of("quick", self._workload.plan)
        # Under a bound the first miss ends the tests, so the first had better be safe.
        safe_share = _SAFE_SHARE_FOR_A_BOUND if self._spec.confidence > ESTIMATE else _SAFE_SHARE
        for _ in range(2):
            largest = max(self.made, key=lambda each: each.checkpoint.recipe.cost)
            if min(self._check.spent(each.checkpoint.search) for each in self.made) <= safe_share:
                return
            depth = self._scale.depth(largest.checkpoint.recipe.cost)
            scaled = (space.recipe_at(self.first.point, self._scale.cost(depth - each)) for each in _GENTLER_DEPTHS)
            recipes = {e.options: e for e in scaled if largest.checkpoint.recipe.cost < e.cost < space.most_cost}
            if not recipes:
                return
            self._number, self._total = self._number + 1, self._total + 1
            checkpoints = self._train(settings, None, list(recipes.values()), end.share(0.3))
            self.made += [Narrowed(each, self.first.origin, is_final=False) for each in checkpoints]

    def _announce(self, checkpoint: Checkpoint) -> None:
        cost = checkpoint.recipe.cost
        spent = self._check.spent(checkpoint.search) if self._check else math.nan
        data = {
            "status": "missed" if spent > 1 or not checkpoint.sound else "recovered",
            "factor": self._compression.dense_cost / cost,
            "budget_spent": spent,
            "search": self._workload.values(checkpoint.search),
            "cost": cost,
            "gain": self._compression.gain(cost),
            "lost": {"search": self._check.lost(checkpoint.search)} if self._check else {},
        }
        outcome = f"spends {max(spent, 0):.0%} of the budget" if self._check else "is distilled"
        self._say(
            "retrain", "round", f"{data['gain']} {outcome} (divergence {checkpoint.validation.divergence:.3g})", **data
        )

    def _say(self, phase: Phase, kind: Kind, message: str, **data: Any) -> None:
        place = {"round": self._number, "rounds": self._total}
        self._context.emit(
            Event(phase, kind, f"Round {self._number} of {self._total}: {message}", data=plain(place | data))
        )
