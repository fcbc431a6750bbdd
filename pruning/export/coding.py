"""Entropy-coding a state dict, for format 4 of the packed file. docs/outputs.md has the layout; load.py reads it.

Each kind of number goes into a section of its own, so that deflate's Huffman codes come close to its entropy.
"""

import json
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.standalone import GAP_ESCAPE
from evoprune.pruning.models.tensors import as_bytes

_DENSE_FROM = 0.4  # From this share of non-zero values on, zeros cost less as values than as gaps.
_WORTH_A_TABLE = 512  # bytes that a Huffman table of their own pays for


@dataclass(frozen=True)
class Grid:
    steps: Tensor  # for each output channel
    transposed: bool  # whether those are along the second axis


@dataclass
class _Sections:
    masks: list[bytes] = field(default_factory=list)
    gaps: list[bytes] = field(default_factory=list)
    codes: list[bytes] = field(default_factory=list)
    numbers: dict[int, list[Tensor]] = field(default_factory=dict)  # by their size in bytes

    def add_numbers(self, tensor: Tensor) -> None:
        self.numbers.setdefault(tensor.element_size(), []).append(as_bytes(tensor))


def encode(tensors: State, grids: dict[str, Grid], header: dict[str, Any]) -> Tensor:
    """As bytes. A tensor that does not lie on its grid, bit for bit, is stored as it is."""
    sections = _Sections()
    entries = {name: _add(tensor, grids.get(name), sections) for name, tensor in tensors.items()}
    text = json.dumps(header | {"tensors": entries}, separators=(",", ":")).encode() + b"\n"
    # Exponents and mantissas differ in their entropy, so each byte of a number goes with the same byte of the others.
    planes = [plane for _, each in sorted(sections.numbers.items()) for plane in torch.cat(each).T.contiguous()]
    parts = [sections.masks, sections.gaps, sections.codes, *([plane.numpy().tobytes()] for plane in planes)]

    for_text = zlib.compressobj(9, wbits=-15)
    stream = [for_text.compress(text), for_text.flush(zlib.Z_SYNC_FLUSH)]
    # Noise has no repeats but runs, and what deflate took for others would cost more than it saves.
    for_noise = zlib.compressobj(9, wbits=-15, memLevel=9, strategy=zlib.Z_RLE)
    for section in parts:
        pending = 0
        for chunk in section:
            if pending >= _WORTH_A_TABLE <= len(chunk):
                stream.append(for_noise.flush(zlib.Z_BLOCK))
                pending = 0
            stream.append(for_noise.compress(chunk))
            pending += len(chunk)
        if pending:
            stream.append(for_noise.flush(zlib.Z_BLOCK))
    deflated = b"".join([*stream, for_noise.flush()])
    return torch.frombuffer(bytearray(zlib.crc32(deflated).to_bytes(4, "little") + deflated), dtype=torch.uint8)


def _add(tensor: Tensor, grid: Grid | None, sections: _Sections) -> list[Any]:
    """Returns its entry in the header."""
    entry: list[Any] = [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]
    if tensor.dim() < 2 or not tensor.numel():
        sections.add_numbers(tensor)
        return entry
    matrix = tensor.T if grid and grid.transposed else tensor.flatten(1)
    codes = _codes(matrix, grid.steps) if grid else None
    matrix = tensor.flatten(1) if codes is None else codes
    # By bits and not by value, so that -0.0 comes back as it was.
    nonzero = (as_bytes(matrix) != 0).any(1).view(matrix.shape)
    rows, columns = nonzero.any(1), nonzero.any(0)
    sections.masks.append(np.packbits(torch.cat([rows, columns]).numpy(), bitorder="little").tobytes())
    values, kept, gaps = matrix[rows][:, columns].flatten(), nonzero[rows][:, columns].flatten(), b""
    if kept.sum() < _DENSE_FROM * len(kept):
        values, gaps = values[kept], _gaps(kept)
        sections.gaps.append(gaps)
    if grid is None or codes is None:
        sections.add_numbers(values)
        return [*entry, len(gaps)]
    sections.codes.append(values.numpy().tobytes())
    sections.add_numbers(grid.steps[rows].float())
    return [*entry, len(gaps), int(grid.transposed)]


def _codes(matrix: Tensor, steps: Tensor) -> Tensor | None:
    if len(steps) != len(matrix):
        return None
    codes = (matrix.float() / steps[:, None]).round().nan_to_num().clamp(-127, 127).to(torch.int8)
    return codes if as_bytes((codes * steps[:, None]).to(matrix.dtype)).equal(as_bytes(matrix)) else None


def _gaps(kept: Tensor) -> bytes:
    """For each value, the zeros before it: a byte of 255 for every 255 of them, and then one with the rest."""
    gaps = np.diff(np.flatnonzero(kept.numpy()), prepend=-1) - 1
    ends = np.cumsum(gaps // GAP_ESCAPE + 1) - 1
    coded = np.full(ends[-1] + 1, GAP_ESCAPE, np.uint8)
    coded[ends] = gaps % GAP_ESCAPE
    return coded.tobytes()
