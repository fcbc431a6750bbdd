"""Fixing the ladder on the search half, then testing it on the held-out half."""

from dataclasses import dataclass, field, replace
from functools import partial

from pruning.evaluation.calibrating import score_dense
from pruning.evaluation.candidates import Candidate
from pruning.evaluation.rungs import Rung, score_rung
from pruning.events import Event, plain
from pruning.metrics.bounds import Judge
from pruning.metrics.catalog import Scores
from pruning.search.crossing import Crossing
from pruning.search.loop import Found, SearchContext
from pruning.verification.ladder import RUNG_SPACING, Builder, ladder_through, thinned

_WAVE = 2
_SAFE_DISTANCE = 10  # rungs; under a time limit one this cautious is tested first, so that there is a result


@dataclass(frozen=True)
class Trial:
    rung: Rung
    holdout: Scores
    spent: float  # the largest share of a budget; within it up to 1


@dataclass(frozen=True)
class Verified:
    origin: str  # whose rates the ladder scales: the search's, or the best rule's if those proved better
    dense_holdout: Scores
    chosen: Rung | None  # None if nothing could be pruned within budget
    frontier: list[Rung]
    trials: list[Trial] = field(default_factory=list)


class Verifier:
    def __init__(self, context: SearchContext, builder: Builder) -> None:
        self._context, self._builder = context, builder
        self._pool = context.evaluator.pool
        self._trials: list[Trial] = []

    def verify(self, found: Found) -> Verified:
        context = self._context
        found, first = self._never_worse_than_the_rule(found)
        if context.judge is None:
            return Verified(found.origin, self._pool.run([partial(score_dense, "holdout")])[0], first, [first])
        ladder, start = ladder_through(context.space, found.point, found.cost, found.boldest)
        if context.spec.confidence and ladder:
            order = thinned(len(ladder), self._expected_crossing(ladder, start, context.judge))
        # From here on the held-out half is scored. Nothing above has seen it.
        (dense,) = self._pool.run([partial(score_dense, "holdout")])
        judge = replace(context.judge, dense=dense, rows=None)
        if not ladder:
            chosen = None
        elif context.spec.confidence:
            chosen = self._climb([ladder[position] for position in order], judge)
        else:
            chosen = self._bisect(ladder, start, judge)
        frontier = [self._builder.built[each.keeps] for each in ladder if each.keeps in self._builder.built]
        return Verified(found.origin, dense, chosen, frontier, self._trials)

    def _never_worse_than_the_rule(self, found: Found) -> tuple[Found, Rung]:
        """The search saw only quick levels on the probe. Its answer must also beat the rule as final weights."""
        options = [found]
        if found.origin == "ncs":
            options.append(replace(found, point=found.rule_point(found.cost), origin=found.rule))
        rungs = self._builder.build([self._context.space.candidate_at(each.point, each.cost) for each in options])
        return min(zip(options, rungs, strict=True), key=lambda pair: pair[1].guide.divergence)

    def _late(self) -> bool:
        clock = self._context.clock
        # A wave shortens its distillation to fit, so it needs less than the last one took.
        return clock.stops(clock.share(1.0), self._builder.wave_seconds)

    def _expected_crossing(self, ladder: list[Candidate], start: int, judge: Judge) -> int:
        crossing = Crossing(len(ladder), RUNG_SPACING)

        def measure(positions: list[int]) -> list[float]:
            return [judge.spent(rung.guide) for rung in self._builder.build([ladder[each] for each in positions])]

        clock = self._context.clock
        deadline = clock.share(0.2)

        def near_enough() -> bool:
            return crossing.missed - crossing.passed <= 4 or clock.stops(deadline, self._builder.wave_seconds)

        passed = crossing.run([start], measure, near_enough)
        return max(passed, 0) if crossing.missed - passed <= 4 or passed >= 0 else max(start - _SAFE_DISTANCE, 0)

    def _test(self, candidates: list[Candidate], judge: Judge) -> list[Trial]:
        rungs = self._builder.build(candidates)
        scores = self._pool.run([partial(score_rung, rung.path, "holdout") for rung in rungs])
        return [Trial(rung, each, judge.spent(each)) for rung, each in zip(rungs, scores, strict=True)]

    def _record(self, trial: Trial) -> None:
        self._trials.append(trial)
        factor = self._context.space.dense_cost / trial.rung.candidate.cost
        message = f"{factor:.1f}x fewer prunable weights {'meets' if trial.spent <= 1 else 'misses'} the budget"
        data = {"factor": factor, "budget_spent": trial.spent, "within_budget": trial.spent <= 1}
        self._context.emit(Event("verify", "rung", message, data=plain(data)))

    def _climb(self, ladder: list[Candidate], judge: Judge) -> Rung | None:
        """Test in a fixed order and stop at the first miss: so the bound needs no correction for multiple tests."""
        chosen = None
        for start in range(0, len(ladder), _WAVE):
            if start and self._late():
                break
            for trial in self._test(ladder[start : start + _WAVE], judge):
                self._record(trial)
                if trial.spent > 1:
                    return chosen
                chosen = trial.rung
        return chosen

    def _bisect(self, ladder: list[Candidate], start: int, judge: Judge) -> Rung | None:
        def measure(positions: list[int]) -> list[float]:
            trials = self._test([ladder[each] for each in positions], judge)
            for trial in trials:
                self._record(trial)
            return [trial.spent for trial in trials]

        crossing, clock = Crossing(len(ladder), RUNG_SPACING), self._context.clock
        pressed = clock.stops(clock.share(1.0), 3 * self._builder.wave_seconds) or clock.intervened
        first = [start - _SAFE_DISTANCE, start] if pressed else [start]
        passed = crossing.run(first, measure, self._late)
        return self._builder.built[ladder[passed].keeps] if passed >= 0 else None
