"""What a finished job knows, from which its report is written."""

from dataclasses import dataclass, field
from typing import Any

from evoprune.pruning.job.check import Checked
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.retraining.history import Round
from evoprune.pruning.runtime.clock import Clock
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.search.loop import Found
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.verification.verify import Verified


@dataclass(frozen=True)
class Pruning:
    """What the search, the rounds and verification came to."""

    found: Found  # on the dense model
    verified: Verified
    generations: int  # this and the next two: over all rounds
    evaluations: int
    search_seconds: float
    rounds: list[Round] = field(default_factory=list)
    epochs: float = 0.0  # of all training, the ladder's too


@dataclass(frozen=True)
class Outcome:
    spec: JobSpec
    fingerprint: str
    checked: Checked
    dense_cost: float
    pruning: Pruning
    state: State  # as read back from the packed file
    dense: dict[Split, Scores]
    pruned: dict[Split, Scores]  # of the reloaded model
    latency: dict[str, Any]
    onnx: dict[str, Any] | None
    devices: list[str]
    clock: Clock
    notes: list[str]
    history: list[dict[str, Any]]
