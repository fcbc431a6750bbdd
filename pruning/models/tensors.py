"""A module's tensors: which of them share their values, and giving them new shapes."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from operator import attrgetter

import torch
from torch import Tensor, nn

from evoprune.pruning.spec.errors import SpecError


def tied_names(model: nn.Module) -> list[list[str]]:
    """The model's state keys, those that name one tensor together."""
    names = defaultdict(list)
    for key, tensor in model.state_dict().items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            raise SpecError(
                f"model: its state '{key}' is not an ordinary tensor, so safetensors cannot hold it. "
                "Make it one, or a buffer with persistent=False."
            )
        # Empty tensors all have the same address.
        names[(tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else key].append(key)
    return list(names.values())


def overlapping_names(model: nn.Module) -> set[str]:
    """Keys that share memory without being the same tensor, such as a weight and its transpose."""
    state, by_storage = model.state_dict(), defaultdict(list)
    for names in tied_names(model):
        tensor = state[names[0]]
        # From its first element to its last.
        span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if tensor.numel():
            by_storage[tensor.untyped_storage().data_ptr()].append((tensor.storage_offset(), span, names))
    return {
        name
        for tensors in by_storage.values()
        for (start, span, first), (later, _, second) in combinations(sorted(tensors), 2)
        if later <= start + span
        for name in (*first, *second)
    }


def tie(model: nn.Module, tied: list[list[str]]) -> None:
    """Make tied parameters one object, so that they are counted once and stay tied on any device."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for first, *others in tied:
        for name in others:
            if first in parameters and name in parameters and parameters[name] is not parameters[first]:
                path, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(path), leaf, parameters[first])


def set_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Give parameters and buffers copies of these values, of any shape. They keep their device, dtype and ties."""
    for name, tensor in tensors.items():
        own = attrgetter(name)(model)
        own.grad, own.data = None, tensor.to(own, copy=True)


def set_attributes(model: nn.Module, attributes: Mapping[str, int | Tensor]) -> None:
    """By their paths, as in {"fc.out_features": 12}."""
    for name, value in attributes.items():
        path, _, leaf = name.rpartition(".")
        setattr(attrgetter(path)(model) if path else model, leaf, value)


def resize(model: nn.Module, tensors: Mapping[str, Tensor], attributes: Mapping[str, int]) -> None:
    """Like `set_tensors` and `set_attributes`, but without copies, so that a trial change is cheap to undo."""
    for name, tensor in tensors.items():
        own = attrgetter(name)(model)
        own.grad, own.data = None, tensor
    set_attributes(model, attributes)


def same_values(first: Tensor, second: Tensor) -> bool:
    """At the precision of the first."""
    return first.shape == second.shape and torch.equal(first.nan_to_num(), second.to(first.dtype).nan_to_num())


def as_bytes(tensor: Tensor) -> Tensor:
    """As uint8, of shape [elements, bytes per element]."""
    return tensor.contiguous().flatten().view(torch.uint8).view(tensor.numel(), tensor.element_size())
