"""Narrowing a model little by little. Each round searches on a checkpoint, cuts it further, and distils the result.

A *pass* is a few such rounds, from the dense model to the target or to where the budget ends. A job makes one pass for
each effort up to its own, and keeps the checkpoints of all. So more effort has every checkpoint that less effort would
have had, and each pass knows from the last how far to go. Only the search data judges the rounds.
"""

import itertools
import math
import time
from dataclasses import replace

from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.snapshots import PassRecord
from evoprune.pruning.search.context import SearchContext
from evoprune.pruning.search.narrowing_round import Narrowed, NarrowingRounds, Pass
from evoprune.pruning.search.pacing import FIRST_HARSHNESS, Scale, harshness_at, next_cost
from evoprune.pruning.search.precision import starting_bits
from evoprune.pruning.search.rules import cost_at_divergence
from evoprune.pruning.spec.quantities import EFFORTS
from evoprune.pruning.tasks.budgets import ESTIMATE, SURELY_WITHIN, BudgetCheck
from evoprune.pruning.training.checkpoints import Checkpoint

_LEAST_OVERSHOOT, _MOST_OVERSHOOT = 0.95, 1.15
_FAR_REACH = 50  # how many times the checkpoints' divergence may be allowed, where even a bound says so
_WORTH_A_ROUND, _WORTH_A_QUICK_ROUND = 1.1, 1.25  # in cost
_SAFE_SHARE, _SAFE_SHARE_FOR_A_BOUND = 0.7, 0.55  # of the budget
_NOISY = 0.4  # the share of a budget that the margin of its bound takes
_GENTLER = 1.0, 2.2  # in harshness, below that of the largest checkpoint
_PRECISE, _NARROW_PAIR, _WIDE_PAIR = 0.25, 1.07, 1.25  # a share of the budget, and two factors in cost
_TRIED_HARSHNESS, _LEAST_HARSHNESS = (-1.0, FIRST_HARSHNESS), -2.0
_OVERFILL = 1.4  # Under effort: max, too much work is better than too little, since training keeps to the clock.


class Progression:
    def __init__(self, context: SearchContext, rounds: NarrowingRounds, check: BudgetCheck | None) -> None:
        """`check` is on all the search data. Without one, each pass ends at `context.cost`."""
        self._context, self._rounds, self._check = context, rounds, check
        self._spec, self._clock, self._plan = context.spec, context.clock, context.evaluator.workload.plan
        self._scale = Scale(context.space.least_cost, max(context.space.unpruned_cost, context.cost or 0))
        self._expected: float | None = None  # the harshness at which the next pass should end
        self._made: list[Narrowed] = []

    def run(self) -> list[Narrowed]:
        # What is kept back is for testing a few checkpoints on the held-out data, each about as long as delivery.
        remaining, records = self._clock.remaining(), self._context.snapshots.state.passes
        end = Deadline(time.time() + max(0.75 * remaining, 0.99 * remaining - 3 * self._clock.reserve_seconds))
        efforts = [effort for effort, work in EFFORTS.items() if work <= EFFORTS[self._spec.effort]]
        self._rounds.total = sum(Pass.of(effort, self._plan).rounds for effort in efforts)
        further = itertools.repeat("max") if self._spec.effort == "max" else ()
        for place, effort in enumerate(itertools.chain(efforts, further)):
            settings, started = Pass.of(effort, self._plan), time.time()
            if place == len(records):  # Otherwise it had begun before the job was cut off.
                if records and end.remaining() <= records[-1].seconds:
                    self._clock.intervened |= self._spec.effort != "max"
                    break
                work = _OVERFILL * records[-1].work * end.remaining() / records[-1].seconds if effort == "max" else None
                records.append(PassRecord(work=work or settings.work, rounds=self._affordable_rounds(settings, end)))
            rounds = records[place].rounds or settings.rounds
            self._rounds.total -= settings.rounds - rounds
            self._run_pass(replace(settings, work=records[place].work, rounds=rounds), end)
            records[place].seconds = records[place].seconds or max(time.time() - started, 1e-3)
            if self._check and not place:
                self._add_gentler(settings, self._check, end)
        return self._made

    def _affordable_rounds(self, settings: Pass, end: Deadline) -> int:
        """Training can be shortened, but a round whose calibration is cut short loses more than it gains."""
        records = self._context.snapshots.state.passes
        if not records or end.remaining() == math.inf:
            return settings.rounds
        first_rounds = records[0].rounds or Pass.of("quick", self._plan).rounds
        rounds = min(max(int(end.remaining() * first_rounds / records[0].seconds), 1), settings.rounds)
        self._clock.intervened |= rounds < settings.rounds and self._spec.effort != "max"
        return rounds

    def _run_pass(self, settings: Pass, end: Deadline) -> None:
        own: list[Checkpoint] = []
        latest: list[Checkpoint] = []
        self._rounds.total = max(self._rounds.total, self._rounds.number + settings.rounds)
        least_gain = _WORTH_A_QUICK_ROUND if settings.effort == "quick" else _WORTH_A_ROUND
        for left in range(settings.rounds, -self._plan.spare_rounds, -1):
            aim = self._aim(own, latest)
            if left < 1:  # The planned rounds are over.
                if not self._check or not own or min(each.recipe.cost for each in own) < least_gain * aim:
                    break
                self._rounds.total += 1
            # However late it is, the last planned round alone reaches a target.
            if left != 1 and not self._rounds.has_next() and self._clock.stops(end):
                self._rounds.number += 1
                continue
            base = self._base(own, latest, aim)
            top = base.recipe.cost if base else self._scale.dense_cost
            cost = min(next_cost(top, aim, max(left, 1)), top)
            made = self._rounds.run(settings, base, cost, left == 1, end.share(1 / max(left, 1)), self._spread(left))
            self._made += made
            if sound := [each.checkpoint for each in made if each.checkpoint.sound]:
                own, latest = own + sound, sound
        if self._check:
            self._expected = self._scale.harshness(self._aim(own, latest)) + self._plan.gain_of_a_pass

    def _spread(self, rounds_left: int) -> float:
        """In cost, between a round's two checkpoints. Where the budget's end is known well, both should be near it."""
        if not self._made:  # The first round knows so little that they should lie far apart.
            return math.inf
        is_known = self._check and self._check.noise(self._made[-1].checkpoint.search) < _PRECISE
        return _NARROW_PAIR if is_known and rounds_left == 1 else _WIDE_PAIR

    def _base(self, own: list[Checkpoint], latest: list[Checkpoint], aim: float) -> Checkpoint | None:
        """What the next round is cut from, if not the dense model."""
        if not self._check:
            return min(latest, key=lambda each: each.validation.divergence, default=None)
        # One that went only a little too far may still get there by more training.
        within = [each for each in own if each.recipe.cost > 0.97 * aim]
        return min(reversed(within), key=lambda each: each.recipe.cost, default=None)

    def _aim(self, own: list[Checkpoint], latest: list[Checkpoint]) -> float:
        """The cost at which this pass should end."""
        if self._context.cost is not None:
            return max(self._context.cost, self._scale.least_cost)
        if not latest:
            return self._scale.cost(self._first_harshness() if self._expected is None else self._expected)
        measured = [(each.recipe.cost, each.validation.divergence) for each in own]
        earlier, last = measured[: -len(latest)], measured[-len(latest) :]
        harshness = harshness_at(self._scale, earlier, last, self._overshoot(latest) * self._allowed_divergence())
        if not earlier and self._expected is not None:  # One round says little, so the last pass has an equal say.
            harshness = (harshness + self._expected) / 2
        return self._scale.cost(harshness)

    def _overshoot(self, latest: list[Checkpoint]) -> float:
        """In divergence. The held-out data may be kinder than the search data, by as much as the scores are noisy."""
        assert self._check is not None
        return min(_LEAST_OVERSHOOT + self._check.noise(latest[0].search), _MOST_OVERSHOOT)

    def _first_harshness(self) -> float:
        """The usual one, unless even cuts show that the budget ends before it, as it does for most embedders."""
        context, space, gain = self._context, self._context.space, self._plan.first_round_gain
        if not gain or context.check is None:
            return FIRST_HARSHNESS
        top = next(iter(starting_bits(context).values()))
        recipes = [space.recipe_at(top, self._scale.cost(each)) for each in _TRIED_HARSHNESS]
        scores = context.evaluator.scores(recipes)
        measured = [(recipe.cost, each.divergence) for recipe, each in zip(recipes, scores, strict=True)]
        cost = cost_at_divergence(measured, gain * context.check.allowed_divergence(scores))
        return min(max(self._scale.harshness(cost), _LEAST_HARSHNESS), FIRST_HARSHNESS)

    def _allowed_divergence(self) -> float:
        """One checkpoint's loss is mostly noise, so the last few together say where the budget ends."""
        check = self._context.check
        assert check is not None
        recent = [each.checkpoint.validation for each in self._made if each.checkpoint.sound][-6:]
        cautious = replace(check, confidence=max(check.confidence, 0.9))
        return max(check.allowed_divergence(recent), cautious.allowed_divergence(recent, _FAR_REACH))

    def _add_gentler(self, settings: Pass, check: BudgetCheck, end: Deadline) -> None:
        """Until one checkpoint is well inside the budget, to fall back on if the held-out data is harsher."""
        space = self._context.space
        # Under a bound the first miss ends the tests, so the first had better be safe.
        safe_share = _SAFE_SHARE_FOR_A_BOUND if self._spec.confidence > ESTIMATE else _SAFE_SHARE
        # One round's scores on few rows can look safe by chance, and a miss of that round would leave nothing.
        in_doubt = settings.rounds == 1 and max(check.margin(each.checkpoint.search) for each in self._made) > _NOISY
        for attempt in range(2):
            largest = max(each.checkpoint.recipe.cost for each in self._made)
            costs = [self._scale.cost(self._scale.harshness(largest) - each) for each in _GENTLER]
            scaled = (space.recipe_at(self._rounds.first.point, cost) for cost in costs)
            recipes = list(dict.fromkeys(each for each in scaled if largest < each.cost < space.most_cost))
            looks_safe = any(_is_safe(check, each.checkpoint, safe_share) for each in self._made)
            if not recipes or (looks_safe and (attempt or not in_doubt)):
                return
            if self._plan.first_round_gain and min(check.spent(each.checkpoint.search) for each in self._made) > 1:
                # The shape of a cut that went much too far keeps its gaps when it is scaled back.
                self._rounds.total += 1
                self._made += self._rounds.run(settings, None, recipes[0].cost, False, end.share(0.3), _WIDE_PAIR)
            else:
                self._made += self._rounds.without_search(settings, recipes, end.share(0.3))


def _is_safe(check: BudgetCheck, checkpoint: Checkpoint, share: float) -> bool:
    """Where scores have little noise, as a mean cosine does, it may come nearer to the budget than that share."""
    return check.spent(checkpoint.search) <= share or check.likely_spent(checkpoint.search)[1] <= SURELY_WITHIN
