"""What a model's main output means, and so how labels score it. A new task is a subclass and an entry in TASKS."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from evoprune.pruning.data.examples import PADDING
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.quantities import BLEU, LABEL, MACRO_F1, PREDICTION, TOP_5, WORST_RECALL
from evoprune.pruning.tasks.divergences import Divergence, KlDivergence, SquaredError
from evoprune.pruning.tasks.scores import Array, observe_classes


class Task(ABC):
    name: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]
    temperature: ClassVar[float] = 1.0  # of distillation

    @classmethod
    @abstractmethod
    def recognise(cls, outputs: Tensor, y: Tensor, asked: bool) -> Self | None:
        """The task, if the outputs for a few rows and all of `y` fit it. `asked` admits readings that are ambiguous."""

    @abstractmethod
    def tuned(self, outputs: Tensor) -> Self:
        """The task with what it needs to know about the dense outputs, learnt from rows of the search data."""

    @property
    @abstractmethod
    def divergence(self) -> Divergence:
        """What the search and distillation minimise in place of the metrics, which are noisy and need labels."""

    @abstractmethod
    def targets(self, y: Tensor, source: str) -> Tensor:
        """`y` in the form that `observe` takes. Raises SpecError where it cannot be right."""

    @abstractmethod
    def observe(self, outputs: Tensor, y: Tensor) -> dict[str, Tensor]:
        """[rows] for each observation that the task's metrics need, summed over the row's targets."""

    @abstractmethod
    def observe_constant(self, y: Tensor) -> dict[str, Tensor]:
        """The same for the best answer that ignores the input."""

    @abstractmethod
    def label_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The scalar that training on labels minimises, in the units of the divergence."""

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def near_chance(self, predictions: Tensor, y: Tensor) -> str | None:
        """How the predictions score, if that is about what guessing would. Both are flattened."""

    def mask(self, y: Tensor | None) -> Tensor | None:
        """[rows, positions]: false at padding, for a task that has any."""
        return None

    def counts(self, y: Tensor) -> Tensor:
        """[rows]: how many targets each row has."""
        mask = self.mask(y)
        return torch.ones(len(y), device=y.device) if mask is None else mask.sum(1)

    def derive(self, sums: dict[str, Array]) -> dict[str, Array]:
        """The observations that need those of all rows."""
        return {}

    def positions(self, y: Tensor) -> int:
        """How many predictions the model makes for one row."""
        return 1

    def strata(self, y: Tensor) -> list[int] | None:
        """What each split should hold equal shares of; None to keep the rows in order."""
        return [0] * len(y)


def is_whole(y: Tensor) -> bool:
    return not y.is_floating_point() or torch.equal(y, y.round())


def _are_probabilities(outputs: Tensor) -> bool:
    """Whether the model ends in a softmax or, with one output, in a sigmoid."""
    inside = bool(((outputs >= 0) & (outputs <= 1)).all())
    return inside and (outputs.shape[-1] == 1 or bool(((outputs.sum(-1) - 1).abs() < 0.01).all()))


def _is_one_hot(y: Tensor, classes: int) -> bool:
    return classes > 1 and y.shape[1:] == (classes,) and bool(((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all())


@dataclass(frozen=True)
class Classification(Task):
    """Outputs are [rows, classes]: logits, log-probabilities or probabilities. One output stands for two classes."""

    name = "classification"
    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "loss", MACRO_F1, TOP_5, WORST_RECALL)

    temperature: ClassVar[float] = 2.0  # Softened classes teach more in few steps (Hinton and others, 2015).

    width: int
    probabilities: bool = False

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor, asked: bool) -> Self | None:
        if sum(size > 1 for size in outputs.shape[1:]) > 1:
            return None
        outputs = outputs.reshape(len(outputs), -1)
        width = outputs.shape[1]
        labels = y.numel() == len(y) and (asked or (is_whole(y) and (width > 1 or bool(((y == 0) | (y == 1)).all()))))
        return cls(width) if labels or _is_one_hot(y, width) else None

    def tuned(self, outputs: Tensor) -> Self:
        return replace(self, probabilities=_are_probabilities(outputs.reshape(-1, self.width)))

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

    def observe(self, outputs: Tensor, y: Tensor) -> dict[str, Tensor]:
        logs, y = self.divergence.log_probabilities(outputs), y.reshape(len(y), -1)
        chosen = logs.gather(-1, y.clamp(min=0).unsqueeze(-1)).squeeze(-1)
        predicted = logs.argmax(-1)
        sums = {"correct": ((predicted == y) & ~chosen.isnan()).sum(1), "loss": -chosen.where(y != PADDING, 0).sum(1)}
        if TOP_5 in self.metrics:
            # Of equal scores the later class ranks higher, as in scikit-learn.
            later = torch.arange(self.classes, device=y.device) > y
            ahead = ((logs[:, 0] > chosen) | ((logs[:, 0] == chosen) & later)).sum(1)
            sums |= {TOP_5: (ahead < 5) & ~chosen[:, 0].isnan(), LABEL: y[:, 0], PREDICTION: predicted[:, 0]}
        return sums

    def derive(self, sums: dict[str, Array]) -> dict[str, Array]:
        if LABEL not in sums:
            return {}
        return observe_classes(sums[LABEL].astype(np.int64), sums[PREDICTION].astype(np.int64), self.classes)

    def observe_constant(self, y: Tensor) -> dict[str, Tensor]:
        y = y.reshape(len(y), -1)
        shares = y[y != PADDING].bincount() / (y != PADDING).sum()
        sums = {
            "correct": (y == shares.argmax()).sum(1),
            "loss": -shares[y.clamp(min=0)].log().where(y != PADDING, 0).sum(1),
        }
        if TOP_5 in self.metrics:
            common = shares.argsort(descending=True)[:5]
            sums |= {TOP_5: torch.isin(y[:, 0], common), LABEL: y[:, 0], PREDICTION: common[0].expand(len(y))}
        return sums

    def label_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.divergence.logits(outputs).flatten(0, 1), y.flatten())

    def predict(self, outputs: Tensor) -> Tensor:
        return self.divergence.log_probabilities(outputs).argmax(-1)

    def near_chance(self, predictions: Tensor, y: Tensor) -> str | None:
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

    def strata(self, y: Tensor) -> list[int] | None:
        return y.tolist()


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

    def mask(self, y: Tensor | None) -> Tensor | None:
        return None if y is None else y != PADDING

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


def _long_axes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape[1:] if size != 1]


@dataclass(frozen=True)
class Regression(Task):
    """Outputs and targets have one shape, axes of length one aside. Nothing is ever broadcast."""

    name = "regression"
    metrics: ClassVar[tuple[str, ...]] = ("mse", "loss")

    variance: float = 1.0  # of the dense outputs, which makes the divergence free of units
    width: int = 1

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor, asked: bool) -> Self | None:
        return cls() if _long_axes(outputs) == _long_axes(y) else None

    def tuned(self, outputs: Tensor) -> Self:
        return type(self)(float(outputs.var(0).mean()) or 1.0, outputs[0].numel())

    def targets(self, y: Tensor, source: str) -> Tensor:
        return y.reshape(len(y), -1).to(torch.promote_types(y.dtype, torch.float32))

    @property
    def divergence(self) -> SquaredError:
        return SquaredError(self.variance)

    def observe(self, outputs: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"loss": (self.predict(outputs) - y).square().mean(1)}

    def observe_constant(self, y: Tensor) -> dict[str, Tensor]:
        return self.observe(y.double().mean(0).expand_as(y), y)

    def label_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.observe(outputs, y.to(outputs.dtype))["loss"].mean() / (2 * self.variance)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(len(outputs), -1)

    def near_chance(self, predictions: Tensor, y: Tensor) -> str | None:
        predictions, y = predictions.view(-1, self.width), y.view(-1, self.width)
        error, guess = float((predictions - y).square().mean()), float(y.var(0, correction=0).mean())
        if error >= 0.98 * guess:
            return f"a mean squared error of {error:.4g} where always answering the mean gives {guess:.4g}"
        return None


class Opaque(Regression):
    """Outputs that only the user's own scoring function can judge. The search keeps them close to the dense ones."""

    name = "own-score"
    metrics = ()

    @classmethod
    def recognise(cls, outputs: Tensor, y: Tensor, asked: bool) -> Self | None:
        return cls()

    def targets(self, y: Tensor, source: str) -> Tensor:
        return y

    def observe(self, outputs: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {}

    def near_chance(self, predictions: Tensor, y: Tensor) -> str | None:
        return None


TASKS: tuple[type[Task], ...] = (Classification, LanguageModel, Regression)
