"""Parameters that share their values."""

from collections import defaultdict
from itertools import combinations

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
        names[(tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else key].append(key)
    return list(names.values())


def overlapping_names(model: nn.Module) -> set[str]:
    """Keys that share memory without being the same tensor, such as a weight and its transpose."""
    state, by_storage = model.state_dict(), defaultdict(list)
    for names in tied_names(model):
        tensor = state[names[0]]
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
