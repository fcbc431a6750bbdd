"""Examples from .npz, .npy and .safetensors files, tensors, Datasets and DataLoaders."""

import inspect
import os
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from evoprune.pruning.data.examples import MASK, PADDING, Examples, NamedInputCollator
from evoprune.pruning.models.checkpoints import is_safetensors, read_safetensors
from evoprune.pruning.models.outputs import POSITIONAL
from evoprune.pruning.spec.errors import SpecError, describe, listing
from evoprune.pruning.spec.files import existing_file, starts_with

MAPPED_FROM_BYTES = 256 << 20  # From this size up an array stays on disk, and is converted batch by batch.
_ZIP = (b"PK\x03", b"PK\x05")  # with entries, and empty
_NPY = b"\x93NUMPY"
TARGET_NAMES = ("y", "labels", "label", "targets", "target")
_KNOWN_INPUTS = {"input_ids", "pixel_values"}
_HOW_TO_SAVE = "Save it with numpy.savez(path, x=inputs, y=targets)."


def holds_arrays(path: Path) -> bool:
    return is_safetensors(path) or starts_with(path, _NPY, *_ZIP)


@dataclass(frozen=True)
class Parameters:
    """Of a model's `forward`: those that have names."""

    names: tuple[str, ...] = ()
    required: int = 1  # the first so many

    @classmethod
    def of(cls, model: nn.Module) -> "Parameters":
        try:
            found = inspect.signature(model.forward).parameters.values()
        except (TypeError, ValueError):  # as for scripted code
            return cls()
        named = [each for each in found if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        return cls(tuple(each.name for each in named), sum(each.default is each.empty for each in named))


def read_examples(value: Any, field: str, parameters: Parameters = Parameters()) -> Examples:
    """Read a path, an (x, y) pair, a map or a tuple of arrays, a Dataset or a loader."""
    if isinstance(value, Examples):
        return value
    from_file = isinstance(value, str | os.PathLike)
    source = f"{field} '{value}'" if from_file else field
    arrays = _read_file(existing_file(value, field), field, parameters) if from_file else collect(value, field)
    if from_file and any(name.endswith(".weight") for name in arrays):
        raise SpecError(f"{source} holds a model's weights ({listing(list(arrays), 2)}), not examples. {_HOW_TO_SAVE}")
    arrays = _by_parameter(arrays, parameters)
    present = {_key(name) for name in arrays}
    target = next((name for name in TARGET_NAMES if name in present), None)
    others = [name for name in arrays if _key(name) != target]
    x: Tensor | dict[str, Tensor] | None = None
    taken = [name for name in others if name in parameters.names]
    if len(taken) > 1 and ("x" in taken or "x" not in present) and len(taken) >= parameters.required:
        x = {name: _tensor(arrays, _key(name), source) for name in (taken if "x" in present else others)}
    elif "x" in present:
        x = _tensor(arrays, "x", source)
        if MASK in present:
            x = {"input_ids": x, MASK: _tensor(arrays, MASK, source)}
    elif from_file and len(arrays) == len(others) == 1 and not _KNOWN_INPUTS.intersection(others):
        x = _tensor(arrays, _key(others[0]), source)
    # In a file, `images` and `labels` are likelier to be a misnamed x and y than keywords of `forward`.
    elif others and (
        not from_file or _KNOWN_INPUTS.intersection(others) or (target in ("y", None) and len(others) > 1)
    ):
        x = {name: _tensor(arrays, _key(name), source) for name in others}
    if x is None:
        found = listing(list(arrays)) or "none"
        raise SpecError(
            f"{source} needs arrays named x (inputs) and y (targets, if any), but has {found}. {_HOW_TO_SAVE}"
        )
    named = dict(x) if isinstance(x, dict) else {"x": x}
    y = None
    if target is not None:
        y = named["y"] = _tensor(arrays, target, source)
    for (name, first), (other, second) in pairwise(named.items()):
        if len(first) != len(second):
            raise SpecError(
                f"{source}: {name} has {len(first)} rows {list(first.shape)} but {other} has {len(second)} "
                f"{list(second.shape)}. Pair them."
            )
    return Examples(x, y, source) if isinstance(x, Tensor) else NamedInputCollator(x).examples(y, source)


def _by_parameter(arrays: Mapping[str, Any], parameters: Parameters) -> Mapping[str, Any]:
    """Arrays that came in order get the names of the parameters that they go to. One more than needed is y."""
    if list(arrays) == ["x", "y"] and parameters.required == 2:
        arrays = {f"{POSITIONAL}{index}": each for index, each in enumerate(arrays.values())}
    ordered = [each for name, each in arrays.items() if name.startswith(POSITIONAL)]
    if not ordered or not parameters.names:
        return arrays
    y = {"y": arrays["y"]} if "y" in arrays else {}
    if not y and len(ordered) == len(parameters.names) + 1:
        y = {"y": ordered.pop()}
    if len(parameters.names) == 1 and len({tuple(each.shape[1:]) for each in ordered}) == 1 and not y:
        return {"x": torch.cat([torch.as_tensor(each) for each in ordered])}  # They are batches.
    names = parameters.names[: len(ordered)]
    if len(names) < len(ordered) or set(names) & set(TARGET_NAMES):
        names = tuple(f"{POSITIONAL}{index}" for index in range(len(ordered)))
    return dict(zip(names, ordered, strict=True)) | y


def _key(name: str) -> str:
    return name.strip().lower()


def _tensor(arrays: Mapping[str, Any], key: str, source: str) -> Tensor:
    """The array of that name as a CPU tensor with at least one row and only finite values."""
    names = [name for name in arrays if _key(name) == key]
    if len(names) > 1:
        raise SpecError(f"{source} has several arrays that read as {key}: {listing(names)}. Keep one.")
    array = arrays[names[0]]
    if not isinstance(array, Tensor):
        array = np.asarray(array)
        if array.dtype.kind not in "biuf":
            raise SpecError(f"{source}: {key} holds {array.dtype} values. Give numbers; classes count from 0.")
        # torch takes only writable arrays in the machine's byte order.
        array = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    tensor: Tensor = array.detach().cpu()
    if tensor.dim() == 0 or tensor.numel() == 0:
        raise SpecError(f"{source}: {key} has the shape {list(tensor.shape)} and so no examples. Give one per row.")
    # Unlike isfinite, aminmax allocates nothing, which matters for a mapped array.
    if tensor.is_floating_point() and not torch.stack(tensor.aminmax()).isfinite().all():
        rows = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero()
        raise SpecError(
            f"{source}: {key} holds NaN or infinite values in {len(rows)} of {len(tensor)} rows, "
            f"first in row {int(rows[0])}. Remove or fill those rows."
        )
    # Few of torch's operators take the wide unsigned types.
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def _read_file(path: Path, field: str, parameters: Parameters) -> Mapping[str, Any]:
    if is_safetensors(path):
        return read_safetensors(path, field)
    source = f"{field}: '{path}'"
    if not starts_with(path, _NPY, *_ZIP):
        raise SpecError(f"{source} is neither an .npz nor a .safetensors file, or is cut off. {_HOW_TO_SAVE}")
    try:
        if starts_with(path, _NPY):
            return {"x": np.load(path, mmap_mode="c" if path.stat().st_size >= MAPPED_FROM_BYTES else None)}
        return _read_npz(path, source, parameters)
    except SpecError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError) as error:
        if "allow_pickle" in str(error):
            raise SpecError(f"{source} holds Python objects. Save x and y as arrays of numbers.") from None
        raise SpecError(f"{source} is cut off or damaged ({error}). Write or copy it again.") from None


def _read_npz(path: Path, source: str, parameters: Parameters) -> Mapping[str, Any]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        if any(name.endswith("/data.pkl") for name in archive.files):
            raise SpecError(f"{source} is a torch file, as a model's weights are. {_HOW_TO_SAVE}")
        if "[Content_Types].xml" in archive.files:
            raise SpecError(f"{source} is a spreadsheet. Save it as CSV.")
        has_x = "x" in map(_key, archive.files)
        arrays: dict[str, Any] = dict.fromkeys(archive.files)
        for name, entry in zip(archive.files, archive.zip.infolist(), strict=True):
            # Beside x there may be extras, even pickled ones.
            if not has_x or _key(name) in ("x", MASK, *TARGET_NAMES) or name in parameters.names:
                large = entry.file_size >= MAPPED_FROM_BYTES
                arrays[name] = _map_entry(path, archive.zip, entry) if large else archive[name]
        return arrays


def _map_entry(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    """numpy ignores `mmap_mode` for an .npz. A compressed entry is unpacked into a temporary file first."""
    if entry.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as file:
            file.seek(entry.header_offset + 26)  # the lengths of the name and the extra field, which the data follows
            file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
            return _map_npy(file)
    with tempfile.TemporaryFile() as unpacked, archive.open(entry) as packed:
        if entry.file_size > shutil.disk_usage(tempfile.gettempdir()).free:
            raise OSError(f"its {entry.file_size:,} bytes do not fit in the temporary folder")
        shutil.copyfileobj(packed, unpacked)
        unpacked.seek(0)
        return _map_npy(unpacked)


def _map_npy(file: IO[bytes]) -> np.ndarray:
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("allow_pickle")  # as np.load says it
    return np.memmap(file, dtype, "c", file.tell(), shape, "F" if fortran_order else "C")


def _by_name(batch: Any, sequence: Any = tuple | list) -> dict[str, Any]:
    """The arrays of x, (x,), (x, y), a map, (a map, y) or ((a, b), y). Empty for anything else."""
    x, *y = batch if isinstance(batch, tuple | list) and 1 <= len(batch) <= 2 else [batch]
    is_several = isinstance(x, sequence) and all(isinstance(each, Tensor | np.ndarray) for each in (*x, *y))
    if is_several and isinstance(batch, sequence) and len(x) > 1 and len({each.shape[:1] for each in x}) == 1:
        return {f"{POSITIONAL}{index}": each for index, each in enumerate(x)} | dict(zip("y", y, strict=False))
    if isinstance(x, Tensor | np.ndarray):
        return dict(zip("xy", [x, *y], strict=False))
    if isinstance(batch, Mapping):
        return {str(name): array for name, array in batch.items()}
    if isinstance(x, Mapping) and y and not isinstance(y[0], Mapping):  # Two maps are two batches.
        return _by_name(x) | {"y": y[0]}
    return {}


def collect(value: Any, field: str) -> Mapping[str, Any]:
    """One batch as it is, or all batches of a Dataset or a loader joined."""
    whole = _by_name(value, sequence=tuple)  # A list is one of batches.
    if whole:
        return whole
    loader = DataLoader(value, batch_size=256) if isinstance(value, Dataset) else value
    batches = [_by_name(batch) for batch in loader] if isinstance(loader, Iterable) else []
    if not batches or not all(batches):
        raise SpecError(
            f"this {type(value).__name__} gives no (x, y) batches. "
            "Give a pair of tensors, a Dataset or DataLoader of such pairs, or a path.",
            field=field,
        )
    try:
        return {name: _concatenate(batches, name) for name in batches[0]}
    except (RuntimeError, TypeError, ValueError, KeyError) as error:
        raise SpecError(
            f"its batches do not join ({describe(error)}). Pad them to one shape, "
            "and wrap single examples in a DataLoader.",
            field=field,
        ) from None


def _concatenate(batches: list[dict[str, Any]], name: str) -> Tensor:
    parts = [torch.as_tensor(batch[name]) for batch in batches]
    if MASK in batches[0] and parts[0].dim() == 2:  # Each batch may be padded to a length of its own.
        width = max(part.shape[1] for part in parts)
        filler = PADDING if name in TARGET_NAMES else 0
        parts = [torch.nn.functional.pad(part, (0, width - part.shape[1]), value=filler) for part in parts]
    return torch.cat(parts)
