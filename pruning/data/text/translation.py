"""Parallel text. A batch's sources all have one length, so no model needs a mask and no score depends on padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import PADDING, Batch, Collator, Examples, Rows, by_length, row_bytes
from evoprune.pruning.models.architectures.recurrent import Translator
from evoprune.pruning.models.outputs import Convention, Tokens, forward

_CHECK_END_EVERY = 4  # decoding steps: each check makes a GPU wait


@dataclass(frozen=True)
class Seq2SeqCollator(Collator):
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
        decoder_input = nn.functional.pad(y.where(y != PADDING, self.end), (1, -1), value=self.start)
        return Batch(Tokens((source, decoder_input), self.convention), y)


def padded(lines: list[list[int]], width: int | None = None) -> Tensor:
    width = width or max(map(len, lines))
    return torch.tensor([line + [PADDING] * (width - len(line)) for line in lines])


def _trimmed(ids: Tensor) -> Tensor:
    return ids[:, : int((ids != PADDING).sum(1).max())].contiguous()


def decode_greedily(model: nn.Module, x: Tokens, start: int, end: int) -> list[list[int]]:
    """One sentence per row of the source in `x`, of at most twice its length and ten words."""
    source = x.ids[0]
    words = source.new_full((len(source), 1), start)
    if isinstance(model, Translator):
        memory, state = model.encode(source)
    for step in range(1, 2 * source.shape[1] + 11):
        if isinstance(model, Translator):
            features, state = model.advance(model.target_embedding(words[:, -1]), memory, state)
            scores = model.read_out(features)
        else:  # A user's model has only `forward`, which reads all words again for each new one.
            scores = forward(model, replace(x, ids=(source, words)))[:, -1]
        words = torch.cat([words, scores.argmax(1, keepdim=True)], 1)
        if step % _CHECK_END_EVERY == 0 and (words[:, 1:] == end).any(1).all():
            break
    return [row[: row.index(end)] if end in row else row for row in words[:, 1:].tolist()]
