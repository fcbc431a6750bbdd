"""What may let a set pass its trial: attributes that hold its width, and forwards that have it written in."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, islice

from torch import nn

from evoprune.pruning.compression.channels.attributes import Attribute
from evoprune.pruning.compression.channels.forwards import FirstState, Replacement, Rewrite
from evoprune.pruning.compression.channels.sets import ChannelSet, common_module
from evoprune.pruning.models.checkpoints import State

# Set whenever their values fit, even if `forward` does not read them.
_COUNTS = re.compile(r"\w*heads|n_?head|num_head|all_head_size|split_size|inner_dim|intermediate_size")
_HIDDEN_SIZES = re.compile(r"n_?hid|\w*hidden(_size|_dim|_units)?")  # the same, for a recurrent layer
_GROUP_SIZES = re.compile(r"\w*groups|\w*n_rep|\w*_per_\w*|group_size")  # and for the query heads of one group
_MOST_GUESSES = 40  # Each costs forward passes. This covers every pair among eight attributes.
Remedy = tuple[list[Attribute], Sequence[Replacement]]


class Remedies:
    def __init__(self, model: nn.Module, state: State) -> None:
        self._model, self._state = model, state
        self.further = False  # whether to look beyond what the first release tried

    def of(self, channels: ChannelSet, passed: list[ChannelSet]) -> list[Remedy]:
        """What may let the set pass, in the order in which it is tried."""
        guesses = list(islice(self._guesses(channels), _MOST_GUESSES))
        scaling: list[Remedy] = [(each, []) for each in guesses]
        if not self.further:
            return scaling
        views = rewrites_of([channels], loose=False)
        choices: list[Sequence[Replacement]] = [views]
        if channels.norms:  # Attention often takes the sizes of its heads from the width of its input.
            choices.append(views + rewrites_of([each for each in passed if each.heads], loose=True))
        if states := [FirstState(path) for path in self._recurrent_layers(channels)]:
            choices += [states, [*states, *views]] if views else [states]
        few = [self.likely(channels), [], *guesses[: _MOST_GUESSES // 4]]
        rewriting: list[Remedy] = [(each, rewrites) for each in few for rewrites in choices if rewrites]
        # A wrong guess goes unnoticed under a norm, and `d_model` may well be a factor too. Elsewhere an attribute is
        # better, since a replaced forward takes time.
        return rewriting[:4] + scaling + rewriting[4:] if channels.norms else scaling + rewriting

    def _guesses(self, channels: ChannelSet) -> Iterator[list[Attribute]]:
        """Choices of attributes to scale, those nearest to the first choice first."""
        likely, suspects = self.likely(channels), self._suspects(channels)
        choices: dict[str, list[Attribute]] = defaultdict(list)
        for each in suspects:  # A set may span dozens of like modules, whose attributes then go together.
            choices[each.name.rpartition(".")[2] if self.further else each.name].append(each)
        for count in (1, 2, 3):
            for chosen in combinations(choices.values(), count):
                toggled = set().union(*chosen)
                yield [each for each in suspects if (each in likely) != (each in toggled)]

    def likely(self, channels: ChannelSet) -> list[Attribute]:
        if channels.norms:
            return []
        if channels.queries:
            heads = channels.units * len(channels.parts)
            return [
                each
                for each in self._suspects(channels)
                for leaf in each.name.split(".")[-1:]
                if (_COUNTS.fullmatch(leaf) and each.value in (heads, heads * channels.channels_each))
                or (_GROUP_SIZES.fullmatch(leaf) and each.value == channels.units)
            ]
        names = _HIDDEN_SIZES if self._recurrent_layers(channels) else _COUNTS
        return [each for each in self._suspects(channels) if names.fullmatch(each.name.rpartition(".")[2])]

    def _recurrent_layers(self, channels: ChannelSet) -> list[str]:
        """The paths of those that produce the set."""
        modules = dict(self._model.named_modules())
        paths = dict.fromkeys(name.rpartition(".")[0] for name, _ in channels.producers)
        return [path for path in paths if isinstance(modules.get(path), nn.RNNBase | nn.RNNCellBase)]

    def _suspects(self, channels: ChannelSet) -> list[Attribute]:
        """Whole numbers that could be a width of the set, on the modules that hold its layers."""
        # An attribute is scaled with the size of an axis, so that axis must hold nothing but this set.
        filled = [(name, i) for (name, i), at in channels.places.items() if at.numel() == self._state[name].shape[i]]
        if not filled:
            return []
        weights = [name for name, _ in channels.places if self._state[name].dim() > 1]
        paths, top = [name.split(".")[:-1] for name in weights], len(common_module(weights))
        if self.further and not channels.heads:  # A first state may be made far from its layer.
            top = 0
        owners = {".".join(path[:end]) for path in paths for end in range(top, max(len(path), 1))}
        owners.update(channels.norms)
        modules = dict(self._model.named_modules())
        return [
            Attribute(f"{path}.{name}".lstrip("."), channels, value, channels.units)
            for path in sorted(owners & modules.keys())
            for name, value in vars(modules[path]).items()
            if channels.may_be_counted_by(value)
        ]


def rewrites_of(sets: list[ChannelSet], loose: bool) -> list[Rewrite]:
    rewrites = (view.rewrite(axis, loose) for each in sets for view, axis in each.views)
    return list(dict.fromkeys(each for each in rewrites if each))
