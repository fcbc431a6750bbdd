"""Leaving a tensor's zeros out, for formats 1 to 3 of the packed file. docs/outputs.md has the layout.

A tensor is worked through in chunks, so that a thread holds little besides what goes into the file.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evoprune.pruning.models.standalone import CHUNK, as_integers

_BITMASK = -1
_ENTRY_BYTES = 96  # about what one more tensor costs in the file's header


class PackedTensor(NamedTuple):
    values: Tensor  # those that are not zero
    code: Tensor  # of their places
    low_bits: int


def pack(tensor: Tensor) -> PackedTensor | None:
    """Of a contiguous CPU tensor. None where that would not make the file smaller."""
    bits = as_integers(tensor).numpy()  # By bits and not by value, so that -0.0 comes back as it was.
    mask, count = np.empty(-(-len(bits) // 8), np.uint8), 0
    for start in range(0, len(bits), CHUNK):
        nonzero = bits[start : start + CHUNK] != 0
        mask[start // 8 : (start + CHUNK) // 8] = np.packbits(nonzero, bitorder="little")
        count += int(np.count_nonzero(nonzero))
    saved_bytes = (len(bits) - count) * bits.itemsize
    if saved_bytes <= _ENTRY_BYTES:
        return None
    low_bits, code = _shortest_code(mask, count, len(bits))
    if code.nbytes + _ENTRY_BYTES >= saved_bytes:
        return None
    values = torch.empty(count, dtype=tensor.dtype)
    kept, done = as_integers(values).numpy(), 0
    for start, places in _places(mask):
        # Any mode but "raise" writes straight into `out`.
        bits[start:].take(places, out=kept[done : done + len(places)], mode="clip")
        done += len(places)
    return PackedTensor(values, torch.from_numpy(code), low_bits)


def _places(mask: NDArray[np.uint8]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """For each chunk that has any: its start, and the places of its ones from there."""
    for start in range(0, len(mask), CHUNK // 8):
        places = np.flatnonzero(np.unpackbits(mask[start : start + CHUNK // 8], bitorder="little").view(bool))
        if len(places):
            yield 8 * start, places


def _gaps(mask: NDArray[np.uint8]) -> Iterator[NDArray[np.int64]]:
    """For each one, the zeros before it."""
    last_place = -1
    for start, places in _places(mask):
        yield np.diff(places, prepend=last_place - start) - 1
        last_place = start + int(places[-1])


def _shortest_code(mask: NDArray[np.uint8], count: int, size: int) -> tuple[int, NDArray[np.uint8]]:
    """The shorter of a bitmask and Rice-coded gaps, which come within a few percent of the entropy at any density."""
    lengths = _rice_lengths(mask, count)
    low_bits = int(np.argmin(lengths))
    if size <= lengths[low_bits]:
        return _BITMASK, mask
    size_bytes = -(-lengths[low_bits] // 8)
    if not low_bits:  # That is the bitmask up to its last one.
        return 0, mask[:size_bytes].copy()
    code, done, unary_start = np.zeros(size_bytes, np.uint8), 0, low_bits * count
    for gaps in _gaps(mask):
        for plane in range(low_bits):
            _put(code, plane * count + done, (gaps & (1 << plane)) != 0)
        ends = np.cumsum((gaps >> low_bits) + 1)
        unary = np.zeros(ends[-1], bool)
        unary[ends - 1] = True
        _put(code, unary_start, unary)
        done, unary_start = done + len(gaps), unary_start + len(unary)
    return low_bits, code


def _rice_lengths(mask: NDArray[np.uint8], count: int) -> list[int]:
    """In bits, by the number of low bits, as far as one could be the shortest."""
    if not count:
        return [0]
    last_byte = len(mask) - 1 if mask[-1] else len(mask) - 1 - int(np.argmax(mask[::-1] != 0))
    span = 8 * last_byte + int(mask[last_byte]).bit_length()
    # One more low bit costs a bit for each value, and saves at most the zeros that are left, which it at least halves.
    # So it no longer pays once those are no more than the values.
    most_low_bits = max(0, (span - count - 1) // count).bit_length()
    lengths = [span, *(count * (low_bits + 1) for low_bits in range(1, most_low_bits + 1))]
    for gaps in _gaps(mask) if most_low_bits else ():
        for low_bits in range(1, most_low_bits + 1):
            gaps >>= 1
            lengths[low_bits] += int(gaps.sum())
    return lengths


def _put(code: NDArray[np.uint8], start: int, bits: NDArray[Any]) -> None:
    """From the bit `start` on, where the code is still zero."""
    packed = np.packbits(np.concatenate([np.zeros(start % 8, bool), bits]), bitorder="little")
    code[start // 8 : start // 8 + len(packed)] |= packed
