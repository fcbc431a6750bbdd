"""Reading a checkpoint without running anything in it."""

import argparse
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from evoprune.pruning.spec.errors import SpecError, listing
from evoprune.pruning.spec.files import shard_names

State = dict[str, Tensor]
_CONVERT = "torch.save(torch.load(PATH, weights_only=False).state_dict(), 'weights.pt')"


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_safetensors(path: Path, field: str) -> State:
    try:
        return load_file(path)
    except (SafetensorError, ValueError) as error:
        raise SpecError(f"'{path}' is cut off or damaged ({error}). Write or copy it again.", field=field) from None


def versions_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """By module path: what torch notes beside a state dict, so that a newer module can convert its tensors."""
    return getattr(state, "_metadata", None) or {}


def with_versions(state: State, versions: dict[str, Any]) -> State:
    noted = OrderedDict(state)
    noted._metadata = versions  # type: ignore[attr-defined]
    return noted


def read_checkpoint(path: Path) -> dict[str, State]:
    """Every set of named tensors in the file, by where it lies ('' at the top, 'state_dict', 'ema/model')."""
    content = _read_shards(path) if path.is_dir() or path.name.endswith(".index.json") else _read_file(path)
    sets = dict(_tensor_sets(content, "", depth=3))
    if not sets:
        raise SpecError(f"'{path}' holds no named tensors. Save the model's state_dict().", field="weights")
    return sets


def _read_file(path: Path) -> Any:
    return read_safetensors(path, "weights") if is_safetensors(path) else _read_torch(path)


def _read_shards(path: Path) -> Any:
    """The files that an index names, or else a folder's only checkpoint or all its safetensors files."""
    folder = path if path.is_dir() else path.parent
    indices = sorted(path.glob("*.index.json")) if path.is_dir() else [path]
    try:
        names = sorted({Path(name).name for name in shard_names(indices[0])}) if indices else []
    except ValueError:
        raise SpecError(f"'{indices[0].name}' has no weight_map. Write or copy it again.", field="weights") from None
    others = [each for each in folder.iterdir() if each.suffix in (".pt", ".pth", ".bin", ".ckpt")]
    others = list(folder.glob("pytorch_model*.bin")) or others  # Trainer saves its optimiser and arguments beside it.
    files = [folder / name for name in names] or sorted(folder.glob("*.safetensors")) or sorted(others)
    absent = [each.name for each in files if not each.is_file()]
    if absent:
        raise SpecError(
            f"the shards {listing(absent)} are missing. Give the whole folder; over HTTP, as a zip.", field="weights"
        )
    if len(files) == 1:
        return _read_file(files[0])
    merged: dict[str, Any] = {}
    for file in files:
        shard = _read_file(file)
        if not isinstance(shard, Mapping) or merged.keys() & shard.keys():
            raise SpecError(
                f"{listing([each.name for each in files])} are not shards of one model. Give one.", field="weights"
            )
        merged |= shard
    return merged


def _harmless_types() -> list[Any]:
    """What training scripts often save beside the weights: their arguments, and a best score from numpy."""
    scalar = np.float64(0).__reduce__()[0]
    kinds = {type(np.dtype(code)) for code in "?bBhHiIlLefd"}
    # numpy 1 pickled its scalars under another module's name.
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
                f"'{path}' holds pickled code or objects ({found[1] if found else 'TorchScript'}), which are "
                f"never loaded. If you trust the file, convert it: {_CONVERT}",
                field="weights",
            ) from None
        raise SpecError(
            f"'{path}' is cut off, damaged, or neither a safetensors file nor a torch checkpoint. "
            "Write or copy it again.",
            field="weights",
        ) from None


def _tensor_sets(content: Any, place: str, depth: int) -> Iterator[tuple[str, State]]:
    if not isinstance(content, Mapping) or depth < 0:
        return
    named = {key: value for key, value in content.items() if isinstance(key, str)}
    tensors = {key: value.detach() for key, value in named.items() if isinstance(value, Tensor)}
    if tensors:
        yield place, with_versions(tensors, versions_of(content))
    for key, value in named.items():
        yield from _tensor_sets(value, f"{place}/{key}".lstrip("/"), depth - 1)
