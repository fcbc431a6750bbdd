"""Load a pruned checkpoint. Needs only torch and safetensors.

from load import load_pruned

model = load_pruned(MyModel(), "packed.safetensors")
"""

from __future__ import annotations

import copy
import json
import math
import os
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, TypeVar

import torch
from safetensors import safe_open

PACKED_FORMAT = 3
Model = TypeVar("Model", bound=torch.nn.Module)


def load_pruned(model: Model, path: str | os.PathLike[str]) -> Model:
    """Fill a freshly built dense model from packed.safetensors or model.safetensors, and return it.

    Where channels were removed, its layers take the new shapes. Where blocks were, their modules stay in their places,
    with no weights, and compute nothing. Make an optimiser only afterwards.
    """
    state, header = read_state(path), read_header(path)
    if header.get("renumbered"):
        raise ValueError(
            f"{path} has its layers numbered anew. Open its folder with from_pretrained, or load packed.safetensors."
        )
    own = model.state_dict(keep_vars=True)
    if "packed" not in header and state.keys() != own.keys() and hasattr(model, "save_pretrained"):
        state = _as_transformers_reads_it(model, state, header.get("settings", {}))
    for name, dense_shape in header.get("resized", {}).items():
        if name not in own or list(own[name].shape) not in (dense_shape, list(state[name].shape)):
            raise ValueError(f"{path} is from a model whose {name} was {dense_shape}. Build that model, or load it.")
    for name in header.get("resized", {}):
        own[name].grad, own[name].data = None, state[name].to(own[name], copy=True)
    set_attributes(model, header.get("attributes", {}))
    model.load_state_dict(state)
    return model


def set_attributes(model: torch.nn.Module, attributes: Mapping[str, Any]) -> None:
    """By their paths, as in {"fc.out_features": 12}.

    A module's `forward` is given as the settings of one of the classes below, or as None for the module's own.
    """
    for name, value in attributes.items():
        path, _, leaf = name.rpartition(".")
        module = attrgetter(path)(model) if path else model
        if leaf != "forward":
            setattr(module, leaf, tuple(value) if isinstance(value, list) else value)
        elif value is not None:
            module.forward = _FORWARDS[value["kind"]](module, value)
        elif isinstance(vars(module).get("forward"), _Forward):
            del module.forward


def read_state(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """The state dict in either file, with the zeros put back."""
    header = read_header(path)
    with safe_open(os.fspath(path), framework="pt") as file:
        names = file.keys()
        state = {name: file.get_tensor(name) for name in names}
    for name, (low_bits, *shape) in header.get("packed", {}).items():
        values, code = state[name], state.pop(f"{name}#")
        places = _bits(code).nonzero().flatten() if low_bits < 0 else _places(code, len(values), low_bits)
        flat = values.new_zeros(math.prod(shape))
        flat[places] = values
        state[name] = flat.view(shape)
    for name, original in header.get("tied", {}).items():
        state[name] = state[original]
    return state


class _Forward:
    """Takes the place of one module's `forward`. The module keeps its attributes, which its parent may read."""

    def __init__(self, module: Any, settings: dict[str, Any]) -> None:
        self.module, self.settings = module, settings


class _Removed(_Forward):
    """A module of a block that was removed. Its setting `returns` says what it gives in place of its work."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._value(self.settings["returns"], args, kwargs)

    def _value(self, form: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if form is None:
            return None
        if isinstance(form, list):
            return tuple(self._value(each, args, kwargs) for each in form)
        key = form["argument"]  # its place and its name, since a caller may give it either way
        given = args[key[0]] if key[0] is not None and key[0] < len(args) else kwargs.get(key[1])
        if "shape" not in form:
            return given
        # A constant that broadcasts: the mean of what the block used to add, which is kept in a bias, or else zero.
        shape = form["shape"]
        constant = attrgetter(form["bias"])(self.module).view(shape) if form.get("bias") else given.new_zeros(shape)
        return (constant.expand_as(given) if form.get("expanded") else constant).clone()


_FORWARDS: dict[str, Any] = {"removed": _Removed}


def _as_transformers_reads_it(model: Any, state: dict[str, torch.Tensor], settings: dict[str, int]) -> dict[str, Any]:
    """save_pretrained drops tied tensors, and renames or splits others. Only the model's own class can undo that."""
    config = copy.deepcopy(model.config)
    config.update(settings)
    opened, found = type(model).from_pretrained(
        None, config=config, state_dict=dict(state), dtype=model.dtype, output_loading_info=True
    )
    faulty = sorted({*found["missing_keys"], *found["unexpected_keys"]})
    if faulty:
        raise ValueError(f"The file is not from a {type(model).__name__} like this one: {faulty[:6]} do not fit.")
    return opened.state_dict()


def read_header(path: str | os.PathLike[str]) -> dict[str, Any]:
    with safe_open(os.fspath(path), framework="pt") as file:
        header = json.loads((file.metadata() or {}).get("evoprune", "{}"))
    if header.get("format", PACKED_FORMAT) > PACKED_FORMAT:
        raise ValueError(f"{path} has format {header['format']}. Use the load.py that came with it.")
    return header


def _bits(code: torch.Tensor) -> torch.Tensor:
    """Each byte's bits, the lowest first."""
    return ((code.unsqueeze(1) >> torch.arange(8, dtype=torch.uint8)) & 1).flatten()


def _places(code: torch.Tensor, count: int, low_bits: int) -> torch.Tensor:
    """Undo Rice coding: `low_bits` planes of each gap's low bits, then the rest of each as that many 0s and a 1."""
    bits = _bits(code)
    ends = bits[count * low_bits :].nonzero().flatten()
    gaps = (ends.diff(prepend=ends.new_full((1,), -1)) - 1) << low_bits
    for plane in range(low_bits):
        gaps += bits[plane * count : (plane + 1) * count].long() << plane
    return (gaps + 1).cumsum(0) - 1
