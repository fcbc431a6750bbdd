"""Entropy-coding a state dict, for format 4 of the packed file. docs/outputs.md has the layout; load.py reads it.

Each kind of number goes into a section of its own, so that deflate's Huffman codes come close to its entropy.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.parallel import cores, in_threads
from evoprune.pruning.models.standalone import CHUNK, GAP_ESCAPE, LAST_BLOCK, Section, as_integers, checksum, part_order

_DENSE_FROM = 0.4  # From this share of non-zero values on, zeros cost less as values than as gaps.
_WORTH_A_TABLE = 512  # bytes that a Huffman table of their own pays for
# From this many weights on, each tensor's parts are deflated on their own, side by side. That adds a few dozen bytes
# for each part, which a small file would notice.
_PIECES_FROM = 1 << 27
_SAMPLE_BYTES = 1 << 15


@dataclass(frozen=True)
class Grid:
    steps: Tensor  # for each output channel
    transposed: bool  # whether those are along the second axis


class _Part:
    """One tensor's bytes in one section."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    def write(self, data: NDArray[Any]) -> None:
        self.chunks.append(data.tobytes())

    def close(self) -> None:
        pass


class _Piece(_Part):
    """A part that is deflated as it is written. Pieces that are put end to end make one stream."""

    _deflater: Any = None

    def write(self, data: NDArray[Any]) -> None:
        if not data.size:
            return
        data = np.ascontiguousarray(data)
        if self._deflater is None:
            # Looking for runs takes up to half of the time, and in most weights it makes the piece larger.
            sample = data[:_SAMPLE_BYTES]
            strategy = min((zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE), key=lambda each: _deflated_bytes(sample, each))
            self._deflater = _for_noise(strategy)
        self.chunks.append(self._deflater.compress(data))

    def close(self) -> None:
        if self._deflater is not None:
            self.chunks.append(self._deflater.flush(zlib.Z_SYNC_FLUSH))
            self._deflater = None


_Parts = dict[Section, _Part]


def _for_noise(strategy: int) -> Any:
    """Noise has no repeats but runs, and what deflate took for others would cost more than it saves."""
    return zlib.compressobj(9, wbits=-15, memLevel=9, strategy=strategy)


def _deflated_bytes(data: NDArray[Any], strategy: int) -> int:
    deflater = _for_noise(strategy)
    return len(deflater.compress(data)) + len(deflater.flush())


def encode(tensors: State, grids: dict[str, Grid], header: dict[str, Any]) -> Tensor:
    """As bytes. A tensor that does not lie on its grid, bit for bit, is stored as it is."""
    in_pieces = sum(tensor.numel() for tensor in tensors.values()) >= _PIECES_FROM
    parts: dict[str, _Parts] = {name: defaultdict(_Piece if in_pieces else _Part) for name in tensors}

    def add(name: str) -> list[Any]:
        entry = _add(tensors[name].detach().cpu().contiguous(), grids.get(name), parts[name])
        for part in parts[name].values():
            part.close()
        return entry

    # The largest first, so that no thread is left with one when the others have ended.
    names = sorted(tensors, key=lambda name: -tensors[name].numel())
    found = dict(zip(names, in_threads(add, names, sum(each.nbytes for each in tensors.values())), strict=True))
    entries = {name: found[name] for name in tensors}
    ordered = [(section, parts[name][section].chunks) for section, name in part_order(entries)]
    if not in_pieces:
        return _with_checksum([_deflated_line(header | {"tensors": entries}), _one_stream(ordered)])
    pieces = [chunks for _, chunks in ordered]
    sizes = [sum(map(len, chunks)) for chunks in pieces]
    return _with_checksum([_deflated_line(header | {"tensors": entries, "pieces": sizes}), *pieces, [LAST_BLOCK]])


def _deflated_line(header: dict[str, Any]) -> list[bytes]:
    deflater = zlib.compressobj(9, wbits=-15)
    text = json.dumps(header, separators=(",", ":")).encode() + b"\n"
    return [deflater.compress(text), deflater.flush(zlib.Z_SYNC_FLUSH)]


def _one_stream(parts: list[tuple[Section, list[bytes]]]) -> list[bytes]:
    """Small parts share a Huffman table, and so do all the numbers of a section."""
    deflater, stream = _for_noise(zlib.Z_RLE), []
    for section, group in groupby(parts, key=lambda part: part[0]):
        pending = 0
        joined = [b"".join(chunks) for _, chunks in group]
        for data in joined if isinstance(section, str) else [b"".join(joined)]:
            if pending >= _WORTH_A_TABLE <= len(data):
                stream.append(deflater.flush(zlib.Z_BLOCK))
                pending = 0
            stream.append(deflater.compress(data))
            pending += len(data)
        if pending:
            stream.append(deflater.flush(zlib.Z_BLOCK))
    return [*stream, deflater.flush()]


def _with_checksum(pieces: list[list[bytes]]) -> Tensor:
    """Joins the pieces and empties them, so that the file is not held twice."""
    starts = list(accumulate((sum(map(len, chunks)) for chunks in pieces), initial=4))
    joined = np.empty(starts[-1], np.uint8)

    def move(index: int) -> None:
        start = starts[index]
        for chunk in pieces[index]:
            joined[start : start + len(chunk)] = np.frombuffer(chunk, np.uint8)
            start += len(chunk)
        pieces[index].clear()

    in_threads(move, range(len(pieces)), len(joined))
    joined[:4] = list(checksum(joined[4:].data, cores()).to_bytes(4, "little"))
    return torch.from_numpy(joined)


def _add(tensor: Tensor, grid: Grid | None, parts: _Parts) -> list[Any]:
    """Returns its entry in the header."""
    entry: list[Any] = [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]
    # By bits and not by value, so that -0.0 comes back as it was.
    bits = as_integers(tensor).numpy()
    if tensor.dim() < 2 or not tensor.numel():
        _add_numbers(bits, parts)
        return entry
    codes = _codes(tensor.T if grid.transposed else tensor.flatten(1), grid.steps) if grid else None
    matrix = bits.reshape(len(tensor), -1) if codes is None else codes.numpy()
    rows, columns, count = _occupied(matrix)
    parts["masks"].write(np.packbits(np.concatenate([rows, columns]), bitorder="little"))
    has_gaps = np.float32(count) < np.float32(_DENSE_FROM * (int(rows.sum()) * int(columns.sum())))
    gap_bytes, last_place = 0, -1  # The place counts from the block's start.
    for some in row_blocks(matrix.shape):
        values = matrix[some] if rows[some].all() else matrix[some][rows[some]]
        values = (values if columns.all() else values.compress(columns, axis=1)).ravel()
        if has_gaps:
            places = np.flatnonzero(values != 0)
            if len(places):
                gaps = _gaps(places, last_place)
                parts["gaps"].write(gaps)
                gap_bytes, last_place = gap_bytes + len(gaps), int(places[-1])
            values, last_place = values.take(places), last_place - len(values)
        if codes is None:
            _add_numbers(values, parts)
        else:
            parts["codes"].write(values)
    if grid is None or codes is None:
        return [*entry, gap_bytes]
    _add_numbers(grid.steps.detach().float().numpy()[rows], parts)
    return [*entry, gap_bytes, int(grid.transposed)]


def row_blocks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Of a matrix, a few rows at a time, so that no temporary is as large as it is."""
    at_once = max(1, CHUNK // shape[1])
    return (slice(start, start + at_once) for start in range(0, shape[0], at_once))


def _occupied(matrix: NDArray[Any]) -> tuple[NDArray[np.bool_], NDArray[np.bool_], int]:
    """Masks of the rows and the columns that hold anything, and the number of non-zero values."""
    rows, columns, count = np.zeros(matrix.shape[0], bool), np.zeros(matrix.shape[1], bool), 0
    for some in row_blocks(matrix.shape):
        nonzero = matrix[some] != 0
        rows[some] = nonzero.any(1)
        columns |= nonzero.any(0)
        count += int(np.count_nonzero(nonzero))
    return rows, columns, count


def _add_numbers(numbers: NDArray[Any], parts: _Parts) -> None:
    """Exponents and mantissas differ in their entropy, so each byte of a number goes with the same of the others."""
    size = numbers.itemsize
    if numbers.size:
        for byte in range(size):
            parts[size, byte].write(numbers.view(np.uint8)[byte::size])


def _codes(matrix: Tensor, steps: Tensor) -> Tensor | None:
    if len(steps) != len(matrix):
        return None
    codes = torch.empty(matrix.shape, dtype=torch.int8)
    for some in row_blocks(matrix.shape):
        values, step = matrix[some].contiguous(), steps[some, None]
        codes[some] = (values.float() / step).round_().nan_to_num_().clamp_(-127, 127)
        if not same_bits((codes[some] * step).to(matrix.dtype), values):
            return None
    return codes


def same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    # numpy compares several times faster than torch.equal.
    a, b = (as_integers(each.cpu().contiguous()).numpy() for each in (first, second))
    return all((a[start : start + CHUNK] == b[start : start + CHUNK]).all() for start in range(0, len(a), CHUNK))


def _gaps(places: NDArray[np.int64], last_place: int) -> NDArray[np.uint8]:
    """For each value, the zeros before it: a byte of 255 for every 255 of them, and then one with the rest."""
    gaps = np.diff(places, prepend=last_place) - 1
    if gaps.max() < GAP_ESCAPE:
        return gaps.astype(np.uint8)
    ends = np.cumsum(gaps // GAP_ESCAPE + 1) - 1
    coded = np.full(ends[-1] + 1, GAP_ESCAPE, np.uint8)
    coded[ends] = gaps % GAP_ESCAPE
    return coded
