"""The loop of rounds: search, retrain, and go on from the last round that recovered."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from safetensors.torch import load_file

from pruning.evaluation.calibrating import calibrate
from pruning.evaluation.candidates import Candidate, Evaluator
from pruning.evaluation.clock import Deadline
from pruning.evaluation.rungs import Rung, build_rung
from pruning.events import Event, plain
from pruning.metrics.bounds import Judge
from pruning.metrics.catalog import Scores
from pruning.retraining import pace
from pruning.retraining.training import Training, retrain
from pruning.search.loop import Found, Search, SearchContext
from pruning.search.space import Space
from pruning.spec.quantities import parse_target

Status = Literal["recovered", "missed", "diverged"]
_ROUNDS_SHARE, _SEARCH_SHARE = 0.7, 0.25  # under a time limit: of what remains, and of one round's time
_CAUTION = 0.25


@dataclass(frozen=True)
class Round:
    number: int
    rung: Rung
    status: Status
    spent: float  # of the budget, on the search half; NaN under a target
    training: Training
    origin: str  # of its rates
    seconds: float


@dataclass(frozen=True)
class History:
    first: Found  # the search on the dense model
    start: Rung  # its rates at the cost that needs no retraining, from which the first round starts
    rounds: list[Round]

    @property
    def recovered(self) -> list[Round]:
        """From cautious to bold."""
        return [each for each in self.rounds if each.status == "recovered"]


class Rounds:
    """Only the search half judges a round."""

    def __init__(
        self, context: SearchContext, search: Search, judge: Judge | None, labelled: bool, warn: Callable[[str], None]
    ) -> None:
        self._context, self._search, self._judge, self._labelled, self._warn = context, search, judge, labelled, warn
        self._spec, self._clock, self._pool = context.spec, context.clock, context.evaluator.pool
        self._workload = context.evaluator.workload
        self._end = self._clock.share(_ROUNDS_SHARE)
        self._target = self._spec.target and context.space.dense_cost * parse_target(self._spec.target)
        self._caution = 1.0
        self._on_base: dict[Path, SearchContext] = {}
        self.search_seconds, self.generations = 0.0, 0

    @property
    def evaluations(self) -> int:
        return sum(each.evaluator.evaluations for each in self._on_base.values())

    def run(self) -> History:
        context, space, rounds = self._context, self._context.space, list[Round]()
        began, deadline = self._begin(1)
        # Classic prunes to the end of the budget and no further, as it was published.
        step = 0.0 if self._spec.search == "classic" else pace.FIRST_STEP
        aim = replace(context, reach=math.exp(-step), cost=self._next_cost(space.dense_cost, 1, None))
        first = found = self._timed_search(aim, deadline)
        start = base = self._refit(space.candidate_at(first.point, first.cost * math.exp(step)), deadline)
        point, spent_before = first.point, 0.5
        for number in range(1, self._spec.rounds + 1):
            if number > 1:
                began, deadline = self._begin(number)
                context = self._context_on(base, deadline)
                cost = self._next_cost(base.candidate.cost, number, step)
                found = self._timed_search(replace(context, round=number, cost=cost, start=point), deadline)
            candidate = context.space.candidate_at(found.point, found.cost)
            if candidate.cost >= min(base.candidate.cost + (base is start), space.dense_cost):
                break
            rounds.append(last := self._round(number, base, candidate, found, context, began, deadline))
            point = found.point
            if last.status == "recovered":
                base, spent_before = last.rung, self._steadied(last)
                step = pace.step_after_recovery(spent_before)
            elif last.status == "missed":
                step = pace.step_after_miss(step, spent_before, last.spent)
            if not self._goes_on(last, step):
                break
        return History(first, start, rounds)

    def _begin(self, number: int) -> tuple[float, Deadline]:
        message = f"Round {number} of {self._spec.rounds}: searching the rates"
        self._context.emit(Event("search", "phase", message, data={"round": number, "rounds": self._spec.rounds}))
        return self._clock.elapsed(), self._end.share(1 / (self._spec.rounds - number + 1))

    def _next_cost(self, cost: float, number: int, step: float | None) -> float | None:
        if self._target:
            return cost * math.exp(-pace.step_to_target(cost, self._target, self._spec.rounds - number + 1))
        return None if step is None else cost * math.exp(-step)

    def _timed_search(self, context: SearchContext, deadline: Deadline) -> Found:
        began = self._clock.elapsed()
        self._pool.results.clear()
        found = self._search(replace(context, deadline=deadline.share(_SEARCH_SHARE)))
        self.search_seconds += self._clock.elapsed() - began
        self.generations += found.generations
        return found

    def _refit(self, candidate: Candidate, deadline: Deadline) -> Rung:
        path = self._pool.scratch / "round-0.safetensors"
        (rung,) = self._pool.run([partial(build_rung, None, True, candidate, path, deadline.share(_SEARCH_SHARE))])
        self._clock.intervened |= rung.hurried
        return rung

    def _context_on(self, base: Rung, deadline: Deadline) -> SearchContext:
        """The search's view of the weights that a round left."""
        if base.path not in self._on_base:
            workload = self._workload.after(load_file(base.path))
            calibrate(self._pool, workload.effort, base.path, deadline.share(_SEARCH_SHARE / 2))
            space = Space.of(workload, self._spec.rate_bounds)
            space.dense_cost = self._context.space.dense_cost
            evaluator = Evaluator(self._pool, workload, base.path)
            self._on_base[base.path] = replace(self._context, space=space, evaluator=evaluator)
        return self._on_base[base.path]

    def _round(
        self,
        number: int,
        base: Rung,
        candidate: Candidate,
        found: Found,
        context: SearchContext,
        began: float,
        deadline: Deadline,
    ) -> Round:
        spec, emit = self._spec, self._context.emit
        factor = self._context.space.dense_cost / candidate.cost
        title, place = f"Round {number} of {spec.rounds}", {"round": number, "rounds": spec.rounds}
        doing = f"{title}: retraining to {factor:.1f}x fewer prunable weights"
        emit(Event("retrain", "phase", doing, data=place))
        (untrained,) = context.evaluator.scores([candidate], self._workload.guide, divergence=True)
        training = self._training(number, untrained.divergence)
        path = self._pool.scratch / f"round-{number}.safetensors"

        def progress(done: float) -> None:
            emit(Event("retrain", "training", f"{doing}, {done:.0%}", data=place | {"done": done}))

        (rung,) = self._pool.run([partial(retrain, base.path, training, candidate, path, deadline)], progress=progress)
        self._clock.intervened |= rung.hurried
        spent = self._judge.spent(rung.search) if self._judge else math.nan
        status = self._status(rung, spent, untrained)
        scores = {name: metric.value(rung.search) for name, metric in self._workload.observed(rung.search).items()}
        data = place | {"status": status, "factor": factor, "budget_spent": spent, "search": scores}
        verb = {"recovered": "recovered", "missed": "did not recover", "diverged": "diverged"}[status]
        emit(Event("retrain", "round", f"{title}: {factor:.1f}x fewer prunable weights {verb}", data=plain(data)))
        return Round(number, rung, status, spent, training, found.origin, self._clock.elapsed() - began)

    def _training(self, number: int, damage: float) -> Training:
        spec = self._spec
        return Training(
            round=number,
            epochs=spec.epochs,
            batch_size=self._workload.effort.train_batch_size,
            optimizer=spec.optimizer or "adamw",
            learning_rate=spec.learning_rate,
            clip_norm=1.0 if spec.clip_norm is None else spec.clip_norm,
            labelled=self._labelled,
            damage=damage,
            caution=self._caution,
        )

    def _status(self, rung: Rung, spent: float, untrained: Scores) -> Status:
        if not rung.sound:
            return "diverged"
        if spent <= 1:
            return "recovered"
        if rung.guide.divergence > untrained.divergence and shortfall(rung.guide) > shortfall(untrained):
            return "diverged"
        return "missed" if self._judge else "recovered"

    def _steadied(self, last: Round) -> float:
        """The share of the budget, averaged with the search's own measure of it, which is less noisy than BLEU."""
        return (last.spent + self._context.judge.spent(last.rung.guide)) / 2 if self._context.judge else 0.0

    def _goes_on(self, last: Round, step: float) -> bool:
        if last.status == "diverged":
            given, self._caution = self._spec.learning_rate is not None, self._caution * _CAUTION
            advice = "Lower learning_rate, or leave it out." if given else "Any later round has a lower learning rate."
            self._warn(
                f"Training diverged in round {last.number}, or only made the model worse, so it was undone. {advice}"
            )
            if given:
                return False
        if last.number == self._spec.rounds or self._clock.stops(self._end):
            return False
        if self._spec.search == "classic":
            return last.status != "missed"
        return bool(self._target) or step >= pace.LEAST_STEP


def shortfall(scores: Scores) -> float:
    """The task's loss or, where it has none, the divergence. Lower is better."""
    return scores.mean("loss") if "loss" in scores.sums else scores.divergence
