"""Examples from array files, tensors, data sets and loaders."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pruning.data.examples import Examples
from pruning.errors import SpecError, describe, listing
from pruning.models.checkpoints import is_safetensors, read_safetensors
from pruning.spec.files import existing_file


def read_examples(value: Any, field: str) -> Examples:
    """Read a path, an (x, y) pair, a map with x and y, a Dataset or a loader. Only `train` may lack y."""
    if isinstance(value, str | os.PathLike):
        source, arrays = f"{field} '{value}'", _read_file(existing_file(os.fspath(value), field), field)
    else:
        source, arrays = field, _gather(value, field)
    x, y = _find(arrays, "x", source), _find(arrays, "y", source)
    if x is None or (y is None and field != "train"):
        raise SpecError(
            f"{source} needs arrays named x (inputs) and y (targets), but has {listing(list(arrays)) or 'none'}. "
            "Save it with numpy.savez(path, x=inputs, y=targets)."
        )
    if y is not None and len(y) != len(x):
        raise SpecError(f"{source}: x has {len(x)} rows {list(x.shape)} but y has {len(y)} {list(y.shape)}. Pair them.")
    return Examples(x, y, source)


def _read_npz(path: Path, field: str) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            if any(name.endswith("/data.pkl") for name in archive.files):
                raise SpecError(
                    f"{field}: '{path}' is a torch file. Save it with numpy.savez(path, x=inputs, y=targets)."
                )
            return {name: archive[name] if name.strip().lower() in ("x", "y") else None for name in archive.files}
    except SpecError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError) as error:
        if "allow_pickle" in str(error):
            raise SpecError(f"{field}: '{path}' holds Python objects. Save x and y as arrays of numbers.") from None
        raise SpecError(f"{field}: '{path}' is cut off or damaged ({error}). Write or copy it again.") from None


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


# Formats are told by content, since uploads keep whatever name the user gave them.
_FORMATS: dict[Callable[[Path], bool], Callable[[Path, str], Mapping[str, Any]]] = {
    is_safetensors: read_safetensors,
    _is_zip: _read_npz,
}


def _read_file(path: Path, field: str) -> Mapping[str, Any]:
    for recognises, read in _FORMATS.items():
        if recognises(path):
            return read(path, field)
    raise SpecError(
        f"{field}: '{path}' is neither an .npz nor a .safetensors file, or is cut off. Save it with "
        "numpy.savez(path, x=inputs, y=targets). Text needs a model with an nn.Embedding, and all data as text."
    )


def _pair(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, Mapping):
        return {str(name): array for name, array in value.items()}
    if isinstance(value, Tensor | np.ndarray):
        return {"x": value}
    if isinstance(value, tuple | list) and 1 <= len(value) <= 2 and isinstance(value[0], Tensor | np.ndarray):
        return dict(zip("xy", value, strict=False))
    return None


def _gather(value: Any, field: str) -> Mapping[str, Any]:
    if (arrays := _pair(value)) is not None:
        return arrays
    loader = DataLoader(value, batch_size=256) if isinstance(value, Dataset) else value
    pairs = [_pair(batch) for batch in loader] if isinstance(loader, Iterable) else []
    if not pairs or any(pair is None for pair in pairs):
        raise SpecError(
            f"{field}: this {type(value).__name__} gives no (x, y) batches. "
            "Give a pair of tensors, a Dataset or DataLoader of such pairs, or a path."
        )
    try:
        return {name: torch.cat([torch.as_tensor(pair[name]) for pair in pairs if pair]) for name in pairs[0] or ()}
    except (RuntimeError, TypeError, ValueError, KeyError) as error:
        raise SpecError(
            f"{field}: its batches do not join ({describe(error)}). Pad them to one shape, "
            "and wrap single examples in a DataLoader."
        ) from None


def _find(arrays: Mapping[str, Any], wanted: str, source: str) -> Tensor | None:
    names = [name for name in arrays if name.strip().lower() == wanted]
    if len(names) > 1:
        raise SpecError(f"{source} has several arrays that read as {wanted}: {listing(names)}. Keep one.")
    if not names:
        return None
    array = arrays[names[0]]
    if not isinstance(array, Tensor):
        array = np.asarray(array)
        if array.dtype.kind not in "biuf":
            raise SpecError(f"{source}: {wanted} holds {array.dtype} values. Give numbers; classes count from 0.")
        array = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    tensor: Tensor = array.detach().cpu()
    if tensor.dim() == 0 or tensor.numel() == 0:
        raise SpecError(f"{source}: {wanted} has the shape {list(tensor.shape)} and so no examples. Give one per row.")
    if tensor.is_floating_point() and not torch.stack(tensor.aminmax()).isfinite().all():
        rows = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero()
        raise SpecError(
            f"{source}: {wanted} holds NaN or infinite values in {len(rows)} of {len(tensor)} rows, "
            f"first in row {int(rows[0])}. Remove or fill those rows."
        )
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor
