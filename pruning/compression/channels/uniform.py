"""`uniform_widths`: which sets a Hugging Face config can state. Found by changing settings and comparing shapes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch

from evoprune.pruning.compression.channels.attributes import Attribute
from evoprune.pruning.compression.channels.sets import ChannelSet, axis_masks
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.pretrained.huggingface import HuggingFaceModel, is_hugging_face, quiet_transformers
from evoprune.pruning.spec.errors import SpecError

# Equal shapes do not prove enough: halving head_dim gives those of half the heads. So a setting's name must fit too.
_HEAD_SETTINGS = re.compile(r"heads$|n_head$")
_WIDTH_SETTINGS = re.compile(r"inner|intermediate|ff|hidden_dim|mlp")
Shapes = dict[str, tuple[int, ...]]
Guess = dict[str, int]  # settings, each with its value for one unit


@dataclass(frozen=True)
class Family:
    """Sets that one or two settings give one width."""

    sets: list[ChannelSet]
    settings: list[Attribute]
    widths: list[int]


def stated_by_config(dense: DenseModel, widths: dict[ChannelSet, list[int]]) -> list[Family]:
    """`widths` are those that each set may have. Raises SpecError if the config can state none."""
    config = _Config(dense)
    families: list[Family] = []
    tried = []
    for channels in widths:
        if any(channels in family.sets for family in families):
            continue
        alike = [each for each in widths if each.units == channels.units]
        for guess in config.guesses(channels):
            if (channels.units, guess) in tried:
                continue
            tried.append((channels.units, guess))
            family = config.family(guess, alike, widths[alike[0]])
            if family:
                families.append(family)
                break
    if not families:
        raise SpecError(
            "this model's config cannot state a narrower shape for any of its layers. Drop it, and "
            "open the result with load.py.",
            field="uniform_widths",
        )
    return families


class _Config:
    def __init__(self, dense: DenseModel) -> None:
        model: Any = dense.source.build()
        if not is_hugging_face(model):
            raise SpecError("applies to a Hugging Face model, and this is none. Drop it.", field="uniform_widths")
        self._model_class, self._state = type(model), dense.state
        self._config = model.config
        self._values: dict[str, Any] = self._config.to_dict()
        self._aliases = {alias for _, *aliases in dense.tied for alias in aliases}

    def guesses(self, channels: ChannelSet) -> Iterator[Guess]:
        """Single settings, and then pairs, such as the numbers of query heads and of key-value heads."""
        names, suspects = _HEAD_SETTINGS if channels.heads else _WIDTH_SETTINGS, {}
        for key, value in self._values.items():
            if value is None:  # It stands for a default, as GPT-2's n_inner does.
                value = channels.units * channels.channels_each
            if names.search(key) and channels.may_be_counted_by(value):
                suspects[key] = value // channels.units
        for count in (1, 2):
            yield from map(dict, combinations(suspects.items(), count))

    def family(self, guess: Guess, sets: list[ChannelSet], widths: list[int]) -> Family | None:
        """Those of `sets` that the settings narrow, if that changes every shape just as cutting them would."""
        *narrower, units = widths
        for width in narrower:
            shapes = self._shapes(guess, width)
            if shapes:
                break
        else:
            return None
        members = [each for each in sets if self._narrowed(shapes, *each.producers[0])]
        if not members:
            return None
        masks = axis_masks(members, [torch.arange(units) < width] * len(members), self._state)
        for name, tensor in self._state.items():
            sizes = (int(masks[name, i].sum()) if (name, i) in masks else size for i, size in enumerate(tensor.shape))
            if name not in self._aliases and shapes.get(name) != tuple(sizes):
                return None
        name, axis = members[0].producers[0]
        size = self._state[name].shape[axis]
        settings = [Attribute(key, (name, axis), each * units, size) for key, each in guess.items()]
        if members[0].heads:  # Configs and modules have rules on the number of heads.
            narrower = [each for each in narrower if self._shapes(guess, each)]
        return Family(members, settings, [*narrower, units])

    def _narrowed(self, shapes: Shapes, name: str, axis: int) -> bool:
        return name in shapes and shapes[name][axis] != self._state[name].shape[axis]

    def _shapes(self, guess: Guess, units: int) -> Shapes | None:
        """Of the model that the config builds with so many units, if it builds one."""
        values = self._values | {key: each * units for key, each in guess.items()}
        try:
            with quiet_transformers(), torch.device("meta"):
                model = HuggingFaceModel(self._model_class, type(self._config).from_dict(values), None).build()
        except Exception:  # Each model refuses a setting in its own way.
            return None
        return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
