"""What a search is given, what it returns, and the loop of generations that every evolutionary search runs."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from evoprune.pruning.compression.base import Recipe
from evoprune.pruning.compression.member import Member
from evoprune.pruning.runtime.clock import Clock, Deadline
from evoprune.pruning.runtime.events import Event, Listener, plain
from evoprune.pruning.runtime.snapshots import Evolution, SearchRecord, Snapshots
from evoprune.pruning.search.evaluator import Evaluator, Objective
from evoprune.pruning.search.ncs import Ncs
from evoprune.pruning.search.space import Space
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.tasks.budgets import BudgetCheck
from evoprune.pruning.tasks.scores import Array

_REAL_GAIN = 0.005  # in fitness. Smaller ones do not renew the search's patience.


@dataclass(frozen=True)
class Limit:
    """A target in milliseconds or bytes, and how a recipe on a checkpoint or the dense model is measured against it."""

    amount: float
    measure: Callable[[Path | None, Recipe, Member], float]
    margin: float = 0.95  # of the amount. It leaves room for the noise of the final measurement.
    near_enough: float = 0.88

    @property
    def highest(self) -> float:
        return self.margin * self.amount


@dataclass(frozen=True)
class SearchContext:
    spec: JobSpec
    space: Space
    evaluator: Evaluator
    check: BudgetCheck | None  # foresees the held-out test from the validation rows; None under a target
    clock: Clock
    deadline: Deadline
    emit: Listener
    snapshots: Snapshots
    round: int = 1
    rounds: int | None = None  # of the whole job, where that is not the spec's
    rules: tuple[str, ...] | None = None  # the fixed rules that are worth comparing, if not all
    work: float = 1.0  # of the search, over that of the plan
    closing: bool = False  # whether it closes the gap to a target after the last round
    cost: float | None = None  # at which to search, where a round or a target sets it
    reach: float = 1.0  # otherwise: that cost over the one at which the budget runs out
    start: Array | None = None  # the last round's point
    limit: Limit | None = None

    @property
    def record(self) -> SearchRecord:
        """How far this search had got, if the job was cut off before."""
        return self.snapshots.search(self.round, self.closing)

    @property
    def seed(self) -> int:
        return self.spec.seed + ((self.round - 1) << 63)

    def save(self, urgent: bool = False) -> None:
        self.record.evaluations = self.evaluator.evaluations
        self.snapshots.save(urgent)


@dataclass(frozen=True)
class SearchResult:
    point: Array
    cost: float  # at which it was found
    origin: str  # "ncs", "classic", "given" or a rule's name
    rule: str | None  # the best fixed rule, unless the user gave the rates
    rule_point: Callable[[float], Array]  # that rule at any cost
    is_limit: bool = False  # whether no cheaper recipe may be tried
    rule_divergences: dict[str, float] = field(default_factory=dict)  # at `cost`, on the probe
    starts: list[Array] = field(default_factory=list)  # good points at `cost`, the best first
    finalists: list[tuple[str, Array]] = field(default_factory=list)  # points worth training, each with its origin
    allowed_divergence: float | None = None  # on the validation rows: where the budget is expected to run out
    lead: float = 1.0  # the best rule's divergence over that of `point`
    generations: int = 0
    step_size: float | None = None


Search = Callable[[SearchContext], SearchResult]


def evolve(
    context: SearchContext,
    ncs: Ncs,
    objective: Objective,
    decode: Callable[[Array], Recipe],
    patience: float = math.inf,
    after_generation: Callable[[Array, list[float]], None] = lambda children, fitness: None,
) -> None:
    """Run generations until they are done, `patience` of them have gained nothing, or time is up."""
    record, results = context.record, context.evaluator.pool.results
    gain_fitness, gain_generation, seconds = results.best()[0], 0, 0.0
    if saved := record.evolution:
        ncs.restore(saved.ncs)
        results.restore(saved.results)
        gain_fitness, gain_generation = saved.last_gain_fitness, saved.last_gain_generation
        context.evaluator.evaluations = record.evaluations
        if saved.ended:
            return

    def save(ended: bool) -> None:
        record.evolution = Evolution(
            ncs=ncs.state(),
            results=results.rows(),
            last_gain_fitness=gain_fitness,
            last_gain_generation=gain_generation,
            ended=ended,
        )
        context.save(urgent=ended)

    while ncs.generation < ncs.generations and ncs.generation - gain_generation < patience:
        if context.clock.stops(context.deadline, seconds):
            break
        started = time.time()
        children = ncs.ask()
        fitness = context.evaluator.fitness([decode(child) for child in children], objective, as_members=True)
        ncs.tell(children, fitness)
        after_generation(children, fitness)
        seconds = time.time() - started
        if results.best()[0] < gain_fitness - _REAL_GAIN:
            gain_fitness, gain_generation = results.best()[0], ncs.generation
        _announce(context, ncs)
        save(ended=False)
    save(ended=True)


def share_of_budget(spent: float) -> str:
    """A candidate may score better than the dense model, or have no score that is a number."""
    if spent <= 0:
        return "none of the budget"
    return f"about {spent:.0%} of the budget" if spent < 10 else "over ten times the budget"


def _announce(context: SearchContext, ncs: Ncs) -> None:
    space, results = context.space, context.evaluator.pool.results
    fitness, rates = results.best()
    gain = space.compression.gain(space.cost(space.point(rates)))
    progress = {
        "round": context.round,
        "rounds": context.rounds or context.spec.rounds,
        "generations": ncs.generations,
        "evaluations": context.evaluator.evaluations,
        "best_fitness": fitness,
        "best_rates": rates,
        "gain": gain,
        "member_fitness": results.fitness,
    }
    message = f"Generation {ncs.generation}: best fitness {fitness:.4g} at {gain}"
    context.emit(Event("search", "generation", message, ncs.generation, plain(progress)))
