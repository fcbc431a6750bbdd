"""From labels as files write them to the model's outputs."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from evoprune.pruning.data.columns import list_in
from evoprune.pruning.data.tables import number
from evoprune.pruning.spec.errors import SpecError, listing, suggest


@dataclass(frozen=True)
class ClassMap:
    names: list[str]  # by output
    origin: str  # how the order is known
    numbers: bool = True  # whether a whole number that is no name stands for that output

    @cached_property
    def _outputs(self) -> tuple[dict[str, set[int]], ...]:
        """By exact name, by name without case, and by each synonym, which ImageNet's names list with commas."""
        exact, plain, synonyms = (defaultdict[str, set[int]](set) for _ in range(3))
        for output, name in enumerate(self.names):
            exact[name].add(output)
            plain[_plain(name)].add(output)
            for synonym in name.split(","):
                synonyms[_plain(synonym)].add(output)
        return exact, plain, synonyms

    def encode(self, labels: list[str], source: str) -> Tensor:
        outputs = {label: self._output(label, source) for label in dict.fromkeys(labels)}
        return torch.tensor([outputs[label] for label in labels])

    def encode_sets(self, cells: list[str], source: str) -> Tensor:
        """[rows, classes] of 0 and 1. A cell has the names or a flag for each, as a list or parted by , ; or |."""
        sets = [label_set(cell, self.names) for cell in cells]
        flags = [[_integer(label) for label in labels] for labels in sets]
        if all(len(each) == len(self.names) and set(each) <= {0, 1} for each in flags):
            return torch.tensor(flags)
        y = torch.zeros(len(cells), len(self.names), dtype=torch.long)
        rows = [row for row, labels in enumerate(sets) for _ in labels]
        y[rows, self.encode([label for labels in sets for label in labels], source).long()] = 1
        return y

    def _output(self, label: str, source: str) -> int:
        exact, plain, synonyms = self._outputs
        for matches in (exact[label], plain[_plain(label)], synonyms[_plain(label)]):
            if len(matches) == 1:
                return min(matches)
        output = _integer(label)
        if self.numbers and output is not None and 0 <= output < len(self.names):
            return output
        raise SpecError(
            f"{source}: the label '{label}' is none of the model's {len(self.names)} classes ({listing(self.names)})."
            f"{suggest(label, self.names)} Rename it, or give the names in the order of the outputs as classes."
        )


def label_set(cell: str, names: Collection[str] = ()) -> list[str]:
    listed = [cell] if cell in names else list_in(cell)
    return [each.strip() for each in (re.split("[,;|]", cell) if listed is None else listed) if each.strip()]


def class_map(given: list[str], own: list[str] | None, labels: set[str], count: int, folders: bool) -> ClassMap:
    """Match the data's `labels` to the model's `count` outputs: by the spec's names, the model's own, or the labels."""
    if given:
        if len(given) != count or len(set(given)) != count:
            raise SpecError(
                f"has {len(set(given))} different names, but the model has {count}. Give each once.", field="classes"
            )
        return ClassMap(given, "classes", numbers=all(_integer(name) is None for name in given))
    # ImageNet's folders are named by WordNet ids, which models do not list but are ordered by.
    wordnet = len(labels) == count and all(re.fullmatch(r"n\d{8}", label) for label in labels)
    if own and len(own) == count and not wordnet:
        return ClassMap(own, "the model's label names", numbers=all(_integer(name) is None for name in own))
    if folders:
        distinct = sorted(labels)
    else:
        distinct = sorted({_plain(label): label for label in sorted(labels)}.values(), key=_plain)
    if folders and len(distinct) == count:
        return ClassMap(distinct, "the folders in alphabetical order, as ImageFolder numbers them", numbers=False)
    # Beyond ten, numbered folders are ambiguous: ImageFolder puts 10 before 2.
    if all(_integer(label) is not None for label in labels) and (count <= 10 or not folders):
        return ClassMap([str(output) for output in range(count)], "the labels' numbers")
    if len(distinct) == count:
        return ClassMap(distinct, "the labels in alphabetical order", numbers=False)
    raise SpecError(
        f"The data has {len(distinct)} classes ({listing(distinct)}) and the model {count}, with no names to match "
        "them by. Give all its classes, in the order of its outputs, as classes.",
        field="classes",
    )


def _plain(label: str) -> str:
    """Without case, word separators, or the spelling of a number."""
    value = _integer(label)
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", label.casefold()).strip() if value is None else str(value)


def _integer(label: str) -> int | None:
    """1 for `1`, `1.0`, `True`, and transformers' default name `LABEL_1`."""
    text = label.casefold().removeprefix("label_")
    value = {"false": 0.0, "true": 1.0}.get(text, number(text))
    return int(value) if value is not None and value.is_integer() else None
