"""What modules must be told when sets are cut: their widths, their head counts and perhaps another `forward`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from evoprune.pruning.compression.channels.forwards import Replacement, replaced_forwards
from evoprune.pruning.compression.channels.labels import Axis
from evoprune.pruning.compression.channels.sets import ChannelSet, removed_counts
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.tensors import Attributes


@dataclass(frozen=True)
class Attribute:
    """A whole number on a module that is in proportion to the size of one axis, or to the units of one set."""

    name: str  # with the module's path
    follows: Axis | ChannelSet
    value: int
    size: int  # of what it follows, at that value
    listed: bool = False  # whether it stands alone in a tuple, as a norm's shape does


@dataclass(frozen=True)
class Adjustments:
    """All that follows the cuts of some sets, besides their tensors."""

    sets: list[ChannelSet]
    attributes: list[Attribute]
    replacements: list[list[Replacement]]  # by set: what it needs as soon as it loses a unit
    own_forwards: Attributes
    sizes: dict[Axis, int]  # of the dense tensors

    def values(self, kept: Sequence[Tensor]) -> Attributes:
        """`kept` has a mask over each set's units. The keys are the same for any masks."""
        needed = [each for own, units in zip(self.replacements, kept, strict=True) if not units.all() for each in own]
        forwards = replaced_forwards(self.own_forwards, needed, partial(self._mask, kept))
        return attribute_values(self.attributes, removed_counts(self.sets, kept)) | forwards

    def _mask(self, kept: Sequence[Tensor], axis: Axis) -> Tensor | None:
        if axis not in self.sizes:
            return None
        mask = torch.ones(self.sizes[axis], dtype=torch.bool)
        for each, rows in zip(self.sets, kept, strict=True):
            for part, units in each.by_part(rows) if axis in each.places else ():
                if axis in part.places:
                    mask[part.places[axis][~units]] = False
        return mask


def attribute_values(attributes: Iterable[Attribute], removed: Mapping[Axis | ChannelSet, int]) -> Attributes:
    """For a model that has lost so many indices along these axes, and units of these sets."""
    values: Attributes = {}
    for each in attributes:
        # A count of query heads falls with the number of groups, and again with the number in each.
        crosses = isinstance(each.follows, ChannelSet) and each.follows.crosses
        value = values.get(each.name, each.value) if crosses else each.value
        value = value * (each.size - removed.get(each.follows, 0)) // each.size
        values[each.name] = [value] if each.listed else value
    return values


def layer_attributes(model: nn.Module, sets: Sequence[ChannelSet], state: State) -> list[Attribute]:
    """Those of torch's own layers, and of GPT-2's Conv1D."""
    modules, found = dict(model.named_modules()), dict[str, Attribute]()
    tensors, aliases = model.state_dict(keep_vars=True), defaultdict(list)
    for name, tensor in tensors.items():
        aliases[id(tensor)].append(name.rpartition("."))
    for name, axis in dict.fromkeys(axis for each in sets for axis in each.places):
        for path, _, leaf in aliases[id(tensors[name])]:
            for attribute in _following(modules[path], leaf, axis) if path in modules else ():
                full, value = f"{path}.{attribute}".lstrip("."), getattr(modules[path], attribute)
                found[full] = Attribute(full, (name, axis), value, state[name].shape[axis])
    for channels in sets:
        for path in channels.norms:
            shape, name = getattr(modules[path], "normalized_shape", None), f"{path}.normalized_shape".lstrip(".")
            if isinstance(shape, tuple) and len(shape) == 1:
                # Without a weight, only the set tells how wide the norm is.
                weight = f"{path}.weight".lstrip("."), 0
                follows, size = (weight, shape[0]) if weight in channels.places else (channels, channels.units)
                found[name] = Attribute(name, follows, shape[0], size, listed=True)
    return list(found.values())


def _following(module: nn.Module, leaf: str, axis: int) -> list[str]:
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        sizes = {("weight_ih", 0): ["hidden_size"], ("weight_ih", 1): ["input_size"], ("weight_hr", 0): ["proj_size"]}
        return sizes.get((leaf.removesuffix("_l0"), axis), [])
    if isinstance(module, nn.MultiheadAttention) and leaf.endswith("proj_weight"):
        widths = {"in": ["embed_dim", "kdim", "vdim"], "q": ["embed_dim"], "k": ["kdim"], "v": ["vdim"]}
        return widths[leaf.removesuffix("_proj_weight")] if axis else ["num_heads"]
    if isinstance(module, nn.GroupNorm) and module.num_groups == 1:
        return ["num_channels"]
    if leaf not in ("weight", "running_mean"):
        return []
    if isinstance(module, _ConvNd) and module.groups > 1:
        return ["in_channels", "out_channels", "groups"]
    if isinstance(module, _ConvNd):
        return [("out_channels", "in_channels")[axis ^ module.transposed]]
    if isinstance(module, nn.Embedding):
        return ["embedding_dim"] if axis else []
    if isinstance(module, nn.Linear):
        return [("out_features", "in_features")[axis]]
    if hasattr(module, "nf") and hasattr(module, "nx"):
        return [("nx", "nf")[axis]]
    others = {
        _NormBase: ["num_features"],
        nn.GroupNorm: ["num_channels", "num_groups"],
        nn.PReLU: ["num_parameters"],
    }
    return next((names for kind, names in others.items() if isinstance(module, kind)), [])
