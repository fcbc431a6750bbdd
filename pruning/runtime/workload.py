"""What every device holds of a job: the model, the data, how they are scored, and the plan."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from evoprune.pruning.data.examples import Examples
from evoprune.pruning.data.images import ImageCollator
from evoprune.pruning.models.loading import CodeModel, DenseModel
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.spec.metrics import Metric, metric_named, output_error
from evoprune.pruning.spec.quantities import Budget
from evoprune.pruning.tasks.base import Task
from evoprune.pruning.tasks.divergences import Disagreement
from evoprune.pruning.tasks.model_divergence import FurtherOutput, ModelDivergence
from evoprune.pruning.tasks.own_score import OwnScore
from evoprune.pruning.tasks.scores import Scores

# `search` has all the labelled rows that may steer a choice. `validation` is the part of it that calibration did not
# see, so that no refit is judged on the rows that it was fitted to, and `probe` is a small part of that.
# `other_text` is the general text on which an embedder's loss outside its data's domain is reported.
Split = Literal["calibration", "probe", "validation", "search", "holdout", "test", "other_text", "train"]


@dataclass(frozen=True)
class Workload:
    dense: DenseModel
    task: Task
    divergence: ModelDivergence
    metric_names: tuple[str, ...]  # A split with no labels has only those that need none.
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
    def reported_splits(self) -> list[Split]:
        """Those that are scored only at the end, and steer nothing."""
        splits: list[Split] = ["test", "other_text"]
        return [each for each in splits if each in self.splits]

    @property
    def metrics(self) -> dict[str, Metric]:
        metrics = [metric_named(name) for name in self.metric_names]
        if self.own_score:
            metrics.append(self.own_score.metric)
        for each in self.limited_outputs:
            metrics.append(output_error(each.name, whole_numbers=isinstance(each.divergence, Disagreement)))
        return {metric.name: metric for metric in metrics}

    @property
    def compares(self) -> bool:
        """Whether any metric needs the dense model's outputs."""
        return any(metric_named(name).label_free for name in self.metric_names)

    @property
    def limited_outputs(self) -> list[FurtherOutput]:
        return [each for each in self.divergence.further if each.limit is not None]

    @property
    def budgets(self) -> list[Budget]:
        """The user's and, if there are any, one for each output that those do not score."""
        limits = [Budget(output_error(each.name).name, each.limit or 0.0, "abs") for each in self.limited_outputs]
        return [*self.user_budgets, *limits] if self.user_budgets else []

    @property
    def decodes(self) -> bool:
        """Whether a budget needs translations."""
        return any(metric_named(budget.metric).stand_in for budget in self.user_budgets)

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
