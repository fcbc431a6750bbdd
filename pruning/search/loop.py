"""The one search loop, for every kind of search and every pool."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from evoprune.pruning.evaluation.candidates import Candidate, Evaluator, Objective
from evoprune.pruning.runtime.clock import Clock, Deadline
from evoprune.pruning.runtime.events import Event, Listener, plain
from evoprune.pruning.runtime.snapshots import Snapshots
from evoprune.pruning.search.ncs import Ncs
from evoprune.pruning.search.space import Space
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.tasks.budgets import Judge
from evoprune.pruning.tasks.scores import Array

_REAL_GAIN = 0.005


@dataclass(frozen=True)
class SearchContext:
    spec: JobSpec
    space: Space
    evaluator: Evaluator
    judge: Judge | None  # on the guide rows; None under a target
    population: int
    clock: Clock
    deadline: Deadline
    emit: Listener
    snapshots: Snapshots
    round: int = 1
    cost: float | None = None  # at which to search, where a round or a target sets it
    reach: float = 1.0  # otherwise: that cost over the one at which the budget runs out
    start: Array | None = None  # the last round's point

    def step(self, name: str) -> str:
        """How a snapshot names that part of this search."""
        base = self.evaluator.base.stem if self.evaluator.base else "dense"
        return f"round {self.round}, {name} from {base} to {self.cost or 'the budget'}"

    @property
    def seed(self) -> int:
        return self.spec.seed + ((self.round - 1) << 63)


@dataclass(frozen=True)
class Found:
    """What a search hands to verification."""

    point: Array
    cost: float  # at which it was found
    origin: str  # "ncs", "classic", "given" or a rule's name
    rule: str | None  # the best fixed rule, unless the user gave the rates
    rule_point: Callable[[float], Array]  # that rule at any cost
    boldest: bool = False  # whether the ladder must end at this point
    rule_divergences: dict[str, float] = field(default_factory=dict)  # at `cost`, on the probe
    starts: list[Array] = field(default_factory=list)  # good points at `cost`, the best first
    lead: float = 1.0  # the best rule's divergence over that of `point`
    generations: int = 0
    step_size: float | None = None


Search = Callable[[SearchContext], Found]


class Learner(Protocol):
    """What hears of every child's fitness, and goes into snapshots with the members."""

    def hear(self, points: Array, fitness: Sequence[float]) -> None: ...

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


def evolve(
    context: SearchContext,
    ncs: Ncs,
    objective: Objective,
    decode: Callable[[Array], Candidate],
    patience: float = math.inf,
    between: Callable[[Ncs], None] = lambda _: None,
    learner: Learner | None = None,
) -> None:
    """Run generations until they are done, `patience` of them gain nothing, or time is up."""
    results = context.evaluator.pool.results
    mark, marked_at, seconds = results.best()[0], 0, 0.0
    if saved := context.snapshots.get(step := context.step("generations")):
        ncs.restore(saved["members"])
        results.restore(saved["results"])
        if learner and saved.get("learnt"):
            learner.restore(saved["learnt"])
        mark, marked_at, context.evaluator.evaluations = float(saved["mark"]), saved["marked_at"], saved["evaluations"]
        if saved["ended"]:
            return

    def save(ended: bool) -> None:
        state = {"members": ncs.state(), "results": results.rows(), "mark": mark, "marked_at": marked_at}
        state["learnt"] = learner.state() if learner and not ended else None
        context.snapshots.put(step, state | {"evaluations": context.evaluator.evaluations, "ended": ended}, ended)

    while ncs.generation < ncs.generations and ncs.generation - marked_at < patience:
        if context.clock.stops(context.deadline, seconds):
            break
        started = time.time()
        children = ncs.ask()
        scores = context.evaluator.fitness([decode(child) for child in children], objective, as_members=True)
        ncs.tell(children, scores)
        if learner:
            learner.hear(children, scores)
        between(ncs)
        seconds = time.time() - started
        fitness, rates = results.best()
        if fitness < mark - _REAL_GAIN:
            mark, marked_at = fitness, ncs.generation
        gain = context.space.gain(context.space.cost(context.space.point(rates)))
        progress = {
            "round": context.round,
            "rounds": context.spec.rounds,
            "generations": ncs.generations,
            "evaluations": context.evaluator.evaluations,
            "best_fitness": fitness,
            "best_rates": rates,
            "gain": gain,
            "member_fitness": results.fitness,
        }
        message = f"Generation {ncs.generation}: best fitness {fitness:.4g} at {gain}"
        context.emit(Event("search", "generation", message, ncs.generation, plain(progress)))
        save(ended=False)
    save(ended=True)
