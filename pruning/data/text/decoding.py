"""Greedy translation."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from evoprune.pruning.models.architectures.translation import Translator
from evoprune.pruning.models.outputs import Tokens, forward

_LOOK_EVERY = 4  # steps; asking whether all have ended makes a GPU wait


def decode_greedily(model: nn.Module, x: Tokens, start: int, end: int) -> list[list[int]]:
    """One sentence per row of the source in `x`, of at most twice its length and ten words."""
    source = x.ids[0]
    words = source.new_full((len(source), 1), start)
    following = _stepwise(model, source) if isinstance(model, Translator) else _from_the_start(model, x)
    for step in range(1, 2 * source.shape[1] + 11):
        words = torch.cat([words, following(words).argmax(1, keepdim=True)], 1)
        if step % _LOOK_EVERY == 0 and (words[:, 1:] == end).any(1).all():
            break
    return [row[: [*row, end].index(end)] for row in words[:, 1:].tolist()]


def _from_the_start(model: nn.Module, x: Tokens) -> Callable[[Tensor], Tensor]:
    """Needs only the model's own `forward`, at the price of reading all words again for each new one."""
    return lambda words: forward(model, replace(x, ids=(x.ids[0], words)))[:, -1]


def _stepwise(model: Translator, source: Tensor) -> Callable[[Tensor], Tensor]:
    memory, state = model.encode(source)

    def following(words: Tensor) -> Tensor:
        features, state[:] = model.advance(model.target_embedding(words[:, -1]), memory, state)
        return model.read_out(features)

    return following
