"""What a model's outputs mean. A new task is one file and one entry in TASKS."""

from torch import Tensor

from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.metrics import OWN_SCORE
from evoprune.pruning.tasks.base import Task
from evoprune.pruning.tasks.classification import Classification, LanguageModel, Translation, is_whole
from evoprune.pruning.tasks.regression import Opaque, Regression

TASKS: tuple[type[Task], ...] = (Classification, LanguageModel, Regression)


def infer_task(spec: JobSpec, outputs: Tensor, y: Tensor, source: str) -> Task:
    """The task that the model's outputs (for a few rows) and all of `y` fit. The budget's metrics settle a tie."""
    kinds = [kind for kind in TASKS if spec.task in (None, kind.name)]
    fitting = [task for kind in kinds if (task := kind.recognise(outputs, y, asked=spec.task is not None))]
    wanted = {budget.metric for budget in spec.budgets}
    if not fitting and wanted == {OWN_SCORE}:
        return Opaque()
    if not fitting:
        shape = ", ".join(["n", *map(str, outputs.shape[1:])])
        raise SpecError(
            f"{source}: y is {list(y.shape)} ({str(y.dtype).removeprefix('torch.')}) and the model's output is "
            f"[{shape}], which does not fit {spec.task or 'any task'}. Classes are whole numbers "
            "[n] against [n, classes], next tokens are [n, time] against [n, time, vocabulary], and regression "
            "targets have the output's shape."
        )
    for task in fitting:
        if wanted - {OWN_SCORE} <= set(task.metrics):
            return task
    task = fitting[0]
    labels = ""
    if isinstance(task, Regression) and is_whole(y):
        labels = (
            f" For classification, y must be one label per row, counted from 0; it is {list(y.shape)} and runs from "
            f"{int(y.min())} to {int(y.max())}."
        )
    raise _wrong_metrics(wanted, task, labels)


def text_task(spec: JobSpec, vocabulary_size: int, parallel: bool) -> Task:
    task = (Translation if parallel else LanguageModel)(vocabulary_size)
    if spec.task not in (None, task.name):
        raise SpecError(f"task: plain text is for {task.name}, not {spec.task}. Drop task, or give arrays.")
    if not (wanted := {budget.metric for budget in spec.budgets}) <= set(task.metrics):
        raise _wrong_metrics(wanted, task)
    return task


def _wrong_metrics(wanted: set[str], task: Task, hint: str = "") -> SpecError:
    return SpecError(
        f"budget: {', '.join(sorted(wanted - {OWN_SCORE, *task.metrics}))} does not apply to {task.name}. "
        f"Give a budget on {' or '.join(task.metrics)}, as in {task.metrics[0]}:5%.{hint}"
    )
