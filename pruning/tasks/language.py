"""The next token at every position."""

from typing import ClassVar, Self

from torch import Tensor

from evoprune.pruning.data.examples import PADDING
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.metrics import BLEU
from evoprune.pruning.tasks.classification import Classification, is_whole


class LanguageModel(Classification):
    """Outputs are [rows, time, vocabulary] and targets [rows, time], with -100 where nothing is predicted."""

    name = "language-model"
    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "loss", "perplexity")
    temperature = 1.0

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor, asked: bool) -> Self | None:
        fits = (
            outputs.dim() == 3 and outputs.shape[2] > 1 and y.shape[1:] in (outputs.shape[1:2], (outputs.shape[1], 1))
        )
        return cls(outputs.shape[2]) if fits and (asked or is_whole(y)) else None

    def targets(self, y: Tensor, source: str) -> Tensor:
        y = y.reshape(len(y), -1)
        padding = y.long() == PADDING
        if padding.all():
            raise SpecError(f"{source}: every target is {PADDING}, which marks padding. Give the next tokens as y.")
        return self._labels(y, source, padding)

    def positions(self, y: Tensor) -> int:
        return y.shape[1]

    def strata(self, y: Tensor) -> list[int] | None:
        return None


class Translation(LanguageModel):
    """The next token of a translation, given the source and the true tokens so far. BLEU comes from decoding."""

    name = "seq2seq"
    metrics = (BLEU, *LanguageModel.metrics)

    def positions(self, y: Tensor) -> int:
        return round(float(self.counts(y).double().mean()))

    def strata(self, y: Tensor) -> list[int] | None:
        return self.counts(y).tolist()
