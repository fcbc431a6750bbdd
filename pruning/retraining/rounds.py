"""The loop of rounds: search, retrain, and go on from the last round that recovered. Only the search half judges."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from evoprune.pruning.evaluation.calibrating import calibrate
from evoprune.pruning.evaluation.candidates import Candidate, Evaluator
from evoprune.pruning.evaluation.rungs import Rung, build_rung
from evoprune.pruning.resuming.rungs import remembered_rung
from evoprune.pruning.retraining import pace
from evoprune.pruning.retraining.history import History, Round, Status, shortfall
from evoprune.pruning.retraining.settings import Training
from evoprune.pruning.retraining.training import retrain
from evoprune.pruning.runtime.events import Event, Kind, Phase, plain
from evoprune.pruning.search.loop import Found, Search, SearchContext
from evoprune.pruning.tasks.budgets import Judge
from evoprune.pruning.tasks.scores import Array, Scores

_ROUNDS_SHARE, _SEARCH_SHARE = 0.7, 0.25  # under a time limit: of what remains, and of one round's time
_VERBS = {"recovered": "recovered", "missed": "did not recover", "diverged": "diverged"}


class Rounds:
    def __init__(
        self, context: SearchContext, search: Search, judge: Judge | None, labelled: bool, warn: Callable[[str], None]
    ) -> None:
        self._context, self._search, self._judge, self._labelled, self._warn = context, search, judge, labelled, warn
        self._spec, self._clock, self._pool = context.spec, context.clock, context.evaluator.pool
        self._workload, self._dense_cost = context.evaluator.workload, context.space.dense_cost
        self._target = context.cost
        self._end = self._clock.share(_ROUNDS_SHARE)
        self._number, self._deadline, self._divergences = 0, self._end, 0
        self._on_base: dict[Path, SearchContext] = {}
        self.search_seconds, self.generations, self.epochs = 0.0, 0, 0.0

    @property
    def evaluations(self) -> int:
        return sum(each.evaluator.evaluations for each in self._on_base.values())

    def run(self) -> History:
        # Classic prunes to the end of the budget and no further, as it was published.
        context, step = self._context, 0.0 if self._spec.search == "classic" else pace.FIRST_STEP
        self._begin(1)
        first = found = self._find(replace(context, reach=math.exp(-step)), self._next_cost(self._dense_cost, None))
        start = base = self._refit(None, context.space.candidate_at(first.point, first.cost * math.exp(step)), "start")
        rounds, spent_before = list[Round](), 0.5
        while (candidate := context.space.candidate_at(found.point, found.cost)).cost < self._dense_cost:
            rounds.append(last := self._round(base, candidate, found.origin, context))
            if self._deserves_more(last) and self._goes_on(last, step):
                self._begin(2, "going on from the last, which came close")
                rounds.append(last := self._round(last.rung, candidate, found.origin, self._context_on(last.rung)))
            if last.status == "recovered":
                base, spent_before = last.rung, self._steadied(last)
                step = pace.step_after_recovery(spent_before, self._spec.rounds - last.number)
            elif last.status == "missed":
                step = pace.step_after_miss(step, spent_before, last.spent)
            if not self._goes_on(last, step):
                break
            self._begin(last.number + 1)
            context = self._context_on(base)
            found = self._find(context, self._next_cost(base.candidate.cost, step), found.point)
            if base is not start and context.space.candidate_at(found.point, found.cost).cost >= base.candidate.cost:
                break
        return History(first, start, rounds, self._close(None if base is start else base, found.point))

    def _say(self, phase: Phase, kind: Kind, message: str, **data: Any) -> None:
        place = {"round": self._number, "rounds": self._spec.rounds}
        message = f"Round {self._number} of {self._spec.rounds}: {message}"
        self._context.emit(Event(phase, kind, message, data=plain(place | data)))

    def _deserves_more(self, last: Round) -> bool:
        """Later rounds build on earlier training. A gentler first round would start over, and be as short of it."""
        return last.number == 1 and last.status == "missed" and last.spent <= pace.NEAR_MISS

    def _begin(self, number: int, doing: str = "searching the rates") -> None:
        self._number, self._deadline = number, self._end.share(1 / (self._spec.rounds - number + 1))
        self._say("search", "phase", doing)

    def _next_cost(self, cost: float, step: float | None) -> float | None:
        if self._target:
            return cost * math.exp(-pace.step_to_target(cost, self._target, self._spec.rounds - self._number + 1))
        return None if step is None else cost * math.exp(-step)

    def _find(self, context: SearchContext, cost: float | None, start: Array | None = None) -> Found:
        began, deadline = time.time(), self._deadline.share(_SEARCH_SHARE)
        self._pool.results.clear()
        found = self._search(replace(context, round=self._number, cost=cost, start=start, deadline=deadline))
        self.search_seconds += time.time() - began
        self.generations += found.generations
        return found

    def _refit(self, base: Path | None, candidate: Candidate, name: str) -> Rung:
        path, deadline = self._pool.scratch / f"{name}.safetensors", self._deadline.share(_SEARCH_SHARE)
        call = partial(build_rung, base, True, candidate, path, deadline)
        rung = remembered_rung(self._context.snapshots, name, candidate, path, lambda: self._pool.run([call])[0])
        self._clock.intervened |= rung.hurried
        return rung

    def _context_on(self, base: Rung) -> SearchContext:
        """The search's view of the weights that a round left."""
        if base.path not in self._on_base:
            workload = self._workload.after(load_file(base.path))
            calibrate(self._pool, workload, base.path, self._deadline.share(_SEARCH_SHARE / 2))
            space = workload.structure.space(workload, self._spec)
            space.dense_cost = self._dense_cost
            evaluator = Evaluator(self._pool, workload, base.path)
            self._on_base[base.path] = replace(self._context, space=space, evaluator=evaluator)
        return self._on_base[base.path]

    def _round(self, base: Rung, candidate: Candidate, origin: str, context: SearchContext) -> Round:
        size = context.space.gain(candidate.cost)
        (untrained,) = context.evaluator.scores([candidate], self._workload.guide, divergence=True)
        planned = Training.planned(self._spec, self._workload, self._number, self._labelled, untrained.divergence)
        if self._clock.intervened and self._workload.effort.calibrates:  # It will not get the steps that were planned.
            planned = replace(planned, refits=True)
        for _ in range(2):
            training = planned.gentler(self._divergences)
            rung = self._train(base, candidate, training, f"retraining to {size}")
            spent = self._judge.spent(rung.search) if self._judge else math.nan
            status = self._status(rung, spent, untrained)
            self._divergences += status == "diverged"
            if status != "diverged" or self._spec.learning_rate:
                break
            if not self._context.snapshots.get(self._training_step(self._number)) and self._clock.stops(self._deadline):
                break
        scores = self._workload.values(rung.search)
        data = {"status": status, "factor": self._dense_cost / candidate.cost, "budget_spent": spent, "search": scores}
        lost = {"search": self._judge.lost(rung.search)} if self._judge else {}
        self._say("retrain", "round", f"{size} {_VERBS[status]}", **data, cost=candidate.cost, gain=size, lost=lost)
        return Round(self._number, rung, status, spent, training, origin)

    def _train(self, base: Rung, candidate: Candidate, training: Training, doing: str) -> Rung:
        path = self._pool.scratch / f"round-{self._number}.safetensors"

        def train() -> Rung:
            self._say("retrain", "phase", doing)
            if training.refits:
                self._context_on(base)
            return self._pool.run(
                [partial(retrain, base.path, training, candidate, path, self._deadline)],
                progress=lambda done: self._say("retrain", "training", f"{doing}, {done:.0%}", done=done),
            )[0]

        step = self._training_step(self._number)
        rung = remembered_rung(self._context.snapshots, step, candidate, path, train)
        self._clock.intervened |= rung.hurried
        self.epochs += rung.epochs
        return rung

    def _training_step(self, number: int) -> str:
        return f"round {number}, training after {self._divergences} that diverged"

    def _status(self, rung: Rung, spent: float, untrained: Scores) -> Status:
        if not rung.sound:
            return "diverged"
        if spent <= 1:
            return "recovered"
        if _harmed(rung.guide, untrained):
            return "diverged"
        return "missed" if self._judge else "recovered"

    def _steadied(self, last: Round) -> float:
        """The share of the budget, averaged with the search's own measure of it, which is less noisy than BLEU."""
        return (last.spent + self._context.judge.spent(last.rung.guide)) / 2 if self._context.judge else 0.0

    def _goes_on(self, last: Round, step: float) -> bool:
        if last.status == "diverged":
            advice = "Lower learning_rate, or leave it out" if self._spec.learning_rate else "Check train"
            advice = "The time limit cut it short: allow more time" if last.rung.hurried else advice
            self._warn(f"Training diverged in round {last.number}, or did harm, so the rounds ended there. {advice}.")
            return False
        trained = self._context.snapshots.get(self._training_step(last.number + 1))
        if last.number == self._spec.rounds or (not trained and self._clock.stops(self._end)):
            return False
        if self._spec.search == "classic":
            return last.status == "recovered"
        return self._target is not None or step >= pace.LEAST_STEP

    def _close(self, base: Rung | None, point: Array) -> Rung | None:
        if self._target is None or (base and base.candidate.cost <= self._target + 1e-6):
            return None
        self._deadline = self._clock.share(0.5)
        context = self._context_on(base) if base else self._context
        found = self._find(context, self._target, point)
        return self._refit(base.path if base else None, context.space.candidate_at(found.point, found.cost), "closing")


def _harmed(trained: Scores, untrained: Scores) -> bool:
    """Clearly worse than pruning alone, by both measures: labels may well lead away from the dense model."""
    return trained.divergence > 1.5 * untrained.divergence + 0.01 and shortfall(trained) > 1.05 * shortfall(untrained)
