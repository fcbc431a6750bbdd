"""What the rounds leave for verification and the report."""

from dataclasses import dataclass
from typing import Literal

from evoprune.pruning.evaluation.rungs import Rung
from evoprune.pruning.retraining.settings import Training
from evoprune.pruning.search.loop import Found
from evoprune.pruning.tasks.scores import Scores

Status = Literal["recovered", "missed", "diverged"]


@dataclass(frozen=True)
class Round:
    number: int
    rung: Rung
    status: Status
    spent: float  # of the budget, on the search half; NaN under a target
    training: Training
    origin: str  # of its rates


@dataclass(frozen=True)
class History:
    first: Found  # the search on the dense model
    start: Rung  # those rates at a cost that needs no retraining, from which the first round starts
    rounds: list[Round]
    closing: Rung | None  # where the rounds fell short of a target: the last good one, pruned the rest of the way

    @property
    def recovered(self) -> list[Round]:
        """From cautious to bold."""
        return [each for each in self.rounds if each.status == "recovered"]


def shortfall(scores: Scores) -> float:
    """The task's loss or, where it has none, the divergence. Lower is better."""
    return scores.mean("loss") if "loss" in scores.sums else scores.divergence
