"""Architectures that need none of the user's code. A new one is a reader, an entry here and its name in the spec."""

from collections.abc import Callable

from torch import nn

from evoprune.pruning.models.architectures import feedforward, recurrent
from evoprune.pruning.models.architectures.shapes import Shapes

ARCHITECTURES: dict[str, Callable[[Shapes], nn.Module]] = {
    "mlp": feedforward.mlp,
    "lenet5": feedforward.lenet5,
    "word-rnn": recurrent.word_rnn,
    "luong": recurrent.luong,
    "rnnsearch": recurrent.rnnsearch,
}
