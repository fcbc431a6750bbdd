"""Examples from array files, tensors, data sets and loaders."""

import os
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from evoprune.pruning.data.examples import PADDING, Batch, Collator, Examples, Rows, by_length, row_bytes
from evoprune.pruning.models.checkpoints import is_safetensors, read_safetensors
from evoprune.pruning.models.outputs import Named
from evoprune.pruning.spec.errors import SpecError, describe, listing
from evoprune.pruning.spec.files import existing_file, starts_with

_ZIP = (b"PK\x03", b"PK\x05")  # with entries, and empty
_TARGETS = ("y", "labels", "label", "targets", "target")
_KNOWN_INPUTS = ("input_ids", "pixel_values")


@dataclass(frozen=True)
class Arrays:
    x: Tensor | dict[str, Tensor]
    y: Tensor | None
    source: str

    def tensors(self) -> list[Tensor | None]:
        return [*(self.x.values() if isinstance(self.x, dict) else [self.x]), self.y]


def read_examples(value: Any, field: str) -> Examples:
    arrays = read_arrays(value, field)
    if isinstance(arrays.x, Tensor):
        return Examples(arrays.x, arrays.y, arrays.source)
    return Examples(
        torch.arange(len(next(iter(arrays.x.values())))), arrays.y, arrays.source, collator=NamedInputCollator(arrays.x)
    )


def read_arrays(value: Any, field: str) -> Arrays:
    """Read a path, an (x, y) pair, a map of arrays, a Dataset or a loader. Only `train` may lack y."""
    if isinstance(value, Arrays):
        return value
    if isinstance(value, str | os.PathLike):
        source, arrays = f"{field} '{value}'", _read_file(existing_file(os.fspath(value), field), field)
    else:
        source, arrays = field, _gather(value, field)
    target = next((name for name in _TARGETS if _find(arrays, name, source) is not None), None)
    x, y = _inputs(arrays, target, source), _find(arrays, target or "y", source)
    if x is None or (y is None and field != "train"):
        raise SpecError(
            f"{source} needs arrays named x (inputs) and y (targets), but has {listing(list(arrays)) or 'none'}. "
            "Save it with numpy.savez(path, x=inputs, y=targets)."
        )
    named = (x if isinstance(x, dict) else {"x": x}) | ({} if y is None else {"y": y})
    for (name, first), (other, second) in pairwise(named.items()):
        if len(first) != len(second):
            raise SpecError(
                f"{source}: {name} has {len(first)} rows {list(first.shape)} but {other} has {len(second)} "
                f"{list(second.shape)}. Pair them."
            )
    return Arrays(x, y, source)


def _inputs(arrays: Mapping[str, Any], target: str | None, source: str) -> Tensor | dict[str, Tensor] | None:
    """`x`, or else the named inputs of a model that takes several."""
    x, mask = _find(arrays, "x", source), _find(arrays, MASK, source)
    if x is not None:
        return x if mask is None else {"input_ids": x, MASK: mask}
    names = [name for name in arrays if name.strip().lower() != target]
    live = not source.endswith("'")
    if not (live or target == "y" or any(name in _KNOWN_INPUTS for name in names)) or (
        len(names) == 1 and not live and names[0] not in _KNOWN_INPUTS
    ):
        return None
    return {name: each for name in names if (each := _find(arrays, name.strip().lower(), source)) is not None} or None


def holds_arrays(path: Path) -> bool:
    return is_safetensors(path) or starts_with(path, *_ZIP)


def _read_file(path: Path, field: str) -> Mapping[str, Any]:
    if is_safetensors(path):
        return read_safetensors(path, field)
    if starts_with(path, *_ZIP):
        return _read_npz(path, field)
    raise SpecError(
        f"{field}: '{path}' is neither an .npz nor a .safetensors file, or is cut off. "
        "Save arrays with numpy.savez(path, x=inputs, y=targets)."
    )


def _read_npz(path: Path, field: str) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            if any(name.endswith("/data.pkl") for name in archive.files):
                raise SpecError(
                    f"{field}: '{path}' is a torch file. Save it with numpy.savez(path, x=inputs, y=targets)."
                )
            if "[Content_Types].xml" in archive.files:
                raise SpecError(f"{field}: '{path}' is a spreadsheet. Save it as CSV.")
            has_x = any(name.strip().lower() == "x" for name in archive.files)
            arrays: dict[str, Any] = dict.fromkeys(archive.files)
            for name, entry in zip(archive.files, archive.zip.infolist(), strict=True):
                if not has_x or name.strip().lower() in ("x", MASK, *_TARGETS):
                    large = entry.file_size >= MAPPED_FROM_BYTES
                    arrays[name] = mapped_array(path, archive.zip, entry) if large else archive[name]
            return arrays
    except SpecError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError) as error:
        if "allow_pickle" in str(error):
            raise SpecError(f"{field}: '{path}' holds Python objects. Save x and y as arrays of numbers.") from None
        raise SpecError(f"{field}: '{path}' is cut off or damaged ({error}). Write or copy it again.") from None


def _pair(value: Any) -> Mapping[str, Any] | None:
    if (
        isinstance(value, tuple | list)
        and len(value) == 2
        and isinstance(value[0], Mapping)
        and not isinstance(value[1], Mapping)
    ):
        value = {**value[0], "y": value[1]}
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
        padded = MASK in (pairs[0] or ())
        return {
            name: _joined([torch.as_tensor(pair[name]) for pair in pairs if pair], name, padded)
            for name in pairs[0] or ()
        }
    except (RuntimeError, TypeError, ValueError, KeyError) as error:
        raise SpecError(
            f"{field}: its batches do not join ({describe(error)}). Pad them to one shape, "
            "and wrap single examples in a DataLoader."
        ) from None


def _joined(parts: list[Tensor], name: str, padded: bool) -> Tensor:
    """Batches with an attention mask may each be padded to a length of their own."""
    if padded and parts[0].dim() == 2:
        width, filler = max(part.shape[1] for part in parts), PADDING if name in _TARGETS else 0
        parts = [torch.nn.functional.pad(part, (0, width - part.shape[1]), value=filler) for part in parts]
    return torch.cat(parts)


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


MAPPED_FROM_BYTES = 256 << 20


def mapped_array(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    """A compressed one is unpacked into a nameless temporary file first."""
    if entry.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as file:
            file.seek(entry.header_offset + 26)  # the lengths of the name and the extra field, which the data follows
            file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
            return _map(file)
    with tempfile.TemporaryFile() as unpacked, archive.open(entry) as packed:
        if entry.file_size > shutil.disk_usage(tempfile.gettempdir()).free:
            raise OSError(f"its {entry.file_size:,} bytes do not fit in the temporary folder")
        shutil.copyfileobj(packed, unpacked)
        unpacked.seek(0)
        return _map(unpacked)


def _map(file: IO[bytes]) -> np.ndarray:
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, by_column, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("allow_pickle")
    return np.memmap(file, dtype, "c", file.tell(), shape, "F" if by_column else "C")


MASK = "attention_mask"


@dataclass(frozen=True)
class MemmapCollator(Collator):
    """A large array, as a rule in a mapped file."""

    array: Tensor
    convert: Callable[[Tensor], Tensor]

    def batch(self, examples: Examples, rows: Rows) -> Batch:
        return replace(super().batch(examples, rows), x=self.convert(self.array[examples.x[rows]]))

    def identity(self, examples: Examples, row: int) -> bytes:
        return row_bytes(self.convert(self.array[examples.x[row : row + 1]]))


@dataclass(frozen=True)
class NamedInputCollator(Collator):
    """Several named inputs. With `lengths`, a batch's rows all have one length and no padding is left in it."""

    arrays: dict[str, Tensor]
    as_keywords: bool = True
    lengths: Tensor | None = None

    def unpadded(self, examples: Examples) -> Examples:
        """Each row's real positions come first, by its attention mask."""
        mask = self.arrays[MASK] != 0
        if mask.dim() != 2 or not mask.any(1).all():
            raise SpecError(f"{examples.source}: {MASK} must be [n, time], with a 1 in every row. Check it.")
        order = (~mask).to(torch.uint8).argsort(dim=1, stable=True)
        rows = torch.arange(len(mask)).unsqueeze(1)
        arrays = {name: each[rows, order] if self._timed(each) else each for name, each in self.arrays.items()}
        y = examples.y
        if y is not None and y.shape[1:] == mask.shape[1:]:
            y = y.long().where(mask, PADDING)[rows, order]
        return replace(examples, y=y, collator=replace(self, arrays=arrays, lengths=mask.sum(1)))

    def calling(self, as_keywords: bool) -> Self:
        return replace(self, as_keywords=as_keywords)

    def _timed(self, array: Tensor) -> bool:
        return array.shape[1:2] == self.arrays[MASK].shape[1:]

    def divide(self, examples: Examples, batch_size: int) -> Sequence[Rows]:
        if self.lengths is None:
            return super().divide(examples, batch_size)
        return self.epoch(examples, batch_size, torch.Generator().manual_seed(0))

    def epoch(self, examples: Examples, batch_size: int, generator: torch.Generator) -> Sequence[Rows]:
        if self.lengths is None:
            return super().epoch(examples, batch_size, generator)
        return by_length(
            self.lengths[examples.x], torch.randperm(len(examples), generator=generator), batch_size, generator
        )

    def batch(self, examples: Examples, rows: Rows) -> Batch:
        index, y = examples.x[rows], super().batch(examples, rows).y
        arrays = {name: array[index] for name, array in self.arrays.items()}
        if self.lengths is not None:
            length = int(self.lengths[index].max())
            arrays = {
                name: each[:, :length].contiguous() if self._timed(each) else each for name, each in arrays.items()
            }
            y = y[:, :length] if y is not None and y.dim() == 2 and self._timed(y) else y
        return Batch(Named(arrays, self.as_keywords), y)

    def identity(self, examples: Examples, row: int) -> bytes:
        x = self.batch(examples, slice(row, row + 1)).x
        assert isinstance(x, Named)
        return b"".join(row_bytes(array) for _, array in sorted(x.arrays.items()))
