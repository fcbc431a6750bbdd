"""Reading checkpoints without running anything in them."""

import argparse
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pruning.errors import SpecError

State = dict[str, Tensor]
_CONVERT = "torch.save(torch.load(PATH, weights_only=False).state_dict(), 'weights.pt')"


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_safetensors(path: Path, field: str) -> State:
    try:
        return load_file(path)
    except (SafetensorError, ValueError) as error:
        raise SpecError(f"{field}: '{path}' is cut off or damaged ({error}). Write or copy it again.") from None


def read_checkpoint(path: Path) -> dict[str, State]:
    """Every set of named tensors in the file, by where it lies ('' at the top, 'state_dict', 'ema/model')."""
    content = read_safetensors(path, "weights") if is_safetensors(path) else _read_torch(path)
    sets = dict(_tensor_sets(content, "", depth=3))
    if not sets:
        raise SpecError(f"weights: '{path}' holds no named tensors. Save the model's state_dict().")
    return sets


def _harmless_types() -> list[Any]:
    scalar = np.float64(0).__reduce__()[0]
    kinds = {type(np.dtype(code)) for code in "?bBhHiIlLefd"}
    return [argparse.Namespace, np.dtype, scalar, (scalar, "numpy.core.multiarray.scalar"), *kinds]


def _read_torch(path: Path) -> Any:
    try:
        with (
            torch.serialization.safe_globals(_harmless_types()),
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,  # Given a path, torch would go by its suffix.
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        found = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if found or "TorchScript" in str(error):
            raise SpecError(
                f"weights: '{path}' holds pickled code or objects ({found[1] if found else 'TorchScript'}), which are "
                f"never loaded. If you trust the file, convert it: {_CONVERT}"
            ) from None
        raise SpecError(
            f"weights: '{path}' is cut off, damaged, or neither a safetensors file nor a torch checkpoint. "
            "Write or copy it again."
        ) from None


def _tensor_sets(content: Any, place: str, depth: int) -> Iterator[tuple[str, State]]:
    if not isinstance(content, Mapping) or depth < 0:
        return
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    if tensors := {key: value.detach() for key, value in named.items() if isinstance(value, Tensor)}:
        yield place, tensors
    for key, value in named.items():
        yield from _tensor_sets(value, f"{place}/{key}".lstrip("/"), depth - 1)
