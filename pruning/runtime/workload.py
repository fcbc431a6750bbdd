"""What every device holds of a job: the model, the data, how they are scored, and the plan."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from evoprune.pruning.data.examples import Examples
from evoprune.pruning.data.images import ImageCollator
from evoprune.pruning.models.loading import CodeModel, DenseModel
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.spec.quantities import METRICS, Budget, Metric, output_error
from evoprune.pruning.tasks.divergences import Disagreement, ModelDivergence
from evoprune.pruning.tasks.kinds import Task
from evoprune.pruning.tasks.scores import OwnScore, Scores

# `search` has all the labelled rows that may steer a choice. `validation` is the part of it that calibration did not
# see, so that no refit is judged on the rows that it was fitted to, and `probe` is a small part of that.
Split = Literal["calibration", "probe", "validation", "search", "holdout", "test", "train"]


@dataclass(frozen=True)
class Workload:
    dense: DenseModel
    task: Task
    divergence: ModelDivergence
    own_score: OwnScore | None
    user_budgets: list[Budget]
    splits: dict[Split, Examples]
    vectors: list[str]  # the biases and normalisation scales that training may change beside the weights
    plan: Plan
    seed: int

    @property
    def validation(self) -> Split:
        return "validation" if "validation" in self.splits else "search"

    @property
    def metrics(self) -> dict[str, Metric]:
        metrics = [METRICS[name] for name in self.task.metrics]
        if self.own_score:
            metrics.append(self.own_score.metric)
        for name, divergence in zip(self.divergence.axes, self.divergence.others, strict=True):
            metrics.append(output_error(name, whole_numbers=isinstance(divergence, Disagreement)))
        return {metric.name: metric for metric in metrics}

    @property
    def budgets(self) -> list[Budget]:
        """The user's and, if there are any, one for each output that the labels do not score."""
        limits = [Budget(output_error(name).name, self.divergence.max_error, "abs") for name in self.divergence.axes]
        return [*self.user_budgets, *limits] if self.user_budgets else []

    @property
    def decodes(self) -> bool:
        """Whether a budget needs translations."""
        return any(METRICS[budget.metric].stand_in for budget in self.user_budgets)

    def values(self, scores: Scores) -> dict[str, float]:
        """The metrics that these scores hold: BLEU only where they come from decoding."""
        return {name: scores.value(each) for name, each in self.metrics.items() if each.observation in scores.sums}

    def input_files(self) -> list[tuple[Path, list[Path]]]:
        """The folders that are read while the job runs, and their files that another machine would need."""
        source = self.dense.source
        found = [source.sources()] if isinstance(source, CodeModel) and source.file else []
        for examples in self.splits.values():
            images = examples.collator
            if isinstance(images, ImageCollator):
                found.append((images.folder, [images.folder / images.names[row] for row in examples.x.tolist()]))
        return found
