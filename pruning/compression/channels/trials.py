"""Trying each set: with some units cut out, the model must run, and answer as it does with those units silenced.

That catches what no trace shows, such as a width written into `forward`, and finds the attributes that hold a width.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, islice, takewhile

import torch
from torch import Tensor, nn

from evoprune.pruning.compression.channels.cutting import Attribute, attribute_values, axis_masks, cut, layer_attributes
from evoprune.pruning.compression.channels.sets import ChannelSet
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.outputs import ModelInput, forward, tensor_at
from evoprune.pruning.models.precision import widened
from evoprune.pruning.models.tensors import resize

# Set whenever their values fit, even if `forward` does not read them.
_COUNTS = re.compile(r"\w*heads|n_?head|num_head|all_head_size|split_size|inner_dim|intermediate_size")
_MOST_GUESSES = 40


@dataclass
class Trials:
    model: nn.Module
    state: State
    parts: list[ModelInput]
    passed: list[ChannelSet] = field(default_factory=list)
    failed: list[ChannelSet] = field(default_factory=list)
    _own: dict[int, list[Attribute]] = field(default_factory=dict)  # by a set's id: those of modules around its layers

    def run(self, sets: list[ChannelSet]) -> None:
        self._own = {id(each): [a for a in self._suspects(each) if _is_count(a)] for each in sets}
        with widened(self.model):  # In half precision, rounding would hide a wrong cut.
            self._add(sets)

    def attributes(self, sets: list[ChannelSet]) -> list[Attribute]:
        return [*layer_attributes(self.model, sets, self.state), *(a for each in sets for a in self._own[id(each)])]

    def _add(self, sets: list[ChannelSet]) -> None:
        if not sets or self._works([*self.passed, *sets]):
            self.passed += sets
        elif len(sets) > 1:
            self._add(sets[: len(sets) // 2])
            self._add(sets[len(sets) // 2 :])
        else:
            (each,) = sets
            for guess in islice(self._guesses(each), _MOST_GUESSES):
                self._own[id(each)] = guess
                if self._works([*self.passed, each]):
                    return self.passed.append(each)
            self.failed.append(each)
        return None

    def _guesses(self, each: ChannelSet) -> Iterator[list[Attribute]]:
        """The fewest changes first."""
        likely, suspects = self._own[id(each)], self._suspects(each)
        for count in (1, 2, 3):
            for toggled in combinations(suspects, count):
                yield [a for a in suspects if (a in likely) != (a in toggled)]

    def _suspects(self, each: ChannelSet) -> list[Attribute]:
        """Whole numbers that the count of units divides, on the modules that hold the set's layers."""
        filled = [(name, axis) for (name, axis), at in each.places.items() if at.numel() == self._size(name, axis)]
        paths = [name.split(".")[:-1] for name, _ in (*each.producers, *each.consumers)]
        top = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))
        owners = {".".join(path[:end]) for path in paths for end in range(top, max(len(path), 1))}
        modules, each_has = dict(self.model.named_modules()), [places.shape[1] for places in each.places.values()]
        return [
            Attribute(f"{path}.{name}".lstrip("."), filled[0], value, self._size(*filled[0]))
            for path in sorted(owners & modules.keys())
            for name, value in vars(modules[path]).items()
            if filled and type(value) is int and value > 0 and value % each.units == 0
            if any(count % (value // each.units) == 0 for count in each_has)
        ]

    def _size(self, name: str, axis: int) -> int:
        return self.state[name].shape[axis]

    def _works(self, sets: list[ChannelSet]) -> bool:
        generator, attributes = torch.Generator().manual_seed(0), self.attributes(sets)
        for narrowest in (0.0, 0.5):  # the chance that a set keeps as little as it may
            masks = axis_masks(sets, [_some(each, narrowest, generator) for each in sets], self.state)
            narrow, silenced = cut(self.state, masks), dict[str, Tensor]()
            if (found := self._outputs(narrow, attributes)) is None:
                return False
            for name, axis in dict.fromkeys(axis for each in sets for axis in each.consumers):
                gone = (~masks[name, axis]).nonzero().flatten()
                silenced[name] = silenced.get(name, self.state[name]).index_fill(axis, gone, 0)
            expected = self._outputs(silenced, [])
            if expected is None or expected.shape != found.shape or _differ(expected, found):
                return False
        return True

    def _outputs(self, tensors: State, attributes: list[Attribute]) -> Tensor | None:
        """None if the model raises. Either way it is left as it was."""
        before = {name: tensor_at(self.model, name).data for name in tensors}
        try:
            with suppress(Exception), torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                resize(
                    self.model, {k: v.to(before[k]) for k, v in tensors.items()}, attribute_values(attributes, tensors)
                )
                return torch.cat([forward(self.model, x).flatten() for x in self.parts])
            return None
        finally:
            with suppress(RuntimeError):  # A scripted module's constants could not be set in the first place.
                resize(self.model, before, attribute_values(attributes, before))


def _is_count(attribute: Attribute) -> bool:
    return bool(_COUNTS.fullmatch(attribute.name.rpartition(".")[2]))


def _some(each: ChannelSet, narrowest: float, generator: torch.Generator) -> Tensor:
    chance, share = torch.rand(2, generator=generator).tolist()
    count = each.fewest if chance < narrowest else max(each.fewest, int(each.units * (0.5 + 0.45 * share)))
    return torch.randperm(each.units, generator=generator) < count


def _differ(expected: Tensor, found: Tensor) -> bool:
    expected, found = (each.nan_to_num(0, 0, 0).double() for each in (expected, found))
    return bool((expected - found).norm() > 1e-3 * expected.norm() + 1e-6)
