"""Load a pruned checkpoint. Needs only torch and safetensors.

from load import load_pruned

model = load_pruned(MyModel(), "packed.safetensors")
"""

from __future__ import annotations

import copy
import json
import math
import os
from operator import attrgetter
from typing import Any, TypeVar

import torch
from safetensors import safe_open

PACKED_FORMAT = 2
Model = TypeVar("Model", bound=torch.nn.Module)


def load_pruned(model: Model, path: str | os.PathLike[str]) -> Model:
    """Fill a freshly built dense model from packed.safetensors or model.safetensors, and return it.

    Where channels were removed, its layers take the new shapes. Make an optimiser only afterwards.
    """
    state, header = read_state(path), _header(path)
    own = model.state_dict(keep_vars=True)
    if "packed" not in header and state.keys() != own.keys() and hasattr(model, "save_pretrained"):
        state = _as_transformers_reads_it(model, state, header.get("settings", {}))
    for name, dense_shape in header.get("resized", {}).items():
        if name not in own or list(own[name].shape) not in (dense_shape, list(state[name].shape)):
            raise ValueError(f"{path} is from a model whose {name} was {dense_shape}. Build that model, or load it.")
    for name in header.get("resized", {}):
        own[name].grad, own[name].data = None, state[name].to(own[name], copy=True)
    for name, value in header.get("attributes", {}).items():
        module, _, leaf = name.rpartition(".")
        setattr(attrgetter(module)(model) if module else model, leaf, value)
    model.load_state_dict(state)
    return model


def read_state(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """The state dict in either file, with the zeros put back."""
    header = _header(path)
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


def _header(path: str | os.PathLike[str]) -> dict[str, Any]:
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
