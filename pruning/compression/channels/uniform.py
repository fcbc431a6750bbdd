"""`uniform_widths`: which sets a Hugging Face config can state. Found by changing settings and comparing shapes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch

from evoprune.pruning.compression.channels.cutting import Attribute, axis_masks
from evoprune.pruning.compression.channels.sets import ChannelSet
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.pretrained.huggingface import HuggingFaceModel, is_hugging_face, quiet_transformers
from evoprune.pruning.spec.errors import SpecError

# Equal shapes do not prove enough: halving head_dim gives those of half the heads.
_NAMES = {True: re.compile(r"heads$|n_head$"), False: re.compile(r"inner|intermediate|ff|hidden_dim|mlp")}
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Family:
    """Sets that one or two settings give one width."""

    sets: list[ChannelSet]
    settings: list[Attribute]
    widths: list[int]


def stated_by_config(dense: DenseModel, sets: list[ChannelSet], widths: dict[int, list[int]]) -> list[Family]:
    """`widths` are those that each set may have, by its id. Raises SpecError if there are none."""
    if not is_hugging_face(model := dense.source.build()):
        raise SpecError("uniform_widths: applies to a Hugging Face model, and this is none. Drop it.")
    config, families, tried = _Config(type(model), model.config, dense), list[Family](), set()
    del model
    for each in sets:
        if not any(each is member for family in families for member in family.sets):
            for keys in _suspects(config.values, each):
                if (guess := (each.units, *keys.items())) not in tried:
                    tried.add(guess)
                    if family := config.family(keys, [one for one in sets if one.units == each.units], widths):
                        families.append(family)
                        break
    if not families:
        raise SpecError(
            "uniform_widths: this model's config cannot state a narrower shape for any of its layers. Drop it, and "
            "open the result with load.py."
        )
    return families


def _suspects(values: dict[str, Any], channels: ChannelSet) -> Iterator[dict[str, int]]:
    """Settings, each with its value for one unit. One that is None stands for a default, as GPT-2's n_inner does."""
    counts = [places.shape[1] for places in channels.places.values()]
    keys: dict[str, int] = {}
    for key, value in values.items():
        value = channels.units * channels.channels_each if value is None else value
        if _NAMES[channels.heads].search(key) and type(value) is int and value > 0 and value % channels.units == 0:
            keys |= {key: value // channels.units} if any(n % (value // channels.units) == 0 for n in counts) else {}
    for count in (1, 2):
        yield from map(dict, combinations(keys.items(), count))


class _Config:
    def __init__(self, kind: type, config: Any, dense: DenseModel) -> None:
        self._kind, self._config, self._state = kind, config, dense.state
        self.values: dict[str, Any] = config.to_dict()
        self._aliases = {alias for _, *aliases in dense.tied for alias in aliases}

    def family(self, keys: dict[str, int], sets: list[ChannelSet], widths: dict[int, list[int]]) -> Family | None:
        *narrower, units = widths[id(sets[0])]
        width, shapes = next(((w, shapes) for w in narrower if (shapes := self._shapes(keys, w))), (0, None))
        if shapes is None:
            return None
        members = [each for each in sets if self._narrowed(shapes, *each.producers[0])]
        masks = axis_masks(members, [torch.arange(units) < width] * len(members), self._state)
        for name, tensor in self._state.items():
            sizes = (int(masks[name, i].sum()) if (name, i) in masks else size for i, size in enumerate(tensor.shape))
            if not members or (name not in self._aliases and shapes.get(name) != tuple(sizes)):
                return None
        name, axis = members[0].producers[0]
        size = self._state[name].shape[axis]
        settings = [Attribute(key, (name, axis), each * units, size) for key, each in keys.items()]
        # Configs and modules have rules on the number of heads.
        allowed = [each for each in narrower if not members[0].heads or self._shapes(keys, each)]
        return Family(members, settings, [*allowed, units])

    def _narrowed(self, shapes: Shapes, name: str, axis: int) -> bool:
        return name in shapes and shapes[name][axis] != self._state[name].shape[axis]

    def _shapes(self, keys: dict[str, int], units: int) -> Shapes | None:
        try:
            with quiet_transformers(), torch.device("meta"):
                config = type(self._config).from_dict(self.values | {key: each * units for key, each in keys.items()})
                model = HuggingFaceModel(self._kind, config, None).build()
        except Exception:  # Each model refuses a setting in its own way.
            return None
        return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
