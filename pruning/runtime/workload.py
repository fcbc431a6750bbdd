"""What every member holds."""

from dataclasses import dataclass, replace
from typing import Literal

from evoprune.pruning.data.examples import Examples
from evoprune.pruning.evaluation.effort import Effort
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.groups import Group
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.spec.metrics import Metric
from evoprune.pruning.structures.base import Structure
from evoprune.pruning.tasks.base import Task
from evoprune.pruning.tasks.budgets import metrics_for
from evoprune.pruning.tasks.own_score import OwnScore
from evoprune.pruning.tasks.scores import Scores

# `guide` is the part of the search half that calibration did not see, and `probe` a small part of that.
Split = Literal["calibration", "probe", "guide", "search", "holdout", "test", "train"]
Keeps = tuple[int, ...]  # how many non-zero values each weight keeps or, of channels, how many units each set


@dataclass(frozen=True)
class Workload:
    dense: DenseModel
    structure: Structure
    weights: list[Weight]
    groups: list[Group]
    vectors: list[str]  # what training changes beside the weights
    task: Task
    own_score: OwnScore | None
    splits: dict[Split, Examples]
    effort: Effort
    seed: int
    decodes: bool  # whether a budget needs translations

    def after(self, changed: State) -> "Workload":
        """As if the model with these tensors in place of its own were the input."""
        state = self.dense.state | changed
        weights = [weight.holding(state[weight.name]) for weight in self.weights]
        structure = self.structure.after(self.dense.state, changed)
        return replace(self, dense=replace(self.dense, state=state), structure=structure, weights=weights)

    def observed(self, scores: Scores) -> dict[str, Metric]:
        """The metrics that these scores hold: BLEU only where they come from decoding."""
        return {name: metric for name, metric in self.metrics.items() if metric.observation in scores.sums}

    def values(self, scores: Scores) -> dict[str, float]:
        return {name: metric.value(scores) for name, metric in self.observed(scores).items()}

    @property
    def surveys(self) -> bool:
        """Whether the search fits a surrogate, for which it needs some scores for each group."""
        return self.structure.smooth and not self.effort.large

    @property
    def branches(self) -> bool:
        """Whether bolder rungs are cut from the first that is built. Rounds of retraining have steps instead."""
        return self.surveys and self.effort.distill_steps > 0 and "train" not in self.splits

    @property
    def metrics(self) -> dict[str, Metric]:
        return metrics_for(self.task.metrics, self.own_score.metric if self.own_score else None)

    @property
    def dense_keeps(self) -> Keeps:
        return tuple(weight.nonzero for weight in self.weights)

    @property
    def guide(self) -> Split:
        return "guide" if "guide" in self.splits else "search"
