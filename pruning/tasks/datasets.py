"""Finding a job's task, and bringing its data into the form that the model and that task take."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from evoprune.pruning.data.arrays import holds_arrays
from evoprune.pruning.data.examples import LEAST_ROWS, PADDING, Examples, NamedInputCollator
from evoprune.pruning.data.labels import ClassMap, class_map
from evoprune.pruning.data.reader import DataInputs, RawDataset, Reader
from evoprune.pruning.data.shapes import adapt_inputs, embedding_sizes
from evoprune.pruning.data.tables import is_surely_table, number
from evoprune.pruning.data.text import Seq2SeqCollator, TextCollator
from evoprune.pruning.data.words import DEFAULT_WINDOW, read_text
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.job import DATA_FIELDS, JobSpec
from evoprune.pruning.spec.quantities import OWN_SCORE
from evoprune.pruning.tasks.kinds import (
    TASKS,
    Classification,
    LanguageModel,
    Opaque,
    Regression,
    Task,
    Translation,
    is_whole,
)

# A setting that the job's data makes no use of is refused: ignoring it would hide a mistake.
_APPLIES_TO = {
    "vocabulary": "text for a model with no tokenizer of its own",
    "window": "plain text, or text for a tokenizer",
    "prefix": "parallel text for a Hugging Face model",
    "text_column": "tables for a model with a tokenizer",
    "label_column": "tables",
    "classes": "classification",
    **dict.fromkeys(("image_size", "mean", "std"), "image folders"),
}


@dataclass(frozen=True)
class Datasets:
    task: Task
    examples: dict[str, Examples]  # by field
    settled: dict[str, Any] = field(default_factory=dict)  # the spec's fields that reading used, defaults filled in
    classes: ClassMap | None = None


def load_datasets(inputs: DataInputs, model: nn.Module, pretrained: Pretrained, notes: list[str]) -> Datasets:
    """Read every data field, infer the task from `data`, and check that the other fields fit it too."""
    spec = inputs.spec
    if not pretrained.keywords and _is_word_level_text(inputs, model):
        if inputs.data:
            raise SpecError(f"{next(iter(inputs.data))}: holds arrays, but data is text. Give all in one form.")
        examples = read_text(spec, model, notes)
        window = {} if examples["data"].references else {"window": spec.window or DEFAULT_WINDOW}
        sets = Datasets(_text_task(inputs, model, examples), examples, {"vocabulary": spec.vocabulary, **window})
    else:
        reader = Reader(inputs, model, pretrained, notes)
        raw = {name: reader.read(name) for name in DATA_FIELDS if name in inputs.data or getattr(spec, name)}
        if isinstance(raw["data"].examples.collator, TextCollator | Seq2SeqCollator):
            examples = {name: each.examples for name, each in raw.items()}
            sets = Datasets(_text_task(inputs, model, examples), examples, reader.settled)
        else:
            sets = _labelled_datasets(inputs, model, pretrained, raw, notes)
            sets = replace(sets, settled=sets.settled | reader.settled)
    for name, use in _APPLIES_TO.items():
        if getattr(spec, name) and name not in sets.settled:
            raise SpecError(f"{name}: applies to {use}, which this job does not have. Drop it, or check data.")
    return sets


def _is_word_level_text(inputs: DataInputs, model: nn.Module) -> bool:
    """Whether `data` is plain or parallel text, for a model with no tokenizer."""
    if "data" in inputs.data:
        return False
    names = inputs.spec.paths("data")
    if len(names) == 2:
        return True
    path = inputs.open(names[0], "data")
    if path.is_dir() or holds_arrays(path) or not embedding_sizes(model):
        return False
    return not is_surely_table(path, f"data '{names[0]}'", inputs.spec.encoding)


def _text_task(inputs: DataInputs, model: nn.Module, sets: dict[str, Examples]) -> Task:
    data = sets["data"]
    if inputs.own_score:
        raise SpecError("score: takes arrays, not text. Give the token ids as x and y, or use a built-in metric.")
    for examples in sets.values():
        if type(examples.collator) is not type(data.collator):
            raise SpecError(f"{examples.source} is not text of the kind that data is. Give all in one form.")
    _, sample = adapt_inputs(model, data, hugging_face=False, notes=[])
    return text_task(inputs.spec, sample.shape[2], parallel=bool(data.references))


def _labelled_datasets(
    inputs: DataInputs, model: nn.Module, pretrained: Pretrained, raw: dict[str, RawDataset], notes: list[str]
) -> Datasets:
    spec = inputs.spec.model_copy(update={"task": inputs.spec.task or pretrained.task})
    if "train" in raw and not spec.epochs:  # Only retraining uses its labels, so odd ones should not stop the job.
        raw["train"] = RawDataset(replace(raw["train"].examples, y=None), None, raw["train"].folders)
    sets, samples = {}, {}
    for name, each in raw.items():
        sets[name], samples[name] = adapt_inputs(model, each.examples, pretrained.keywords, notes)
    classes = _classes(spec, pretrained, raw, samples["data"][0].numel())
    for name, each in raw.items():
        sets[name] = _with_labels(sets[name], each.labels, classes)
        if pretrained.keywords and samples["data"].dim() == 3:
            sets[name] = _with_next_tokens(sets[name])
    if classes and classes.numbers and _may_count_from_one(raw["data"].labels or [], classes):
        notes.append("The labels are numbers and 0 is not among them. They were taken to count from 0 all the same.")
    task = infer_task(spec, samples["data"], _first_targets(sets["data"]), sets["data"].source)
    for name, examples in sets.items():
        if examples.y is not None:
            _check_targets(examples, samples[name], task)
            given = examples.y if inputs.own_score else None
            sets[name] = replace(examples, y=task.targets(examples.y, examples.source), given=given)
    if type(task) is not Classification:
        return Datasets(task, sets)
    # Arrays hold output numbers already, but the report still names the classes.
    classes = classes or class_map(spec.classes, pretrained.label_names(), {"0"}, task.classes, folders=False)
    return Datasets(task, sets, {"classes": spec.classes}, classes)


def _check_targets(examples: Examples, sample: Tensor, task: Task) -> None:
    if len(examples) < LEAST_ROWS:
        raise SpecError(f"{examples.source} has only one example. Give more; a few thousand are best.")
    if task.recognise(sample, _first_targets(examples), asked=True) is None:
        raise SpecError(
            f"{examples.source}: y is {list(examples.targets.shape)}, which does not fit {task.name} with outputs of "
            f"{['n', *sample.shape[1:]]}. Give it the form that it has in data."
        )


def _may_count_from_one(labels: list[str], classes: ClassMap) -> bool:
    numbers = {number(label) for label in set(labels)}
    return None not in numbers and 0 not in numbers and len(numbers) == len(classes.names) - 1 > 1


def _with_next_tokens(examples: Examples) -> Examples:
    """Hugging Face's language models take their own input as labels and shift it themselves, so we must too."""
    collator = examples.collator
    ids = collator.arrays.get("input_ids") if isinstance(collator, NamedInputCollator) else examples.x
    if ids is None or examples.y is None or examples.y.dim() != 2 or ids.shape != examples.y.shape:
        return examples
    y = examples.y.long()
    if not ((y == ids) | (y == PADDING)).all():
        return examples
    return replace(examples, y=nn.functional.pad(y, (-1, 1), value=PADDING))


def _first_targets(examples: Examples) -> Tensor:
    """`y`, or where padding is cut from batches, as much of it as the first row's outputs cover."""
    y, first = examples.targets, examples.collator.batch(examples, slice(0, 1)).targets
    return y[:, : first.shape[1]] if y.dim() == 2 else y


def _classes(spec: JobSpec, pretrained: Pretrained, raw: dict[str, RawDataset], width: int) -> ClassMap | None:
    """None where no file has labels to map, or they are a regression's numbers. `test` must not steer the job."""
    known = [each for name, each in raw.items() if name != "test"]
    labels = {label for each in known for label in (*(each.labels or ()), *each.folders)}
    if not any(each.labels for each in raw.values()) or spec.task == "regression":
        return None
    numbers = {number(label) for label in labels}
    if width == 1 and None not in numbers and not numbers <= {0, 1} and not spec.classes:
        return None
    folders = any(each.folders for each in known)
    return class_map(spec.classes, pretrained.label_names(), labels, max(width, 2), folders)


def _with_labels(examples: Examples, labels: list[str] | None, classes: ClassMap | None) -> Examples:
    if labels is None:
        return examples
    if classes is not None:
        return replace(examples, y=classes.encode(labels, examples.source))
    values = [number(label) for label in labels]
    if None in values:
        raise SpecError(
            f"{examples.source}: the label '{labels[values.index(None)]}' is no number, as regression needs."
        )
    return replace(examples, y=torch.tensor(values))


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
