"""Parallel text. A batch's sources all have one length, so no model needs a mask and no score depends on padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import PADDING, Batch, Examples, Form, Rows, by_length, row_bytes
from evoprune.pruning.data.text.decoding import decode_greedily
from evoprune.pruning.models.outputs import Convention, Tokens


@dataclass(frozen=True)
class Pairs(Form):
    """`x` holds the sources and `y` the targets, each with its end mark and then padding."""

    start: int  # what the decoder reads first
    end: int
    words: tuple[str, ...]  # of the targets
    convention: Convention
    bleu_tokenizer: ClassVar[str] = "none"

    def translate(self, model: nn.Module, x: Tokens) -> list[str]:
        return [" ".join(self.words[each] for each in row) for row in decode_greedily(model, x, self.start, self.end)]

    def identity(self, examples: Examples, row: int) -> bytes:
        return row_bytes(_trimmed(examples.x[row : row + 1]))

    def divide(self, examples: Examples, batch_size: int) -> Sequence[Rows]:
        return self.epoch(examples, batch_size, torch.Generator().manual_seed(0))

    def epoch(self, examples: Examples, batch_size: int, generator: torch.Generator) -> Sequence[Rows]:
        sources, targets = ((side != PADDING).sum(1) for side in (examples.x, examples.targets))
        # Sorted by a blurred length: targets need little padding, and batches still differ between epochs.
        order = (targets + 2 * torch.rand(len(targets), generator=generator)).argsort(stable=True)
        return by_length(sources, order, batch_size, generator)

    def batch(self, examples: Examples, rows: Rows) -> Batch:
        source, y = _trimmed(examples.x[rows]), _trimmed(examples.targets[rows])
        so_far = nn.functional.pad(y.where(y != PADDING, self.end), (1, -1), value=self.start)
        return Batch(Tokens((source, so_far), self.convention), y)


def padded(lines: list[list[int]], width: int) -> Tensor:
    return torch.tensor([line + [PADDING] * (width - len(line)) for line in lines])


def _trimmed(ids: Tensor) -> Tensor:
    return ids[:, : int((ids != PADDING).sum(1).max())].contiguous()
