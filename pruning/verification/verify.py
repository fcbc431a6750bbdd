"""Fixing the ladder on the search half, then testing it on the held-out half."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from evoprune.pruning.evaluation.calibrating import score_dense
from evoprune.pruning.evaluation.candidates import Candidate
from evoprune.pruning.evaluation.rungs import Rung, score_rung
from evoprune.pruning.runtime.events import Event, plain
from evoprune.pruning.search.crossing import Crossing
from evoprune.pruning.search.loop import Found, SearchContext
from evoprune.pruning.tasks.budgets import Judge
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.verification.ladder import RUNG_SPACING, Builder, ladder_through, thinned

_WAVE = 2
_WAVE_MARGIN = 1.8  # for scoring on the held-out half, and a share for distilling
_SAFE_DISTANCE = 8  # rungs
_TRUNK_MARGIN = 1.08  # in cost. Only bolder rungs can be cut from the first, so it is aimed inside the budget.
# For a large model, whose levels are not refitted and whose rungs take minutes:
_REFITTING_GAIN = 0.6  # the cost at which a rung spends the budget, over that at which levels do
_FEW_WAVES = 3
_CLEAR_LEAD = 1.3  # Levels that far ahead of the rule's need not be compared again as rungs.


@dataclass(frozen=True)
class Trial:
    rung: Rung
    holdout: Scores
    spent: float  # the largest share of a budget on either half, within it up to 1; NaN under a target


@dataclass(frozen=True)
class Verified:
    origin: str  # whose rates the ladder scales: the search's, or the best rule's if those proved better
    dense_holdout: Scores
    chosen: Trial | None  # None if nothing could be pruned within budget
    rule: Trial | None  # the best fixed rule at the chosen cost, to show what the search earned
    frontier: list[Rung]
    trials: list[Trial]


class Verifier:
    def __init__(self, context: SearchContext, dense_search: Scores) -> None:
        self._context, self._dense_search = context, dense_search
        self._pool, self._clock = context.evaluator.pool, context.clock
        # Thorough refits take about three times as long as levels, where those are refitted at all.
        refit_seconds = 3 * context.evaluator.slowest_seconds + context.evaluator.workload.effort.unmeasured_seconds
        self.builder = Builder(context.evaluator, self._clock, refit_seconds)
        self._trials: list[Trial] = []
        self._dense_holdout: Scores | None = None
        self._few_rungs = context.evaluator.workload.effort.rough_levels

    def verify(self, found: Found) -> Verified:
        space, judge = self._context.space, self._context.judge
        if self._few_rungs and judge:
            found = replace(found, cost=max(found.cost * _REFITTING_GAIN, space.least_cost))
        elif judge and self._context.evaluator.workload.branches and not found.boldest:
            found = replace(found, cost=min(found.cost * _TRUNK_MARGIN, math.sqrt(found.cost * space.most_cost)))
        found = self._never_worse_than_the_rule(found)
        first = space.candidate_at(found.point, found.cost)
        ladder, start = ladder_through(space, found.point, found.cost, found.boldest) if judge else ([first], 0)
        self.builder.branch(first, ladder)
        if judge is None:
            chosen: Trial | None = self._test(ladder)[0]
        elif judge.confidence:
            centre = self._expected_crossing(ladder, start, judge)
            most = self._clock.remaining() / (_WAVE_MARGIN * self.builder.rung_seconds)
            order = thinned(len(ladder), centre, most)
            self._clock.intervened |= order != thinned(len(ladder), centre)
            chosen = self._climb([ladder[position] for position in order])
        else:
            chosen = self._bisect(ladder, start)
        frontier = [self.builder.built[each.keeps] for each in ladder if each.keeps in self.builder.built]
        rule = chosen and self._rule_beside(found, chosen)
        return Verified(found.origin, self.dense_holdout, chosen, rule, frontier, self._trials)

    def verify_given(self, found: Found, trunk: Candidate | None) -> Verified:
        """The user's own rates are returned even if they miss the budget."""
        candidates = [self._context.space.candidate(found.point)]
        if trunk:
            self.builder.build([trunk])
            self.builder.branch(trunk, candidates)
        (trial,) = (self._test_in_order if self._context.judge else self._test)(candidates)
        return Verified(found.origin, self.dense_holdout, trial, None, [trial.rung], self._trials)

    @property
    def dense_holdout(self) -> Scores:
        if self._dense_holdout is None:
            self._on_holdout([])
        assert self._dense_holdout is not None
        return self._dense_holdout

    def _on_holdout(self, rungs: list[Rung]) -> list[Scores]:
        """The dense model is scored beside the first of them, and so only once the ladder is fixed."""
        calls = [partial(score_rung, rung.path, "holdout") for rung in rungs]
        if self._dense_holdout is not None:
            return self._pool.run(calls)
        self._dense_holdout, *scores = self._pool.run([partial(score_dense, "holdout"), *calls])
        return scores

    def spent(self, search: Scores, holdout: Scores) -> float:
        """The search half must agree: the boldest rung that one sample lets through overshoots on average."""
        if self._context.judge is None:
            return math.nan
        on_search, on_holdout = self._judges()
        return max(on_search.spent(search), on_holdout.spent(holdout))

    def _judges(self) -> tuple[Judge, Judge]:
        """Of the user's own budgets, on the search half and on the held-out half."""
        spec, metrics = self._context.spec, self._context.evaluator.workload.metrics
        on_search = Judge(spec.budgets, metrics, self._dense_search)
        return on_search, Judge(spec.budgets, metrics, self.dense_holdout, spec.confidence)

    def _never_worse_than_the_rule(self, found: Found) -> Found:
        """The search saw only quick levels on the probe. Its answer must also beat the rule as final weights."""
        options = [found]
        if self._few_rungs and self._context.judge and found.lead > _CLEAR_LEAD:
            return found
        if found.origin == "ncs" and found.rule:
            options.append(replace(found, point=found.rule_point(found.cost), origin=found.rule))
        rungs = self.builder.build([self._context.space.candidate_at(each.point, each.cost) for each in options])
        return min(zip(options, rungs, strict=True), key=lambda pair: pair[1].guide.divergence)[0]

    def _expected_crossing(self, ladder: list[Candidate], start: int, judge: Judge) -> int:
        crossing, deadline = Crossing(len(ladder), RUNG_SPACING), self._clock.share(0.2)

        def measure(positions: list[int]) -> list[float]:
            return [judge.spent(rung.guide) for rung in self.builder.build([ladder[each] for each in positions])]

        def near_enough() -> bool:
            return crossing.missed - crossing.passed <= 4 or self._clock.stops(deadline, self.builder.wave_seconds)

        crossing.run([start], measure, near_enough)
        return max(crossing.missed - _SAFE_DISTANCE, 0) if crossing.passed < 0 else crossing.passed

    def _out_of_time(self, waves: int = 1) -> bool:
        """A wave shortens its distillation to fit, but not its refits or its scoring."""
        return self._clock.stops(self._clock.share(1.0), waves * _WAVE_MARGIN * self.builder.wave_seconds)

    def _test(self, candidates: list[Candidate]) -> list[Trial]:
        rungs = self.builder.build(candidates)
        scores = self._on_holdout(rungs)
        return [Trial(rung, each, self.spent(rung.search, each)) for rung, each in zip(rungs, scores, strict=True)]

    def _test_in_order(self, candidates: list[Candidate]) -> list[Trial]:
        """The trials up to and with the first miss. They are run side by side, but later ones do not count."""
        trials = []
        for trial in self._test(candidates):
            trials.append(trial)
            self._announce(trial)
            if trial.spent > 1:
                break
        self._trials += trials
        return trials

    def _announce(self, trial: Trial) -> None:
        space, cost, within = self._context.space, trial.rung.candidate.cost, trial.spent <= 1
        on_search, on_holdout = self._judges()
        data = {"factor": space.dense_cost / cost, "budget_spent": trial.spent, "within_budget": within}
        lost = {"search": on_search.lost(trial.rung.search), "holdout": on_holdout.lost(trial.holdout)}
        about = data | {"cost": cost, "gain": space.gain(cost), "lost": lost}
        message = f"{space.gain(cost)} {'meets' if within else 'misses'} the budget"
        self._context.emit(Event("verify", "rung", message, data=plain(about)))

    def _climb(self, ladder: list[Candidate]) -> Trial | None:
        """Test in a fixed order and stop at the first miss: so the bound needs no correction for multiple tests."""
        for start in range(0, len(ladder), _WAVE):
            if (start and self._out_of_time()) or self._test_in_order(ladder[start : start + _WAVE])[-1].spent > 1:
                break
        return self._boldest_pass()

    def _bisect(self, ladder: list[Candidate], start: int) -> Trial | None:
        def measure(positions: list[int]) -> list[float]:
            return [trial.spent for trial in self._test_in_order([ladder[each] for each in positions])]

        crossing, waves = Crossing(len(ladder), RUNG_SPACING), count(1)
        most_waves = _FEW_WAVES - self._context.evaluator.workload.effort.thrifty

        def stop() -> bool:
            # With time for only a wave or two and no result yet, aim well inside the budget.
            crossing.caution = _SAFE_DISTANCE if crossing.passed < 0 and self._out_of_time(waves=3) else 0
            return self._out_of_time() or (self._few_rungs and next(waves) >= most_waves and crossing.passed >= 0)

        unbuilt = self._few_rungs and not self.builder.built
        if crossing.run([start - 4, start + 1] if unbuilt else [start], measure, stop) < 0 and crossing.missed > 0:
            measure([max(crossing.missed - 2 * _SAFE_DISTANCE, 0)])  # Time is up, but any result is better than none.
        return self._boldest_pass()

    def _boldest_pass(self) -> Trial | None:
        passed = [trial for trial in self._trials if trial.spent <= 1]
        return min(passed, key=lambda trial: trial.rung.candidate.cost, default=None)

    def _rule_beside(self, found: Found, chosen: Trial) -> Trial | None:
        if found.origin == found.rule:
            return chosen
        candidate, trunk = (
            self._context.space.candidate_at(found.rule_point(cost), cost)
            for cost in (chosen.rung.candidate.cost, found.cost)
        )
        self.builder.branch(trunk, [candidate])
        affordable = candidate.keeps in self.builder.built or not (self._few_rungs or self._out_of_time())
        return self._test([candidate])[0] if affordable else None
