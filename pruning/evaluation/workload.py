"""What every member holds."""

from dataclasses import dataclass
from typing import Literal

from pruning.data.examples import Examples
from pruning.evaluation.effort import Effort
from pruning.metrics.bounds import metrics_for
from pruning.metrics.catalog import Metric
from pruning.metrics.own import OwnScore
from pruning.models.loading import DenseModel
from pruning.models.weights import Weight
from pruning.tasks.base import Task

# `guide` is the part of the search half that calibration did not see, and `probe` a small part of that.
Split = Literal["calibration", "probe", "guide", "search", "holdout", "test"]
Keeps = tuple[int, ...]  # how many non-zero values each weight keeps, in the order of `Workload.weights`


@dataclass(frozen=True)
class Workload:
    dense: DenseModel
    weights: list[Weight]
    task: Task
    own_score: OwnScore | None
    splits: dict[Split, Examples]
    effort: Effort
    seed: int

    @property
    def metrics(self) -> dict[str, Metric]:
        return metrics_for(self.task.metrics, self.own_score.metric if self.own_score else None)

    @property
    def dense_keeps(self) -> Keeps:
        return tuple(weight.nonzero for weight in self.weights)

    @property
    def guide(self) -> Split:
        return "guide" if "guide" in self.splits else "search"
