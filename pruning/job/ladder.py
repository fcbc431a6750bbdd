"""The *ladder*: at which costs one recipe is built, and in what order those are tested on the held-out data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from evoprune.pruning.compression.base import Recipe
from evoprune.pruning.job.builder import TESTING_MARGIN, Builder
from evoprune.pruning.report.outcome import Selection
from evoprune.pruning.search.context import SearchContext, SearchResult
from evoprune.pruning.search.limits import within_limit
from evoprune.pruning.search.rounds import History, Rounds, task_loss
from evoprune.pruning.search.rules import LEAST_SEARCHED_GAIN, cost_at_divergence
from evoprune.pruning.tasks.budgets import ESTIMATE, BudgetCheck
from evoprune.pruning.tasks.scores import Array
from evoprune.pruning.training.checkpoints import Checkpoint, build_retrained
from evoprune.pruning.verification.held_out import HeldOutTest, Trial
from evoprune.pruning.verification.selection import SPACING, bisect, climb, climbing_order

# Only smaller checkpoints can be pruned from the first, so it is aimed this far inside the budget, in cost.
_PARENT_MARGIN, _PARENT_MARGIN_FOR_A_BOUND = 1.08, 1.17
_FURTHEST_STEP, _MOST_STEPS_BETWEEN = 2.0, 4  # after retraining: in cost past the last round, and between two rounds
_SAFE_FACTOR = 1.25  # Checkpoints this far inside the budget without retraining are there to fall back on.


class Ladder:
    def __init__(self, context: SearchContext, held_out: HeldOutTest) -> None:
        self._context, self._held_out, self._builder = context, held_out, Builder(context)
        self._space, self._plan, self._clock = context.space, context.evaluator.workload.plan, context.clock
        self._holds_a_bound = context.spec.confidence > ESTIMATE

    def after_search(self, found: SearchResult) -> Selection:
        """The smallest checkpoint that meets the budget, or under a target the one at that cost."""
        if self._context.check:
            found = replace(found, cost=self._first_cost(found))
        found = self._at_least_as_good_as_the_rule(found)
        first = self._space.recipe_at(found.point, found.cost)
        if limit := self._context.limit:
            first = within_limit(self._context, limit, found.point, found.cost)
        if not self._context.check:
            recipes = [first]
            chosen: Trial | None = self._held_out.measure(self._builder.build(recipes))[0]
        elif self._holds_a_bound:
            recipes = self._climbing_recipes(found.point, self._expected_end(found, first), found.is_limit, first)
            self._builder.prune_from(first, recipes)
            chosen = self._climb(recipes)
        else:
            recipes, start = self._all_recipes(found.point, found.cost, found.is_limit)
            self._builder.prune_from(first, recipes)
            chosen = self._bisect(recipes, [start] if self._builder.built else [start - 4, start + 1])
        frontier = self._frontier([first, *recipes])
        return self._selection(found.origin, chosen, frontier, chosen and self._rule_beside(found, chosen))

    def for_given(self, found: SearchResult, parent: Recipe | None) -> Selection:
        """The user's own rates are returned even if they miss the budget."""
        recipes = [self._space.recipe(found.point)]
        if parent:
            self._builder.build([parent])
            self._builder.prune_from(parent, recipes)
        checkpoints = self._builder.build(recipes)
        (trial,) = self._held_out.test(checkpoints) if self._context.check else self._held_out.measure(checkpoints)
        return self._selection(found.origin, trial, [trial.checkpoint])

    def after_rounds(self, rounds: Rounds, history: History, check: BudgetCheck | None) -> Selection:
        """The rounds that recovered, and briefly retrained steps from each towards the next."""
        bases = [history.start, *(each.checkpoint for each in history.recovered)]
        self._builder.built |= {base.recipe.options: base for base in bases}
        if check is None:
            chosen: Trial | None = self._held_out.measure([self._at_target(history, bases[-1])])[0]
        else:
            steps = [self._steps_from(base, rounds, history) for base in bases]
            if self._holds_a_bound:
                chosen = self._climb(self._order_after_rounds(history, bases, steps, check))
            else:
                chosen = self._smallest_round_first(history, bases, steps)
        origin = history.first.origin
        for each in history.recovered:
            if chosen and each.checkpoint.recipe.cost >= chosen.checkpoint.recipe.cost:
                origin = each.origin
        return self._selection(origin, chosen, self._frontier([each.recipe for each in self._builder.built.values()]))

    def _selection(
        self, origin: str, chosen: Trial | None, frontier: list[Checkpoint], rule: Trial | None = None
    ) -> Selection:
        built = self._builder.built
        epochs = sum(built[options].epochs for options in self._builder.ways if options in built)
        return Selection(origin, chosen, rule, frontier, self._held_out.trials, len(built), epochs)

    def _frontier(self, recipes: list[Recipe]) -> list[Checkpoint]:
        built = {
            each.options: self._builder.built[each.options] for each in recipes if each.options in self._builder.built
        }
        return sorted(built.values(), key=lambda checkpoint: -checkpoint.recipe.cost)

    def _first_cost(self, found: SearchResult) -> float:
        if found.is_limit:
            return found.cost
        cost = found.cost * min(self._plan.finishing_gain / LEAST_SEARCHED_GAIN, 1)
        if self._plan.parent_reach > 1:
            margin = _PARENT_MARGIN_FOR_A_BOUND if self._holds_a_bound else _PARENT_MARGIN
            cost = min(cost * margin, math.sqrt(cost * self._space.most_cost))
        return max(cost, self._space.least_cost)

    def _at_least_as_good_as_the_rule(self, found: SearchResult) -> SearchResult:
        """The search saw only quick refits, on the probe. Its answer must also beat the rule as final weights."""
        if self._context.check and found.lead > self._plan.rule_margin:
            return found
        finalists = [found]
        if found.origin == "ncs" and found.rule:
            finalists.append(replace(found, point=found.rule_point(found.cost), origin=found.rule))
        built = self._builder.build([self._space.recipe_at(each.point, each.cost) for each in finalists])
        return min(zip(finalists, built, strict=True), key=lambda pair: pair[1].validation.divergence)[0]

    def _expected_end(self, found: SearchResult, first: Recipe) -> float:
        """The cost at which the budget should run out, from the first checkpoint's divergence."""
        if found.allowed_divergence is None:
            return found.cost
        (checkpoint,) = self._builder.build([first])
        cost = cost_at_divergence([(first.cost, checkpoint.validation.divergence)], found.allowed_divergence)
        return min(max(cost, first.cost / 3, self._space.least_cost), 3 * first.cost, self._space.most_cost)

    def _all_recipes(self, point: Array, cost: float, is_limit: bool) -> tuple[list[Recipe], int]:
        """5% apart, over all that the bounds allow, and the position of the one at `cost`."""
        space = self._space
        above = math.ceil(math.log(max(space.most_cost / cost, 1)) / SPACING)
        recipes = self._scaled(point, cost, range(-above, 1 + self._last_position(cost, is_limit)))
        return recipes, max(0, sum(each.cost > cost + 1e-6 for each in recipes) - (cost < space.least_cost))

    def _climbing_recipes(self, point: Array, cost: float, is_limit: bool, built: Recipe) -> list[Recipe]:
        """Around that cost. The recipe that is `built` already stands in for its nearest neighbour."""
        assert self._context.check is not None
        noise = self._context.check.margin(self._builder.build([built])[0].validation)
        last, by_plan = self._last_position(cost, is_limit), self._plan.max_checkpoints - 1
        by_time = self._clock.remaining() / (TESTING_MARGIN * self._builder.seconds_each)
        order = climbing_order(last, noise, min(by_time, by_plan))
        self._clock.intervened |= order != climbing_order(last, noise, by_plan)
        least_cut = math.ceil(math.log(cost / self._space.most_cost) / SPACING + 0.5)
        recipes = self._scaled(point, cost, [max(position, least_cut) for position in order])
        distances = [abs(math.log(max(each.cost, 1e-9) / max(built.cost, 1e-9))) for each in recipes]
        if recipes and min(distances) < 3 * SPACING and built.cost < self._space.compression.dense_cost:
            recipes[distances.index(min(distances))] = built
        return recipes

    def _last_position(self, cost: float, is_limit: bool) -> int:
        return 0 if is_limit else math.ceil(math.log(max(cost / max(self._space.least_cost, 1e-9), 1)) / SPACING)

    def _scaled(self, point: Array, cost: float, positions: Sequence[int]) -> list[Recipe]:
        """Each only once, and without any that removes nothing."""
        recipes = (self._space.recipe_at(point, cost * math.exp(-SPACING * position)) for position in positions)
        return list({each.cost: each for each in recipes if each.cost < self._space.compression.dense_cost}.values())

    def _test(self, recipes: list[Recipe]) -> list[float]:
        return [trial.spent for trial in self._held_out.test(self._builder.build(recipes))]

    def _has_enough(self, any_passed: bool) -> bool:
        return self._builder.out_of_time() or (any_passed and len(self._builder.built) >= self._plan.max_checkpoints)

    def _climb(self, recipes: list[Recipe]) -> Trial | None:
        recipes = list({each.options: each for each in recipes}.values())  # A round may repeat an untrained recipe.
        climb(
            recipes, self._test, 2, lambda: self._has_enough(len(self._held_out.trials) >= self._plan.max_checkpoints)
        )
        return self._held_out.smallest_pass()

    def _bisect(self, recipes: list[Recipe], first: list[int]) -> Trial | None:
        bisect(
            len(recipes), first, lambda positions: self._test([recipes[each] for each in positions]), self._has_enough
        )
        return self._held_out.smallest_pass()

    def _rule_beside(self, found: SearchResult, chosen: Trial) -> Trial | None:
        """The best fixed rule at the result's cost, built in the same way, to show what the search earned."""
        if found.origin == found.rule:
            return chosen
        costs = chosen.checkpoint.recipe.cost, found.cost
        recipe, parent = (self._space.recipe_at(found.rule_point(cost), cost) for cost in costs)
        self._builder.prune_from(parent, [recipe])
        if recipe.options not in self._builder.built and self._has_enough(self._plan.rule_margin < math.inf):
            return None
        return self._held_out.measure(self._builder.build([recipe]))[0]

    def _at_target(self, history: History, last_base: Checkpoint) -> Checkpoint:
        """The rounds' answer, unless the same recipe does better with no retraining, as it may at a mild target."""
        last, built = history.closing or last_base, self._builder.built
        built.pop(last.recipe.options, None)
        untrained = self._builder.build([last.recipe]) if history.recovered and not self._builder.out_of_time() else []
        built[last.recipe.options] = min([last, *untrained], key=lambda each: task_loss(each.validation))
        return built[last.recipe.options]

    def _steps_from(self, base: Checkpoint, rounds: Rounds, history: History) -> list[Recipe]:
        """5% apart, past this checkpoint and short of the next round, whether that recovered or not."""
        if not history.rounds or self._context.spec.search == "classic":
            return []
        cost = base.recipe.cost
        smaller = [each for each in history.rounds if each.checkpoint.recipe.cost < cost]
        recovered = [each for each in smaller if each.status == "recovered"]
        following = max(recovered or smaller, key=lambda each: each.checkpoint.recipe.cost, default=None)
        model = following or history.rounds[-1]  # whose rates and settings the steps take
        if model.status == "diverged":
            return []
        end = following.checkpoint.recipe.cost * math.exp(SPACING / 2) if following else cost / _FURTHEST_STEP
        space, count = rounds.space_on(base), int(math.log(max(cost / end, 1)) / SPACING)
        point = space.point(model.checkpoint.recipe.rates)
        scaled = [space.recipe_at(point, cost * math.exp(-SPACING * step)) for step in range(1, count + 1)]
        steps = [step for before, step in pairwise([base.recipe, *scaled]) if step.cost < before.cost]
        if steps and model.settings.refits:
            rounds.context_on(base)  # A refit needs its statistics.
        self._builder.ways |= {
            step.options: partial(build_retrained, base.path, model.settings.brief()) for step in steps
        }
        return steps

    def _smallest_round_first(
        self, history: History, bases: list[Checkpoint], steps: list[list[Recipe]]
    ) -> Trial | None:
        """For the estimate: find the smallest round that holds, and then the last of its steps that does."""
        for base, onward in reversed(list(zip(bases, steps, strict=True))):
            if base.recipe.cost >= self._space.compression.dense_cost:
                break
            (spent,) = self._test([base.recipe])
            if (spent <= 1 or base is history.start) and onward and not self._builder.out_of_time():
                aimed = int(8 * (1 - min(spent, 1))) - 1  # Each step spends about an eighth of a budget.
                self._bisect(onward, [max(aimed, 0)])
            if chosen := self._held_out.smallest_pass():
                return chosen
        recipes, start = self._all_recipes(history.first.point, history.start.recipe.cost, is_limit=True)
        return self._bisect(recipes, [max(start - 2, 0)]) if recipes else None

    def _order_after_rounds(
        self, history: History, bases: list[Checkpoint], steps: list[list[Recipe]], check: BudgetCheck
    ) -> list[Recipe]:
        """For a bound: one fixed order. The search data alone decides what is left out of it."""
        start = history.start.recipe
        untrained = self._climbing_recipes(history.first.point, start.cost, is_limit=True, built=start)
        if not history.recovered:
            return [*untrained, *steps[-1]]
        between = steps[-2][:: math.ceil(len(steps[-2]) / _MOST_STEPS_BETWEEN) or 1]
        between = [] if self._builder.out_of_time(pairs=3) else between
        safe = [each for each in untrained[1:] if each.cost > start.cost * _SAFE_FACTOR]
        on_the_way = [*self._builder.build(safe), *bases[1:-1], *self._builder.build(between)]
        # One that is clearly worse than the last round could only end the climb ahead of it. But the last round may
        # have been lucky on these rows, and those within the noise of it are what is left to fall back on.
        worst = min(check.spent(bases[-1].search) + check.margin(bases[-1].search), 1)
        better = [each.recipe for each in on_the_way if check.spent(each.search) <= worst]
        return [*untrained[:1], *better, bases[-1].recipe, *steps[-1]]
