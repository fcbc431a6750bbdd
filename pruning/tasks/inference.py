"""Which task a job has, and which metrics. The model, the labels and the budgets each have a say."""

from torch import Tensor

from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.metrics import (
    AGREEMENT,
    COSINE,
    ENTITY_AGREEMENT,
    ENTITY_F1,
    F1,
    KL,
    MASK_AGREEMENT,
    MICRO_F1,
    MIOU,
    OWN_SCORE,
    RECALL,
    family,
    metric_named,
)
from evoprune.pruning.tasks.answering import QuestionAnswering
from evoprune.pruning.tasks.any_outputs import AnyOutputs, Embedding
from evoprune.pruning.tasks.base import Task, is_whole
from evoprune.pruning.tasks.kinds import Classification, LanguageModel, Opaque, Regression, Translation
from evoprune.pruning.tasks.multi_label import MultiLabel
from evoprune.pruning.tasks.ranking import Ranking
from evoprune.pruning.tasks.segmentation import Segmentation
from evoprune.pruning.tasks.tagging import TokenClassification

TASKS: dict[str, type[Task]] = {
    kind.name: kind
    for kind in (
        *(Classification, LanguageModel, Regression, MultiLabel, Segmentation, TokenClassification),
        *(Ranking, QuestionAnswering, Embedding, AnyOutputs),
    )
}
_BY_LABELS = ("classification", "language-model", "regression", "multi-label", "segmentation")
_OWN_METRICS = {MIOU: "segmentation", MASK_AGREEMENT: "segmentation", MICRO_F1: "multi-label"} | dict.fromkeys(
    (ENTITY_F1, ENTITY_AGREEMENT), "token-classification"
)
_WITH_CLASSES = ("classification", "language-model", "multi-label", "segmentation")


def task_named_by_budgets(spec: JobSpec) -> str | None:
    """Where a metric belongs to just one task that a plain module can have."""
    return next((_OWN_METRICS[each.metric] for each in spec.budgets if each.metric in _OWN_METRICS), None)


def candidates(spec: JobSpec, told: str | None, has_labels: bool) -> list[type[Task]]:
    """In the order to try them. `told` is what the model or the kind of file says."""
    if spec.task:
        return [TASKS[spec.task]] if spec.task in TASKS else []
    wanted = {family(budget.metric) for budget in spec.budgets}
    if has_labels and not spec.is_label_free:
        names = [told, *_BY_LABELS]
    elif wanted & {AGREEMENT, KL}:
        names = [told, *_WITH_CLASSES, "outputs"]
    elif told == "classification" and wanted and (wanted & {COSINE, RECALL} or not has_labels):
        names = ["embedding" if wanted & {COSINE, RECALL} else "outputs", "outputs"]  # KL would let the logits drift.
    else:
        names = [told, "embedding" if wanted & {COSINE, RECALL} else "regression", "outputs"]
    return [TASKS[name] for name in dict.fromkeys(names) if name]


def fitting_tasks(spec: JobSpec, told: str | None, outputs: Tensor, y: Tensor | None, source: str) -> list[Task]:
    """Those that the model's outputs (for a few rows) and all of `y` fit. Raises SpecError if none does."""
    sure = spec.task or (told if told != "classification" else None)  # Such a head may be a regression's.
    is_one_score = told == "classification" and y is None and outputs[0].numel() == 1 and not spec.task
    kinds = candidates(spec, None if is_one_score else told, y is not None)
    fitting = [task for kind in kinds if (task := kind.recognise(outputs, y, asked=kind.name == sure))]
    if fitting:
        return fitting
    if y is not None and {budget.metric for budget in spec.budgets} == {OWN_SCORE}:
        return [Opaque()]
    shape = f"[{', '.join(['n', *map(str, outputs.shape[1:])])}]"
    if y is None:
        raise SpecError(
            f"{spec.task} does not fit the model's output, {shape}, with no labels. Drop task, or give outputs.",
            field="task",
        )
    raise SpecError(
        f"{source}: y is {list(y.shape)} ({str(y.dtype).removeprefix('torch.')}) and the model's output is "
        f"{shape}, which does not fit {spec.task or 'any task'}. Classes are whole numbers "
        "[n] against [n, classes], next tokens are [n, time] against [n, time, vocabulary], and regression "
        "targets have the output's shape. With task: outputs, a model needs no y."
    )


def by_budgets(spec: JobSpec, fitting: list[Task], y: Tensor | None) -> Task:
    """The first that has the budgets' metrics."""
    for task in fitting:
        if not _foreign_metrics(spec, task):
            return task
    task, hint = fitting[0], ""
    if isinstance(task, Regression) and y is not None and is_whole(y):
        hint = (
            f" For classification, y must be one label per row, counted from 0; it is {list(y.shape)} and runs from "
            f"{int(y.min())} to {int(y.max())}."
        )
    if isinstance(task, TokenClassification) and not task.has_entities:
        hint = " For entities, give the tags' names, such as O and B-PER, as classes."
    raise _wrong_metrics(spec, task, hint)


def text_task(spec: JobSpec, vocabulary_size: int, parallel: bool) -> Task:
    task = (Translation if parallel else LanguageModel)(vocabulary_size)
    if spec.task not in (None, task.name):
        raise SpecError(f"plain text is for {task.name}, not {spec.task}. Drop task, or give arrays.", field="task")
    if _foreign_metrics(spec, task):
        raise _wrong_metrics(spec, task)
    return task


def without_labels(spec: JobSpec, task: Task | None, source: str) -> SpecError:
    """For a budget that needs labels, and data that has none."""
    budget = spec.labelled_budgets[0]
    instead = task.suggested[1] if task else "agreement:1pt"
    if task is None or type(task) in (AnyOutputs, Classification):
        instead = {"loss": "kl:0.05abs", "perplexity": "kl:0.05abs", "mse": "output-error:5%"}.get(
            budget.metric, f"{AGREEMENT}:{budget.amount:g}pt"
        )
    remedy = "" if isinstance(task, Embedding) else ", or add the labels"
    return SpecError(
        f"{budget} needs labels, and {source} has none. Give one that compares with the dense model, such as "
        f"{instead}{remedy}.",
        field="budget",
    )


def with_own_f1(spec: JobSpec, task: Task) -> JobSpec:
    """With the task's own name for `f1` in its budgets."""
    budgets = [f"{task.f1}{each[len(F1) :]}" if each.startswith(f"{F1}:") else each for each in spec.budget]
    return spec.model_copy(update={"budget": budgets}) if budgets != spec.budget else spec


def metric_names(spec: JobSpec, task: Task, labelled: list[bool]) -> tuple[str, ...]:
    """Those that a job observes, the usual one first. `labelled` is for each of its scored fields, `data` first."""
    named = [budget.metric for budget in with_own_f1(spec, task).budgets if budget.metric != OWN_SCORE]
    with_labels = task.metrics if any(labelled) else ()
    compares = not all(labelled) or any(metric_named(name).label_free for name in named)
    without = task.comparisons if compares else ()
    names = [*with_labels, *without] if labelled[0] else [*without, *with_labels]
    return tuple(name for name in dict.fromkeys([*names, *named]) if task.has_metric(name))


def suggested_budget(task: Task, has_labels: bool) -> str:
    budgets = [task.suggested[0], "accuracy:1pt"] if has_labels else [task.suggested[1], "agreement:1pt"]
    fitting = (each for each in budgets if task.has_metric(each.partition(":")[0]))
    return next(fitting, task.suggested[1])


def _foreign_metrics(spec: JobSpec, task: Task) -> list[str]:
    names = [budget.metric for budget in spec.budgets if budget.metric != OWN_SCORE]
    return [name for name in names if not task.has_metric((task.f1 or name) if name == F1 else name)]


def _wrong_metrics(spec: JobSpec, task: Task, hint: str = "") -> SpecError:
    known = [
        name for name in dict.fromkeys([*task.metrics, *task.comparisons, *task.on_request]) if task.has_metric(name)
    ]
    return SpecError(
        f"{', '.join(_foreign_metrics(spec, task))} does not apply to {task.name}. "
        f"Give a budget on {' or '.join(known)}, as in {suggested_budget(task, bool(task.metrics))}.{hint}",
        field="budget",
    )
