"""The parts of a report that list rungs: the frontier, the ladder, the rounds and the baselines."""

from typing import Any

from evoprune.pruning.evaluation.candidates import Candidate
from evoprune.pruning.evaluation.rungs import Rung
from evoprune.pruning.job.outcome import Outcome
from evoprune.pruning.retraining.history import Round
from evoprune.pruning.verification.verify import Trial


class Points:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome, self._workload = outcome, outcome.checked.workload
        self._parameters = outcome.checked.dense_size["parameters"]
        self._found, self._verified = outcome.pruning.found, outcome.pruning.verified

    def _point(self, rung: Rung) -> dict[str, Any]:
        return {
            "nonzero": rung.nonzero,
            "compression": self._parameters / max(rung.nonzero, 1),
            "cost": rung.candidate.cost,
            "search": self._workload.values(rung.search),
            "divergence": rung.guide.divergence,
            "rates": self.rates(rung.candidate),
            "trunk": self.rates(rung.trunk),
        }

    def rates(self, candidate: Candidate | None) -> dict[str, float] | None:
        names = (each.name for each in self._workload.groups)
        return dict(zip(names, candidate.rates, strict=True)) if candidate else None

    def frontier(self) -> list[dict[str, Any]]:
        rounds = self._outcome.pruning.rounds
        labels = {each.rung.path: {"round": each.number, "status": each.status} for each in rounds}
        rungs = {rung.path: rung for rung in [*self._verified.frontier, *(each.rung for each in rounds)]}
        ordered = sorted(rungs.values(), key=lambda rung: -rung.candidate.cost)
        return [self._point(rung) | labels.get(rung.path, {}) for rung in ordered]

    def round(self, each: Round) -> dict[str, Any]:
        chosen = self._verified.chosen
        return {
            "round": each.number,
            "status": each.status,
            "returned": chosen is not None and chosen.rung.path == each.rung.path,
            **self._point(each.rung),
            "budget_spent": each.spent,
            "rates_from": each.origin,
            "epochs": each.rung.epochs,
            "used_labels": each.training.labelled,
        }

    def trial(self, trial: Trial) -> dict[str, Any]:
        point = self._point(trial.rung)
        tested = {key: point[key] for key in ("nonzero", "compression", "cost", "search")} | {
            "holdout": self._workload.values(trial.holdout)
        }
        if not self._outcome.spec.budget:
            return tested
        return tested | {"budget_spent": trial.spent, "within_budget": trial.spent <= 1}

    def baselines(self) -> list[dict[str, Any]]:
        """The best rule first, finished like the result and as small. The others only as the search compared them."""
        found, rule = self._found, self._verified.rule
        names = sorted(found.rule_divergences, key=found.rule_divergences.__getitem__) or filter(None, [found.rule])
        rows = [
            {"name": name, "best": name == found.rule, "probe_divergence": found.rule_divergences.get(name)}
            for name in names
        ]
        return [row | self._point(rule.rung) | self.trial(rule) if rule and row["best"] else row for row in rows]
