"""Forms whose `x` only numbers the rows. The inputs stay where they are until a batch needs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from evoprune.pruning.data.examples import PADDING, Batch, Examples, Form, Rows, by_length, row_bytes
from evoprune.pruning.models.outputs import Named
from evoprune.pruning.spec.errors import SpecError

MASK = "attention_mask"


@dataclass(frozen=True)
class Mapped(Form):
    """A large array, as a rule in a mapped file."""

    array: Tensor
    convert: Callable[[Tensor], Tensor]

    def batch(self, examples: Examples, rows: Rows) -> Batch:
        return replace(super().batch(examples, rows), x=self.convert(self.array[examples.x[rows]]))

    def identity(self, examples: Examples, row: int) -> bytes:
        return row_bytes(self.convert(self.array[examples.x[row : row + 1]]))


@dataclass(frozen=True)
class Fields(Form):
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
        return replace(examples, y=y, form=replace(self, arrays=arrays, lengths=mask.sum(1)))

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
