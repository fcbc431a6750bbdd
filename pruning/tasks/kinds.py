"""Classification, next tokens and regression."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import PADDING, Batch, Examples
from evoprune.pruning.models.outputs import Outputs
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.metrics import AGREEMENT, BLEU, KL, LABEL, MACRO_F1, PREDICTION, TOP_5, WORST_RECALL
from evoprune.pruning.tasks.base import Observations, Task, are_probabilities, is_whole
from evoprune.pruning.tasks.divergences import KlDivergence, SquaredError
from evoprune.pruning.tasks.scores import Scores, observe_classes


def _is_one_hot(y: Tensor, classes: int) -> bool:
    return classes > 1 and y.shape[1:] == (classes,) and bool(((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all())


@dataclass(frozen=True)
class Classification(Task):
    """Outputs are [rows, classes]: logits, log-probabilities or probabilities. One output stands for two classes."""

    name = "classification"
    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "loss", MACRO_F1, TOP_5, WORST_RECALL)
    comparisons: ClassVar[tuple[str, ...]] = (AGREEMENT, KL)
    suggested = ("accuracy:1pt", "agreement:1pt")
    f1: ClassVar[str | None] = MACRO_F1
    temperature: ClassVar[float] = 2.0  # Softened classes teach more in few steps (Hinton and others, 2015).

    width: int
    probabilities: bool = False

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor | None, asked: bool) -> Self | None:
        if sum(size > 1 for size in outputs.shape[1:]) > 1:
            return None
        outputs = outputs.reshape(len(outputs), -1)
        width = outputs.shape[1]
        if y is None:
            return cls(width)
        labels = y.numel() == len(y) and (asked or (is_whole(y) and (width > 1 or bool(((y == 0) | (y == 1)).all()))))
        return cls(width) if labels or _is_one_hot(y, width) else None

    def tuned(self, outputs: Tensor) -> Self:
        return replace(self, probabilities=are_probabilities(outputs.reshape(-1, self.width)))

    @property
    def classes(self) -> int:
        return max(2, self.width)

    def targets(self, y: Tensor, source: str) -> Tensor:
        if _is_one_hot(y, self.width):
            return y.float().argmax(1)
        return self._labels(y.flatten(), source, torch.zeros(len(y), dtype=torch.bool))

    def _labels(self, y: Tensor, source: str, padding: Tensor) -> Tensor:
        if not is_whole(y):
            raise SpecError(f"{source}: y holds fractions, but {self.name} needs whole numbers. Check y and task.")
        y = y.long()
        if len(wrong := (((y < 0) | (y >= self.classes)) & ~padding).nonzero()):
            raise SpecError(
                f"{source}: the label {int(y[tuple(wrong[0])])} in row {int(wrong[0, 0])} is out of range: the model "
                f"has {self.classes} classes, so labels run from 0 to {self.classes - 1} (y runs from {int(y.min())} "
                f"to {int(y.max())}). Number the labels as in training."
            )
        return y

    @property
    def divergence(self) -> KlDivergence:
        return KlDivergence(self.width, self.probabilities)

    def observe(self, outputs: Outputs, batch: Batch) -> Observations:
        logs, y = self.divergence.log_probabilities(outputs[0]), batch.targets.reshape(len(batch.x), -1)
        chosen = logs.gather(-1, y.clamp(min=0).unsqueeze(-1)).squeeze(-1)
        predicted = logs.argmax(-1)
        sums = {"correct": ((predicted == y) & ~chosen.isnan()).sum(1), "loss": -chosen.where(y != PADDING, 0).sum(1)}
        if TOP_5 in self.metrics:
            # Of equal scores the later class ranks higher, as in scikit-learn.
            later = torch.arange(self.classes, device=y.device) > y
            ahead = ((logs[:, 0] > chosen) | ((logs[:, 0] == chosen) & later)).sum(1)
            sums |= {TOP_5: (ahead < 5) & ~chosen[:, 0].isnan(), LABEL: y[:, 0], PREDICTION: predicted[:, 0]}
        return sums

    def finish(self, scores: Scores, examples: Examples, metrics: Collection[str]) -> Scores:
        return self._with_classes(scores)

    def _with_classes(self, scores: Scores) -> Scores:
        if LABEL not in scores.sums:
            return scores
        y, predicted = (scores.sums[key].astype(np.int64) for key in (LABEL, PREDICTION))
        return Scores(scores.sums | observe_classes(y, predicted, self.classes), scores.counts)

    def observe_constant(self, y: Tensor) -> Scores | None:
        y = y.reshape(len(y), -1)
        shares = y[y != PADDING].bincount() / (y != PADDING).sum()
        sums = {
            "correct": (y == shares.argmax()).sum(1),
            "loss": -shares[y.clamp(min=0)].log().where(y != PADDING, 0).sum(1),
        }
        if TOP_5 in self.metrics:
            common = shares.argsort(descending=True)[:5]
            sums |= {TOP_5: torch.isin(y[:, 0], common), LABEL: y[:, 0], PREDICTION: common[0].expand(len(y))}
        arrays = {name: each.double().numpy() for name, each in sums.items()} | {BLEU: np.zeros(len(y))}
        return self._with_classes(Scores(arrays, (y != PADDING).sum(1).double().numpy()))

    def label_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.divergence.logits(outputs).flatten(0, 1), y.flatten())

    def predict(self, outputs: Tensor) -> Tensor:
        return self.divergence.log_probabilities(outputs).argmax(-1)

    def near_chance(self, scores: Scores, predictions: Tensor, y: Tensor) -> str | None:
        real = y.flatten() != PADDING
        predictions, y = predictions.flatten()[real], y.flatten()[real]
        accuracy = float((predictions == y).double().mean())
        # What these very predictions would score if dealt out at random, so that skewed classes are judged fairly.
        shares = [labels.bincount(minlength=self.classes).double() / len(y) for labels in (predictions, y)]
        chance = float((shares[0] * shares[1]).sum())
        kappa = (accuracy - chance) / (1 - chance) if chance < 1 else 0.0
        # Cohen's kappa under 0.1 is no skill at any sample size, and under 0.3 none unless two standard errors say so.
        within_noise = kappa < 0.3 and accuracy - chance <= 2 * math.sqrt(chance * (1 - chance) / len(y))
        if within_noise or (kappa < 0.1 and accuracy < 2 * chance):
            return f"an accuracy of {accuracy:.1%} where guessing gives {chance:.1%}"
        return None

    def strata(self, examples: Examples) -> list[int] | None:
        return super().strata(examples) if examples.y is None else examples.y.tolist()


class LanguageModel(Classification):
    """Outputs are [rows, time, vocabulary] and targets [rows, time], with -100 where nothing is predicted."""

    name = "language-model"
    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "loss", "perplexity")
    suggested = ("perplexity:5%", "kl:0.05abs")
    f1: ClassVar[str | None] = None
    temperature = 1.0

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor | None, asked: bool) -> Self | None:
        if y is None or outputs.dim() != 3:
            return None
        fits = outputs.shape[2] > 1 and y.shape[1:] in (outputs.shape[1:2], (outputs.shape[1], 1))
        return cls(outputs.shape[2]) if fits and (asked or is_whole(y)) else None

    def targets(self, y: Tensor, source: str) -> Tensor:
        y = y.reshape(len(y), -1)
        padding = y.long() == PADDING
        if padding.all():
            raise SpecError(f"{source}: every target is {PADDING}, which marks padding. Give the next tokens as y.")
        return self._labels(y, source, padding)

    def mask(self, batch: Batch) -> Tensor | None:
        return None if batch.y is None else batch.y != PADDING

    def positions(self, examples: Examples) -> int:
        return examples.targets.shape[1]

    def strata(self, examples: Examples) -> list[int] | None:
        return None


class Translation(LanguageModel):
    """The next token of a translation, given the source and the true tokens so far. BLEU comes from decoding."""

    name = "seq2seq"
    metrics = (BLEU, *LanguageModel.metrics)
    suggested = ("bleu:1pt", "kl:0.05abs")

    def positions(self, examples: Examples) -> int:
        return round(float((examples.targets != PADDING).sum(1).double().mean()))

    def strata(self, examples: Examples) -> list[int] | None:
        return (examples.targets != PADDING).sum(1).tolist()


def _long_axes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape[1:] if size != 1]


@dataclass(frozen=True)
class Regression(Task):
    """Outputs and targets have one shape, axes of length one aside. Nothing is ever broadcast."""

    name = "regression"
    metrics: ClassVar[tuple[str, ...]] = ("mse", "loss")
    suggested = ("mse:5%", "output-error:5%")

    variance: float = 1.0  # of the dense outputs, which makes the divergence free of units
    width: int = 1

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor | None, asked: bool) -> Self | None:
        return cls() if (asked if y is None else _long_axes(outputs) == _long_axes(y)) else None

    def tuned(self, outputs: Tensor) -> Self:
        return type(self)(float(outputs.var(0).mean()) or 1.0, outputs[0].numel())

    def targets(self, y: Tensor, source: str) -> Tensor:
        return y.reshape(len(y), -1).to(torch.promote_types(y.dtype, torch.float32))

    @property
    def divergence(self) -> SquaredError:
        return SquaredError(self.variance)

    def observe(self, outputs: Outputs, batch: Batch) -> Observations:
        return {"loss": (self.predict(outputs[0]) - batch.targets).square().mean(1)}

    def observe_constant(self, y: Tensor) -> Scores | None:
        return Scores({"loss": (y.double().mean(0) - y).square().mean(1).numpy()}, np.ones(len(y)))

    def label_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (self.predict(outputs) - y.to(outputs.dtype)).square().mean(1).mean() / (2 * self.variance)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(len(outputs), -1)

    def near_chance(self, scores: Scores, predictions: Tensor, y: Tensor) -> str | None:
        predictions, y = predictions.view(-1, self.width), y.view(-1, self.width)
        error, guess = float((predictions - y).square().mean()), float(y.var(0, correction=0).mean())
        if error >= 0.98 * guess:
            hint = " (for several labels a row, give task: multi-label)" if ((y == 0) | (y == 1)).all() else ""
            return f"a mean squared error of {error:.4g} where always answering the mean gives {guess:.4g}{hint}"
        return None


class Opaque(Regression):
    """Outputs that only the user's own scoring function can judge. The search keeps them close to the dense ones."""

    name = "own-score"
    metrics = ()
    learns_from_labels = False

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor | None, asked: bool) -> Self | None:
        return cls()

    def targets(self, y: Tensor, source: str) -> Tensor:
        return y

    def observe(self, outputs: Outputs, batch: Batch) -> Observations:
        return {}

    def observe_constant(self, y: Tensor) -> Scores | None:
        return None

    def near_chance(self, scores: Scores, predictions: Tensor, y: Tensor) -> str | None:
        return None
