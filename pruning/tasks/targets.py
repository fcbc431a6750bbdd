"""From a data field's labels, as its file has them, to its `y`."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from evoprune.pruning.data.context import RawDataset
from evoprune.pruning.data.examples import PADDING, WORD_START, Examples, NamedInputCollator
from evoprune.pruning.data.labels import ClassMap, class_map, label_set
from evoprune.pruning.data.tables import number
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.tasks.base import Task


def has_labels(raw: RawDataset) -> bool:
    return raw.labels is not None or raw.examples.y is not None


def unlabelled(raw: RawDataset, keeps_given: bool = False) -> RawDataset:
    """With `keeps_given`, the user's own score still gets them: names as their places in alphabetical order."""
    given = raw.examples.y
    if keeps_given and raw.labels and len(raw.labels) == len(raw.examples):
        numbers, names = [number(each) for each in raw.labels], sorted({*raw.labels, *raw.folders})
        given = torch.tensor([names.index(each) for each in raw.labels] if None in numbers else numbers)
    return RawDataset(replace(raw.examples, y=None, given=given if keeps_given else None), None, raw.folders)


def find_classes(
    spec: JobSpec, pretrained: Pretrained, told: str | None, raw: dict[str, RawDataset], sample: Tensor
) -> ClassMap | None:
    """None where no file has labels to map, or they are a regression's numbers. `test` must not steer the job."""
    known = [each for name, each in raw.items() if name != "test"]
    labels = {label for each in known for label in (*(each.labels or ()), *each.folders)}
    if not any(each.labels for each in raw.values()) or told in ("regression", "ranking"):
        return None
    width = sample.shape[-1] if told == "token-classification" else sample[0].numel()
    if told == "multi-label":
        labels = {label for cell in labels for label in label_set(cell)}
    if (
        told == "token-classification"
        and not (spec.classes or pretrained.label_names())
        and None in map(number, labels)
    ):
        raise SpecError("the model has no names for its tags. Give them, in the order of its outputs.", field="classes")
    numbers = {number(label) for label in labels}
    if width == 1 and None not in numbers and not numbers <= {0, 1} and not spec.classes:
        return None
    folders = any(each.folders for each in known)
    return class_map(spec.classes, pretrained.label_names(), labels, max(width, 2), folders)


def with_labels(examples: Examples, labels: list[str] | None, classes: ClassMap | None, told: str | None) -> Examples:
    if labels is None:
        return examples
    if classes is not None:
        y = (classes.encode_sets if told == "multi-label" else classes.encode)(labels, examples.source)
        if isinstance(examples.collator, NamedInputCollator) and WORD_START in examples.collator.extras:
            starts = examples.collator.extras[WORD_START]
            y = torch.full(starts.shape, PADDING).masked_scatter(starts, y)
        return replace(examples, y=y)
    values = [number(label) for label in labels]
    if None in values:
        raise SpecError(
            f"{examples.source}: the label '{labels[values.index(None)]}' is no number, as regression needs."
        )
    return replace(examples, y=torch.tensor(values))


def may_count_from_one(labels: list[str], classes: ClassMap) -> bool:
    numbers = {number(label) for label in set(labels)}
    return None not in numbers and 0 not in numbers and len(numbers) == len(classes.names) - 1 > 1


def with_next_tokens(examples: Examples) -> Examples:
    """Hugging Face's language models take their own input as labels and shift it themselves, so we must too."""
    collator = examples.collator
    ids = collator.arrays.get("input_ids") if isinstance(collator, NamedInputCollator) else examples.x
    if ids is None or examples.y is None or examples.y.dim() != 2 or ids.shape != examples.y.shape:
        return examples
    y = examples.y.long()
    if not ((y == ids) | (y == PADDING)).all():
        return examples
    return replace(examples, y=nn.functional.pad(y, (-1, 1), value=PADDING))


def first_targets(examples: Examples) -> Tensor | None:
    """`y`, or where padding is cut from batches, as much of it as the first row's outputs cover."""
    if examples.y is None:
        return None
    y, first = examples.y, examples.collator.batch(examples, slice(0, 1)).targets
    return y[:, : first.shape[1]] if y.dim() == 2 else y


def check_targets(examples: Examples, sample: Tensor, task: Task) -> None:
    if task.recognise(sample, first_targets(examples), asked=True) is None:
        raise SpecError(
            f"{examples.source}: y is {list(examples.targets.shape)}, which does not fit {task.name} with outputs of "
            f"{['n', *sample.shape[1:]]}. Give it the form that it has in data."
        )
