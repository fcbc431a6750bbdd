"""From labels as files write them to the model's outputs."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from evoprune.pruning.data.tables import number
from evoprune.pruning.spec.errors import SpecError, listing, suggest


@dataclass(frozen=True)
class ClassMap:
    names: list[str]  # by output
    origin: str  # how the order is known
    numbers: bool = True  # whether a whole number that is no name stands for that output

    @cached_property
    def _indices(self) -> list[dict[str, list[int]]]:
        """By the name as it is, without case, and by each of its synonyms, which ImageNet lists with commas."""
        indices: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(3)]
        for place, name in enumerate(self.names):
            for index, keys in zip(indices, ({name}, {_plain(name)}, set(map(_plain, name.split(",")))), strict=True):
                for key in keys:
                    index[key].append(place)
        return indices

    def encode(self, labels: list[str], source: str) -> Tensor:
        places = {label: self._place(label, source) for label in dict.fromkeys(labels)}
        return torch.tensor([places[label] for label in labels])

    def _place(self, label: str, source: str) -> int:
        for index, key in zip(self._indices, (label, _plain(label), _plain(label)), strict=True):
            if len(index[key]) == 1:
                return index[key][0]
        if self.numbers and (place := _whole(label)) is not None and 0 <= place < len(self.names):
            return place
        raise SpecError(
            f"{source}: the label '{label}' is none of the model's {len(self.names)} classes ({listing(self.names)})."
            f"{suggest(label, self.names)} Rename it, or give the names in the order of the outputs as classes."
        )


def class_map(given: list[str], own: list[str] | None, labels: set[str], count: int, folders: bool) -> ClassMap:
    """`labels` are all that the data has, `count` is the model's classes, and `folders` says that they name folders."""
    if given:
        if len(given) != count or len(set(given)) != count:
            raise SpecError(
                f"classes: has {len(set(given))} different names, but the model has {count}. Give each once."
            )
        return ClassMap(given, "classes", numbers=all(_whole(name) is None for name in given))
    if (
        own
        and len(own) == count
        and not all(re.fullmatch(r"n\d{8}", label) and len(labels) == count for label in labels)
    ):
        return ClassMap(own, "the model's label names", numbers=all(_whole(name) is None for name in own))
    distinct = (
        sorted(labels) if folders else sorted({_plain(label): label for label in sorted(labels)}.values(), key=_plain)
    )
    if folders and len(distinct) == count:
        return ClassMap(distinct, "the folders in alphabetical order, as ImageFolder numbers them", numbers=False)
    if all(_whole(label) is not None for label in labels) and (count <= 10 or not folders):
        return ClassMap([str(place) for place in range(count)], "the labels' numbers")
    if len(distinct) == count:
        return ClassMap(distinct, "the labels in alphabetical order", numbers=False)
    raise SpecError(
        f"The data has {len(distinct)} classes ({listing(distinct)}) and the model {count}, with no names to match "
        "them by. Give all its classes, in the order of its outputs, as classes."
    )


def _plain(label: str) -> str:
    return (
        str(whole)
        if (whole := _whole(label)) is not None
        else re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", label.casefold()).strip()
    )


def _whole(label: str) -> int | None:
    text = label.casefold().removeprefix("label_")
    value = {"false": 0.0, "true": 1.0}.get(text, number(text))
    return int(value) if value is not None and value.is_integer() else None
