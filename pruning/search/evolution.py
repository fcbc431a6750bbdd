"""`search: ncs`: at a fixed cost, find the recipe that keeps the model's outputs closest to the dense model's."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from evoprune.pruning.search.context import SearchContext, SearchResult, evolve
from evoprune.pruning.search.evaluator import LOG_DIVERGENCE, TYPICAL_SLOPE, DivergenceAtCost, plausible_slope
from evoprune.pruning.search.ncs import Mutation, Ncs
from evoprune.pruning.search.rules import search_rules
from evoprune.pruning.search.space import GRID, Space
from evoprune.pruning.search.surrogate import Surrogate
from evoprune.pruning.tasks.scores import Array

# The steps, margins and counts were tuned with benchmarks/peers. Fitness is a log, so its margins are shares.
_SMOOTH_STEP, _LISTED_STEP = 0.4, 0.2
_TOLERANCE = 0.02  # Members roam within this of the best.
_STRAGGLER_MARGIN, _STRAGGLER_PERIOD = 0.04, 4
_HOPELESS_MARGIN = 0.4  # Rules for blocks differ so much that some are no place to start from.
_MOST_CHANGED = 3
_SWAP_CHANCE = 0.25
_SURVEYED_PER_DECISION = 3
_SURVEY_REACH = 3 * GRID  # The survey then needs only two new refits of each layer.
_GUESS_STRIDES = (1.0, 1.6)  # The surrogate's prior holds its estimate back.
_PROPOSALS = 6
_TIE_BREAK = 1e-6  # Decisions that keep equal shares give way in the order that they had at the start.


def search_ncs(context: SearchContext) -> SearchResult:
    spec, space, evaluator = context.spec, context.space, context.evaluator
    found = search_rules(context, with_guesses=True)
    if not context.record.evolution and context.clock.stops(context.deadline):
        return found

    mutation: Mutation = partial(mutate, space, found.cost)
    screen = None
    if evaluator.workload.plan.survey_size and len(space.names) > 1 and spec.generations != 0:
        screen = _Screen(context, found)
        objective, mutation, guesses = screen.objective, partial(screen.choose, mutation), screen.guesses
    else:
        objective, guesses = DivergenceAtCost(found.cost, _measured_slope(context, found)), []
    points = _starts(context, found, guesses)
    fitness = evaluator.fitness([space.recipe(point) for point in points], objective, as_members=True)
    generations, patience = _duration(context)
    step_size = spec.step_size or (_SMOOTH_STEP if space.is_smooth else _LISTED_STEP)
    ncs = Ncs(points, fitness, step_size, generations, context.seed, mutation, _TOLERANCE)
    if space.switches.any():
        ncs.restart_stragglers(_HOPELESS_MARGIN)

    def after_generation(children: Array, fitness: list[float]) -> None:
        if screen:
            screen.learn(children, fitness)
        if ncs.generation % _STRAGGLER_PERIOD == 0:
            ncs.restart_stragglers(_STRAGGLER_MARGIN)

    evolve(context, ncs, objective, space.recipe, patience, after_generation)
    best, rates = evaluator.pool.results.best()
    point = space.rescale(space.point(rates) + _TIE_BREAK * found.point, found.cost)
    lead = min(found.rule_divergences.values(), default=0.0) / math.exp(best)
    return replace(
        found,
        point=point,
        origin="ncs",
        finalists=_finalists(context, found, point),
        lead=lead,
        generations=ncs.generation,
        step_size=step_size,
    )


def _finalists(context: SearchContext, found: SearchResult, best: Array) -> list[tuple[str, Array]]:
    """The search's and the rules' in turn, since the fitness only predicts what training will leave."""
    space, results = context.space, context.evaluator.pool.results
    members = [space.point(results.rates(member)) for member in np.argsort(results.fitness, kind="stable")[1:]]
    # Of the other members, the one that is least like the best is the likeliest to train differently.
    others = sorted(members, key=lambda point: -np.abs(point - space.snap(best))[~space.idle(best)].sum())
    rules = [each for each in found.finalists if each[0] != "ncs"]
    return [("ncs", best), *rules[:1], *(("ncs", each) for each in others[:1]), *rules[1:]]


def _duration(context: SearchContext) -> tuple[int, float]:
    """The most generations, and how many of them may gain nothing."""
    if context.spec.generations is not None:
        return context.spec.generations, math.inf
    decisions = int(context.space.can_move(context.space.high).sum())
    generations = math.ceil(context.work * context.evaluator.workload.plan.generations) if decisions > 1 else 0
    patience = (10 + 2 * decisions) * max(context.work, 1)
    if context.start is not None:  # The last round's rates are a good start.
        return generations // 3, patience / 2
    return generations, patience


def _measured_slope(context: SearchContext, found: SearchResult) -> float:
    space = context.space
    if (space.switches | space.precisions).all():
        return TYPICAL_SLOPE
    moves = (steps * GRID * ~(space.switches | space.precisions) for steps in (2, -2))
    dearer, cheaper = (space.recipe(space.snap(found.point + move)) for move in moves)
    if dearer.cost == cheaper.cost or not cheaper.cost:
        return TYPICAL_SLOPE
    low, high = context.evaluator.fitness([dearer, cheaper], LOG_DIVERGENCE)
    return plausible_slope((high - low) / math.log(dearer.cost / cheaper.cost))


def _starts(context: SearchContext, found: SearchResult, guesses: list[Array]) -> Array:
    """The last round's rates or the user's, the guesses, then the rules from best to worst, round and round."""
    space, points = context.space, [*guesses, *found.starts]
    if context.start is not None:
        points.insert(0, space.rescale(context.start, found.cost))
    elif context.spec.initial_rate is not None:
        rates = space.named_rates(context.spec.initial_rate, 1 - np.exp(space.clip(found.point)), "initial_rate")
        points.insert(0, space.rescale(space.point(rates), found.cost))
    members = range(context.evaluator.workload.plan.population)
    return np.stack([space.snap(points[member % len(points)]) for member in members])


def mutate(space: Space, cost: float, point: Array, step: float, random: np.random.Generator) -> Array:
    """Move a few decisions, then rescale all so that the cost stays put."""
    odds = np.sqrt(space.shares(point))  # Those that hold little of the cost can gain little.
    if not space.is_smooth:
        odds = odds * (space.can_move(point) + 1e-9)
    off = space.is_off(point) & space.can_move(point)
    on = space.switches & ~off & space.can_move(point)
    for _ in range(8):  # A move may run into a bound, or be undone by the rescaling.
        count = int(random.integers(1, min(_MOST_CHANGED, len(point)) + 1))
        indices = random.choice(len(point), count, replace=False, p=odds / odds.sum())
        if on.any() and off.any() and random.random() < _SWAP_CHANCE:
            # One block for another keeps the cost, and so spares the widths (EvoPress; Sieberling and others, 2025).
            indices, count = np.array([random.choice(np.flatnonzero(each)) for each in (on, off)]), 2
        moved = space.moved(point, indices.tolist(), step * random.standard_normal(count), random)
        child = space.snap(space.rescale(moved, cost))
        if not np.array_equal(child, point):
            break
    return child


class _Screen:
    """Fits the surrogate before the first generation, and chooses children by it."""

    def __init__(self, context: SearchContext, found: SearchResult) -> None:
        space = context.space
        self._space, self._record = space, context.record
        centre = space.snap(found.point if context.start is None else space.rescale(context.start, found.cost))
        self._surrogate = Surrogate(centre, space.shares(centre))
        if self._record.survey is None:
            self._survey(context, centre)
            self._record.survey = self._surrogate.state()
            context.save()
        context.evaluator.evaluations = self._record.evaluations
        # These follow from the survey alone, so that a resumed search gets the same.
        self._surrogate.restore(self._record.survey)
        dearer, cheaper = ends = np.stack([space.clip(centre + move) for move in (_SURVEY_REACH, -_SURVEY_REACH)])
        span = max(math.log(space.cost(dearer) / space.cost(cheaper)), 1e-9)
        self.objective = DivergenceAtCost(found.cost, plausible_slope(np.diff(self._surrogate.predict(ends))[0] / span))
        self.guesses = [space.rescale(self._surrogate.best(stride), found.cost) for stride in _GUESS_STRIDES]
        self._surrogate.restore(self._record.surrogate or self._record.survey)

    def choose(self, mutation: Mutation, point: Array, step: float, random: np.random.Generator) -> Array:
        """Of a few children, the one that is expected to do best."""
        children = np.stack([mutation(point, step, random) for _ in range(_PROPOSALS)])
        expected = self._surrogate.predict(children) + self._corrections(children)
        return children[np.where((children == point).all(1), np.inf, expected).argmin()]

    def learn(self, points: Array, fitness: list[float]) -> None:
        self._surrogate.learn(points, np.array(fitness) - self._corrections(points))
        self._record.surrogate = self._surrogate.state()

    def _survey(self, context: SearchContext, centre: Array) -> None:
        """Score points at which every decision is moved at once, which tells more per score than moving one."""
        space, evaluator = self._space, context.evaluator
        count = min(_SURVEYED_PER_DECISION * (len(centre) + 2), evaluator.workload.plan.survey_size)
        moves = np.random.default_rng([context.seed, 1]).integers(-1, 2, (count, len(centre)))
        points = np.stack([centre, *(space.snap(centre + _SURVEY_REACH * move) for move in moves[1:])])
        at_once = 2 * len(evaluator.pool.devices) if context.spec.time_limit else 64
        deadline, values = context.deadline.share(0.5), list[float]()
        while len(values) < count and not context.clock.stops(deadline):
            values += evaluator.fitness(
                [space.recipe(each) for each in points[len(values) :][:at_once]], LOG_DIVERGENCE
            )
        self._surrogate.learn(points[: len(values)], np.array(values))

    def _corrections(self, points: Array) -> Array:
        return np.array([self.objective.correction(self._space.cost(each)) for each in points])
