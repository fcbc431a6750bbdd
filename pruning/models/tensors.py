"""A module's tensors: which of them share their values, giving them new shapes, and comparing them."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from evoprune.pruning.models.standalone import set_attributes
from evoprune.pruning.spec.errors import SpecError

# Of modules, by path, as JSON: {"fc.out_features": 12}. `set_attributes` in standalone.py says what they can be.
Attributes = dict[str, Any]


def tied_names(model: nn.Module) -> list[list[str]]:
    """The model's state keys, those that name one tensor together."""
    names = defaultdict(list)
    for key, tensor in model.state_dict().items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            raise SpecError(
                f"its state '{key}' is not an ordinary tensor, so safetensors cannot hold it. "
                "Make it one, or a buffer with persistent=False.",
                field="model",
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
                set_attributes(model, {name: parameters[first]})


def resize(model: nn.Module, tensors: Mapping[str, Tensor], attributes: Attributes) -> None:
    """Give parameters and buffers these very tensors, of any shape, and modules these attributes. Ties are kept."""
    for name, tensor in tensors.items():
        own = attrgetter(name)(model)
        own.grad, own.data = None, tensor
    set_attributes(model, attributes)


def own_forward(model: nn.Module, path: str) -> dict[str, Any] | None:
    """That module's `forward` as an attribute. It is None unless an earlier job replaced it."""
    return getattr(vars(model.get_submodule(path)).get("forward"), "settings", None)


def fusing_attributes(model: nn.Module) -> Attributes:
    """Unless they are 0, these let torch run a transformer layer as one operation, without calling its modules."""
    kinds = {nn.TransformerEncoderLayer: "activation_relu_or_gelu", nn.TransformerEncoder: "use_nested_tensor"}
    return {
        f"{path}.{name}".lstrip("."): int(getattr(module, name))
        for path, module in model.named_modules()
        for kind, name in kinds.items()
        if isinstance(module, kind)
    }


def stacks_of(model: nn.Module) -> dict[str, nn.ModuleList]:
    """The outermost lists of like blocks, by their paths."""
    lists = {path: each for path, each in model.named_modules() if isinstance(each, nn.ModuleList)}
    return {
        path: each
        for path, each in lists.items()
        if len({type(block) for block in each}) == 1 and not any(path.startswith(f"{other}.") for other in lists)
    }


def same_values(first: Tensor, second: Tensor) -> bool:
    """At the precision of the first."""
    return first.shape == second.shape and torch.equal(first.nan_to_num(), second.to(first.dtype).nan_to_num())


def as_bytes(tensor: Tensor) -> Tensor:
    """As uint8, of shape [elements, bytes per element]."""
    return tensor.contiguous().flatten().view(torch.uint8).view(tensor.numel(), tensor.element_size())


def tensors_in(nested: Any) -> list[Tensor]:
    return [each for each in tree_leaves(nested) if isinstance(each, Tensor)]


def differ(expected: Tensor, found: Tensor, tolerance: float) -> bool:
    """In shape, or by more than that share of the expected norm. Values that are not finite count as zero."""
    if expected.shape != found.shape:
        return True
    expected, found = (each.nan_to_num(0, 0, 0) for each in (expected, found))
    return bool((expected - found).norm() > tolerance * expected.norm() + 1e-6)
