"""Cutting units out of stored tensors, and the attributes of modules that must follow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from evoprune.pruning.compression.channels.labels import Axis
from evoprune.pruning.compression.channels.sets import ChannelSet
from evoprune.pruning.models.checkpoints import State

Masks = dict[Axis, Tensor]  # true where an index stays


@dataclass(frozen=True)
class Attribute:
    """A whole number on a module that is in proportion to the size of one axis."""

    name: str  # with the module's path
    axis: Axis
    value: int
    size: int  # of the axis, at that value


def attribute_values(attributes: Iterable[Attribute], tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """For a model with these tensors in place of its own."""
    sizes = ((a, tensors[a.axis[0]].shape[a.axis[1]] if a.axis[0] in tensors else a.size) for a in attributes)
    return {each.name: each.value * size // each.size for each, size in sizes}


def axis_masks(sets: Sequence[ChannelSet], kept: Sequence[Tensor], state: State) -> Masks:
    """`kept` has a mask over each set's units."""
    masks: Masks = {}
    for each, units in zip(sets, kept, strict=True):
        for (name, axis), places in each.places.items():
            mask = masks.setdefault((name, axis), torch.ones(state[name].shape[axis], dtype=torch.bool))
            mask[places[~units]] = False
    return masks


def cut(state: State, masks: Masks) -> State:
    """The tensors that the masks name."""
    tensors: State = {}
    for (name, axis), mask in masks.items():
        tensor = tensors.get(name, state[name])
        tensors[name] = tensor if mask.all() else tensor.index_select(axis, mask.nonzero().flatten().to(tensor.device))
    return tensors


def layer_attributes(model: nn.Module, sets: Sequence[ChannelSet], state: State) -> list[Attribute]:
    """Those of torch's own layers, and of GPT-2's Conv1D."""
    modules, found = dict(model.named_modules()), dict[str, Attribute]()
    for name, axis in dict.fromkeys(axis for each in sets for axis in each.places):
        path, _, leaf = name.rpartition(".")
        if leaf in ("weight", "running_mean") and path in modules:
            for attribute in _following(modules[path], axis):
                full = f"{path}.{attribute}".lstrip(".")
                found[full] = Attribute(full, (name, axis), getattr(modules[path], attribute), state[name].shape[axis])
    return list(found.values())


def _following(module: nn.Module, axis: int) -> list[str]:
    if isinstance(module, _ConvNd) and module.groups > 1:
        return ["in_channels", "out_channels", "groups"]
    if isinstance(module, _ConvNd):
        return [("out_channels", "in_channels")[axis ^ module.transposed]]
    if isinstance(module, nn.Linear):
        return [("out_features", "in_features")[axis]]
    if hasattr(module, "nf") and hasattr(module, "nx"):
        return [("nx", "nf")[axis]]
    others = {
        _NormBase: ["num_features"],
        nn.GroupNorm: ["num_channels", "num_groups"],
        nn.PReLU: ["num_parameters"],
        nn.Embedding: ["embedding_dim"],
    }
    return next((names for kind, names in others.items() if isinstance(module, kind)), [])
