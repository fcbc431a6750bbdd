"""The ladder after retraining: the rounds that recovered, and briefly retrained steps from each towards the next."""

import math
from functools import partial
from itertools import pairwise

from safetensors.torch import load_file

from evoprune.pruning.evaluation.calibrating import calibrate
from evoprune.pruning.evaluation.candidates import Candidate
from evoprune.pruning.evaluation.rungs import Rung
from evoprune.pruning.retraining.history import History, shortfall
from evoprune.pruning.retraining.training import retrain
from evoprune.pruning.search.space import Space
from evoprune.pruning.tasks.budgets import Judge
from evoprune.pruning.verification.ladder import RUNG_SPACING, ladder_through, thinned
from evoprune.pruning.verification.verify import Trial, Verified, Verifier

_FURTHEST = 2.0  # Steps reach this far past the boldest round.
_MOST_STEPS_BETWEEN = 4
_SAFE_FACTOR = 1.25  # Rungs this far inside the budget without retraining are there to fall back on.


class RoundsVerifier(Verifier):
    def verify_rounds(self, history: History, on_search: Judge | None) -> Verified:
        self._history = history
        self._bases = [history.start, *(each.rung for each in history.recovered)]
        self.builder.built |= {rung.candidate.keeps: rung for rung in self._bases}
        if on_search is None:
            chosen: Trial | None = self._test([self._at_target()])[0]
        else:
            steps = [self._steps_from(index) for index in range(len(self._bases))]
            chosen = self._in_sequence(steps, on_search) if on_search.confidence else self._boldest_first(steps)
        origins = [
            each.origin
            for each in history.recovered
            if chosen and each.rung.candidate.cost >= chosen.rung.candidate.cost
        ]
        frontier = sorted(self.builder.built.values(), key=lambda rung: -rung.candidate.cost)
        return Verified([history.first.origin, *origins][-1], self.dense_holdout, chosen, None, frontier, self._trials)

    @property
    def step_epochs(self) -> float:
        """How many epochs went into the steps that were built."""
        return sum(rung.epochs for keeps, rung in self.builder.built.items() if keeps in self.builder.recipes)

    def _space_on(self, base: Rung) -> Space:
        workload = self._context.evaluator.workload.after(load_file(base.path))
        return workload.structure.space(workload, self._context.spec)

    def _at_target(self) -> Candidate:
        """The rounds' answer, unless the same rates do better with no retraining, as they may at a mild target."""
        last = self._history.closing or self._bases[-1]
        self.builder.built.pop(last.candidate.keeps, None)
        plain = self.builder.build([last.candidate]) if self._history.recovered and not self._out_of_time() else []
        self.builder.built[last.candidate.keeps] = min([last, *plain], key=lambda rung: shortfall(rung.guide))
        return last.candidate

    def _steps_from(self, index: int) -> list[Candidate]:
        """Candidates 5% apart, past this base and short of the next round, whether that recovered or not."""
        base, rounds = self._bases[index], self._history.rounds
        later = [each for each in rounds if each.rung.candidate.cost < base.candidate.cost]
        if not rounds or self._context.spec.search == "classic":
            return []
        nearest = max(later, key=lambda each: each.rung.candidate.cost, default=None)
        if index + 1 < len(self._bases):
            nearest = self._history.recovered[index]
        like = nearest or rounds[-1]
        if like.status == "diverged":
            return []
        end = nearest.rung.candidate.cost * math.exp(RUNG_SPACING / 2) if nearest else base.candidate.cost / _FURTHEST
        space, count = self._space_on(base), int(math.log(max(base.candidate.cost / end, 1)) / RUNG_SPACING)
        point = space.point(like.rung.candidate.rates)
        scaled = [
            space.candidate_at(point, base.candidate.cost * math.exp(-RUNG_SPACING * n)) for n in range(1, count + 1)
        ]
        steps = [step for before, step in pairwise([base.candidate, *scaled]) if step.cost < before.cost]
        if steps and like.training.refits:
            calibrate(self._pool, self._context.evaluator.workload, base.path, self._clock.share(0.1))
        self.builder.recipes |= {step.keeps: partial(retrain, base.path, like.training.brief()) for step in steps}
        return steps

    def _without_retraining(self) -> tuple[list[Candidate], int]:
        """The ladder up to the rung that the first round started from, and that rung's position."""
        start = self._history.start.candidate
        return ladder_through(self._context.space, self._history.first.point, start.cost, boldest=True)

    def _boldest_first(self, steps: list[list[Candidate]]) -> Trial | None:
        """Find the boldest round that holds, and then the last of its steps that does."""
        for base, ahead in reversed(list(zip(self._bases, steps, strict=True))):
            if base.candidate.cost >= self._context.space.dense_cost:
                break
            (trial,) = self._test_in_order([base.candidate])
            if (trial.spent <= 1 or base is self._history.start) and ahead and not self._out_of_time():
                self._bisect(ahead, _aimed(trial.spent, len(ahead)))
            if chosen := self._boldest_pass():
                return chosen
        ladder, start = self._without_retraining()
        return self._bisect(ladder, max(start - 2, 0)) if ladder else None

    def _in_sequence(self, steps: list[list[Candidate]], on_search: Judge) -> Trial | None:
        """One fixed order, as a confidence bound needs. The search half alone decides what is left out of it."""
        ladder, start = self._without_retraining()
        order = [ladder[position] for position in thinned(len(ladder), start)] if ladder else []
        bases = self._bases[1:]
        if not bases:
            return self._climb([*order, *steps[-1]])
        between = steps[-2][:: math.ceil(len(steps[-2]) / _MOST_STEPS_BETWEEN) or 1]
        between = [] if self._out_of_time(waves=3) else between
        # A rung that is worse than a bolder round could only end the climb ahead of it.
        worst = on_search.spent(bases[-1].search)
        cautious = [each for each in order[1:] if each.cost > self._history.start.candidate.cost * _SAFE_FACTOR]
        rungs = [*self.builder.build([*order[:1], *cautious]), *bases[:-1], *self.builder.build(between)]
        better = [rung.candidate for rung in rungs[1:] if on_search.spent(rung.search) <= worst]
        return self._climb([*order[:1], *better, bases[-1].candidate, *steps[-1]])


def _aimed(spent: float, count: int) -> int:
    """The step to try first: each spends about an eighth of a budget."""
    return min(max(int(8 * (1 - spent)) - 1, 0), count - 1) if math.isfinite(spent) else 0
