"""A layer that reads a set's channels, seen as a matrix whose columns are its inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from evoprune.pruning.compression.channels.labels import Axis
from evoprune.pruning.compression.channels.sets import ChannelSet

_WIDEST = 4096  # Beyond this many inputs, a channel's positions share their statistics.


@dataclass(frozen=True)
class Consumer:
    axis: Axis
    convolves: bool
    kernel: int  # inputs for each index along the axis
    taps: int  # neighbouring inputs that count as one column, as if they were further examples of it
    shift: tuple[str, int] | None  # the bias or running mean that can take up a constant, and its sign

    @classmethod
    def of(cls, axis: Axis, shape: Sequence[int], sets: Sequence[ChannelSet], shift: tuple[str, int] | None) -> Self:
        kernel, width, taps = math.prod(shape[2:]), shape[axis[1]], 1
        if width * kernel > _WIDEST:
            owners = torch.full((width,), -1)
            for places in (each.places[axis] for each in sets if axis in each.places):
                owners[places] = places[:, :1]
            taps = kernel * math.gcd(width, *(owners.diff().nonzero().flatten() + 1).tolist())
        return cls(axis, len(shape) > 2, kernel, taps, shift)

    @property
    def name(self) -> str:
        return self.axis[0]

    def matrix(self, weight: Tensor) -> Tensor:
        """[outputs * taps, columns]"""
        return self.rows(weight.movedim(self.axis[1], 1).flatten(1))

    def rows(self, vectors: Tensor) -> Tensor:
        """From [vectors, inputs] to [vectors * taps, columns]."""
        return vectors.unflatten(1, (-1, self.taps)).mT.flatten(0, 1)

    def stored(self, matrix: Tensor, like: Tensor) -> Tensor:
        """The inverse of `matrix`, for any number of columns."""
        flat = matrix.unflatten(0, (-1, self.taps)).mT.flatten(1)
        return flat.unflatten(1, (-1, *like.shape[2:])).movedim(1, self.axis[1]).contiguous()

    def columns(self, indices: Tensor) -> Tensor:
        """Of indices along the axis. Both lie along the last dimension."""
        inputs = (indices.unsqueeze(-1) * self.kernel + torch.arange(self.kernel)).flatten(-2)
        return inputs[..., :: self.taps] // self.taps
