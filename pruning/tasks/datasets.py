"""A job's data, in the form that its model and its task take."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from evoprune.pruning.data.arrays import NamedInputCollator, holds_arrays
from evoprune.pruning.data.examples import PADDING, Examples
from evoprune.pruning.data.labels import ClassMap, class_map
from evoprune.pruning.data.reader import DataInputs, RawDataset, Reader
from evoprune.pruning.data.shapes import adapt_inputs
from evoprune.pruning.data.splits import LEAST_ROWS
from evoprune.pruning.data.tables import is_surely_table, number
from evoprune.pruning.data.text.running import TextCollator
from evoprune.pruning.data.text.translation import Seq2SeqCollator
from evoprune.pruning.data.text.words import DEFAULT_WINDOW, read_text
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.job import DATA_FIELDS, JobSpec
from evoprune.pruning.tasks import infer_task, text_task
from evoprune.pruning.tasks.base import Task
from evoprune.pruning.tasks.classification import Classification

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
    settled: dict[str, Any] = field(default_factory=dict)  # the spec's fields on reading, with defaults filled in
    classes: ClassMap | None = None


def load_datasets(inputs: DataInputs, model: nn.Module, pretrained: Pretrained, notes: list[str]) -> Datasets:
    spec = inputs.spec
    if not pretrained.keywords and _has_words(inputs, model):
        sets = _words(inputs, model, notes)
    else:
        reader = Reader(inputs, model, pretrained, notes)
        read = {name: reader.read(name) for name in DATA_FIELDS if name in inputs.data or getattr(spec, name)}
        if isinstance(read["data"].examples.collator, TextCollator | Seq2SeqCollator):
            sets = _text_sets(inputs, model, {name: each.examples for name, each in read.items()}, reader.settled)
        else:
            sets = _fit(inputs, model, pretrained, read, notes)
            sets = replace(sets, settled=sets.settled | reader.settled)
    for name, use in _APPLIES_TO.items():
        if getattr(spec, name) and name not in sets.settled:
            raise SpecError(f"{name}: applies to {use}, which this job does not have. Drop it, or check data.")
    return sets


def _has_words(inputs: DataInputs, model: nn.Module) -> bool:
    """Whether `data` is plain or parallel text, for a model with no tokenizer."""
    if "data" in inputs.data:
        return False
    names = inputs.spec.paths("data")
    if len(names) == 2:
        return True
    path = inputs.open(names[0], "data")
    if path.is_dir() or holds_arrays(path) or not any(isinstance(each, nn.Embedding) for each in model.modules()):
        return False
    return not is_surely_table(path, f"data '{names[0]}'", inputs.spec.encoding)


def _words(inputs: DataInputs, model: nn.Module, notes: list[str]) -> Datasets:
    if inputs.data:
        raise SpecError(f"{next(iter(inputs.data))}: holds arrays, but data is text. Give all in one form.")
    spec, sets = inputs.spec, read_text(inputs.spec, model, notes)
    window = {} if sets["data"].references else {"window": spec.window or DEFAULT_WINDOW}
    return _text_sets(inputs, model, sets, {"vocabulary": spec.vocabulary, **window})


def _text_sets(inputs: DataInputs, model: nn.Module, sets: dict[str, Examples], settled: dict[str, Any]) -> Datasets:
    data = sets["data"]
    if inputs.own_score:
        raise SpecError("score: takes arrays, not text. Give the token ids as x and y, or use a built-in metric.")
    for examples in sets.values():
        if type(examples.collator) is not type(data.collator):
            raise SpecError(f"{examples.source} is not text of the kind that data is. Give all in one form.")
    width = adapt_inputs(model, data, keywords=False).sample.shape[2]
    return Datasets(text_task(inputs.spec, width, parallel=bool(data.references)), sets, settled)


def _fit(
    inputs: DataInputs, model: nn.Module, pretrained: Pretrained, read: dict[str, RawDataset], notes: list[str]
) -> Datasets:
    spec = inputs.spec.model_copy(update={"task": inputs.spec.task or pretrained.task})
    if "train" in read and not spec.epochs:
        read["train"] = RawDataset(replace(read["train"].examples, y=None), None, read["train"].folders)
    fitted = {name: adapt_inputs(model, each.examples, pretrained.keywords) for name, each in read.items()}
    sample = fitted["data"].sample
    classes = _classes(spec, pretrained, read, sample[0].numel())
    labelled = {name: _with_labels(fitted[name].examples, each.labels, classes) for name, each in read.items()}
    labelled = {name: _shifted(each, sample) for name, each in labelled.items()} if pretrained.keywords else labelled
    if classes and classes.numbers and (labels := read["data"].labels) and _may_count_from_one(labels, classes):
        notes.append("The labels are numbers and 0 is not among them. They were taken to count from 0 all the same.")
    task = infer_task(spec, sample, _first_targets(labelled["data"]), labelled["data"].source)
    converted = {}
    for name, examples in labelled.items():
        notes += fitted[name].notes
        if examples.y is not None:
            if len(examples) < LEAST_ROWS:
                raise SpecError(f"{examples.source} has only one example. Give more; a few thousand are best.")
            if task.recognise(fitted[name].sample, _first_targets(examples), asked=True) is None:
                raise SpecError(
                    f"{examples.source}: y is {list(examples.y.shape)}, which does not fit {task.name} with outputs of "
                    f"{['n', *fitted[name].sample.shape[1:]]}. Give it the form that it has in data."
                )
            given = examples.y if inputs.own_score else None
            examples = replace(examples, y=task.targets(examples.y, examples.source), given=given)
        converted[name] = examples
    if type(task) is not Classification:
        return Datasets(task, converted)
    classes = classes or class_map(spec.classes, pretrained.label_names(), {"0"}, task.classes, folders=False)
    return Datasets(task, converted, {"classes": spec.classes}, classes)


def _may_count_from_one(labels: list[str], classes: ClassMap) -> bool:
    numbers = {number(label) for label in set(labels)}
    return None not in numbers and 0 not in numbers and len(numbers) == len(classes.names) - 1 > 1


def _shifted(examples: Examples, sample: Tensor) -> Examples:
    """Hugging Face's language models take their own input as labels, and shift it themselves."""
    if sample.dim() != 3 or examples.y is None or examples.y.dim() != 2:
        return examples
    ids, y = (
        examples.collator.arrays.get("input_ids") if isinstance(examples.collator, NamedInputCollator) else examples.x,
        examples.y.long(),
    )
    if ids is None or ids.shape != y.shape or not ((y == ids) | (y == PADDING)).all():
        return examples
    return replace(examples, y=nn.functional.pad(y, (-1, 1), value=PADDING))


def _first_targets(examples: Examples) -> Tensor:
    """`y`, or where padding is cut from batches, as much of it as the first row's outputs cover."""
    y, first = examples.targets, examples.collator.batch(examples, slice(0, 1)).targets
    return y[:, : first.shape[1]] if y.dim() == 2 else y


def _classes(spec: JobSpec, pretrained: Pretrained, read: dict[str, RawDataset], width: int) -> ClassMap | None:
    """None where no file has labels to map, or they are the numbers of a regression. `test` has no say."""
    known = [each for name, each in read.items() if name != "test"]
    labels = {label for each in known for label in (*(each.labels or ()), *each.folders)}
    if not any(each.labels for each in read.values()) or spec.task == "regression":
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
    if None in (values := [number(label) for label in labels]):
        raise SpecError(
            f"{examples.source}: the label '{labels[values.index(None)]}' is no number, as regression needs."
        )
    return replace(examples, y=torch.tensor(values))
