"""Trial cuts, which catch what no trace shows, such as a width written into `forward`.

With some units of a set cut out, the model must answer as it does with those units masked, and must still run in
training mode. Where it does not, an attribute such as `self.num_heads` may hold the width, so the trial is repeated
with likely attributes scaled along with the cut.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import combinations, islice

import torch
from torch import Tensor, nn

from evoprune.pruning.compression.channels.labels import Axis
from evoprune.pruning.compression.channels.sets import (
    Attribute,
    ChannelSet,
    attribute_values,
    axis_masks,
    common_module,
    cut,
    layer_attributes,
    removed_counts,
)
from evoprune.pruning.compression.channels.tracer import answers
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.modes import seeded, training_error
from evoprune.pruning.models.outputs import ModelInput, call, tensor_at
from evoprune.pruning.models.precision import widened
from evoprune.pruning.models.tensors import differ, resize

# Set whenever their values fit, even if `forward` does not read them.
_COUNTS = re.compile(r"\w*heads|n_?head|num_head|all_head_size|split_size|inner_dim|intermediate_size")
_HIDDEN_SIZES = re.compile(r"n_?hid|\w*hidden(_size|_dim|_units)?")  # the same, for a recurrent layer
_MOST_GUESSES = 40  # Each costs forward passes. This covers every pair among eight attributes.
_TOLERANCE = 1e-3  # of an output's norm: more than summing in another order explains in fp32
_IN_EVAL = "without some of them the model failed or answered wrongly; look for a fixed size in forward"
_IN_TRAINING = "without some of them the model failed in training mode; look for a fixed size in forward"


class Trials:
    """Tries sets on the batches `parts`, and leaves the model as it was."""

    def __init__(self, model: nn.Module, state: State, parts: list[ModelInput], recurrent: bool) -> None:
        self._model, self._state, self._parts, self._recurrent = model, state, parts, recurrent
        self.passed: list[ChannelSet] = []
        self.failed: dict[ChannelSet, str] = {}  # with the reason
        self._attributes: dict[ChannelSet, list[Attribute]] = {}
        self._further = False
        with widened(model):
            self._dense_errors = self._training_errors()

    def admit(self, sets: list[ChannelSet]) -> None:
        """As the first release did, whose checkpoints rely on the same sets passing in the same order."""
        self._attributes |= {each: self._likely(each) for each in sets}
        with widened(self._model):  # In half precision, rounding would hide a wrong cut.
            self._bisect(sets)

    def admit_further(self, sets: list[ChannelSet]) -> None:
        """With a wider search for attributes. Sets that have failed alone may share one, and are tried as one."""
        self._further = True
        self.admit(sets)
        by_units = defaultdict(list)
        for each in self.failed:
            by_units[each.units, each.heads].append(each)
        for members in (each for each in by_units.values() if len(each) > 1):
            joined = ChannelSet.joining(members)
            self.admit([joined])
            for each in members if joined in self.passed else [joined]:
                del self.failed[each]

    def attributes(self, sets: list[ChannelSet]) -> list[Attribute]:
        """All that must follow when these sets are cut."""
        guessed = [attribute for each in sets for attribute in self._attributes[each]]
        return layer_attributes(self._model, sets, self._state) + guessed

    def _bisect(self, sets: list[ChannelSet]) -> None:
        """Most sets pass, so they are tried together, and halved only to find those that do not."""
        fault = self._fault([*self.passed, *sets]) if sets else None
        if fault is None:
            self.passed += sets
        elif len(sets) > 1:
            self._bisect(sets[: len(sets) // 2])
            self._bisect(sets[len(sets) // 2 :])
        else:
            (channels,) = sets
            for guess in islice(self._guesses(channels), _MOST_GUESSES):
                self._attributes[channels] = guess
                if self._fault([*self.passed, channels]) is None:
                    self.passed.append(channels)
                    return
            self.failed[channels] = fault

    def _guesses(self, channels: ChannelSet) -> Iterator[list[Attribute]]:
        """Choices of attributes to scale, those nearest to the first choice first."""
        likely, suspects = self._attributes[channels], self._suspects(channels)
        choices: dict[str, list[Attribute]] = defaultdict(list)
        for each in suspects:  # A set may span dozens of like modules, whose attributes then go together.
            choices[each.name.rpartition(".")[2] if self._further else each.name].append(each)
        for count in (1, 2, 3):
            for chosen in combinations(choices.values(), count):
                toggled = set().union(*chosen)
                yield [each for each in suspects if (each in likely) != (each in toggled)]

    def _likely(self, channels: ChannelSet) -> list[Attribute]:
        modules = dict(self._model.named_modules())
        layers = [modules.get(name.rpartition(".")[0]) for name, _ in channels.producers]
        names = _HIDDEN_SIZES if any(isinstance(each, nn.RNNBase | nn.RNNCellBase) for each in layers) else _COUNTS
        return [each for each in self._suspects(channels) if names.fullmatch(each.name.rpartition(".")[2])]

    def _suspects(self, channels: ChannelSet) -> list[Attribute]:
        """Whole numbers that could be a width of the set, on the modules that hold its layers."""
        # An attribute is scaled with the size of an axis, so that axis must hold nothing but this set.
        filled = [(name, i) for (name, i), at in channels.places.items() if at.numel() == self._state[name].shape[i]]
        if not filled:
            return []
        size = self._state[filled[0][0]].shape[filled[0][1]]
        weights = [name for name, _ in channels.places if self._state[name].dim() > 1]
        paths, top = [name.split(".")[:-1] for name in weights], len(common_module(weights))
        if self._further and not channels.heads:  # A first state may be made far from its layer.
            top = 0
        owners = {".".join(path[:end]) for path in paths for end in range(top, max(len(path), 1))}
        modules = dict(self._model.named_modules())
        return [
            Attribute(f"{path}.{name}".lstrip("."), filled[0], value, size)
            for path in sorted(owners & modules.keys())
            for name, value in vars(modules[path]).items()
            if channels.may_be_counted_by(value)
        ]

    def _fault(self, sets: list[ChannelSet]) -> str | None:
        """What goes wrong when these sets are cut together, if anything."""
        generator, attributes = torch.Generator().manual_seed(0), self.attributes(sets)
        for narrowest in (0.0, 0.5):
            kept = [_random_cut(each, narrowest, generator) for each in sets]
            masks = axis_masks(sets, kept, self._state)
            masked: State = {}
            for name, axis in dict.fromkeys(axis for each in sets for axis in each.consumers):
                gone = (~masks[name, axis]).nonzero().flatten()
                masked[name] = masked.get(name, self._state[name]).index_fill(axis, gone, 0)
            try:
                with self._holding(cut(self._state, masks), attributes, removed_counts(sets, kept)):
                    found, errors = self._outputs(), self._training_errors()
                with self._holding(masked, [], {}):
                    expected = self._outputs()
            except Exception:  # The user's code can fail in any way.
                return _IN_EVAL
            if len(expected) != len(found) or any(map(partial(differ, tolerance=_TOLERANCE), expected, found)):
                return _IN_EVAL
            if any(error and error != dense for error, dense in zip(errors, self._dense_errors, strict=True)):
                return _IN_TRAINING
        return None

    @contextmanager
    def _holding(self, tensors: State, attributes: list[Attribute], removed: dict[Axis, int]) -> Iterator[None]:
        before = {name: tensor_at(self._model, name).data for name in tensors}
        try:
            converted = {name: tensor.to(before[name]) for name, tensor in tensors.items()}
            resize(self._model, converted, attribute_values(attributes, removed))
            yield
        finally:
            with suppress(RuntimeError):  # A scripted module's constants could not be set in the first place.
                resize(self._model, before, attribute_values(attributes, {}))

    def _outputs(self) -> list[Tensor]:
        with seeded():
            return [each.double() for x in self._parts for each in self._answers(x)]

    def _answers(self, x: ModelInput) -> list[Tensor]:
        return list(answers(self._model, x, call(self._model, x), self._recurrent).values())

    def _training_errors(self) -> list[str | None]:
        """The outputs cannot be compared, since dropout draws other masks for other shapes."""
        return [training_error(self._model, x) for x in self._parts]


def _random_cut(channels: ChannelSet, narrowest: float, generator: torch.Generator) -> Tensor:
    """A mask that keeps 50 to 95% of the units or, with the chance `narrowest`, as few as it may."""
    chance, share = torch.rand(2, generator=generator).tolist()
    count = 0 if chance < narrowest else int(channels.units * (0.5 + 0.45 * share))
    orders = torch.stack([torch.randperm(channels.units, generator=generator) for _ in channels.parts])
    return orders < max(count, channels.fewest)
