"""What a task must say about a model's outputs."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

import torch
from torch import Tensor

from evoprune.pruning.tasks.scores import Array

LABEL_SHARE = 0.3  # of the retraining loss, where there are labels
Reference = tuple[Tensor, ...]


class Task(ABC):
    name: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]

    @classmethod
    @abstractmethod
    def recognise(cls, outputs: Tensor, y: Tensor, asked: bool) -> Self | None:
        """The task, if outputs for a few rows and all of `y` fit it. `asked` admits readings that are ambiguous."""

    @abstractmethod
    def tuned(self, outputs: Tensor) -> Self:
        """The task with what it needs to know about the dense outputs, learnt from rows of the search half."""

    @abstractmethod
    def targets(self, y: Tensor, source: str) -> Tensor:
        """`y` in the form that `observe` takes. Raises SpecError where it cannot be right."""

    @abstractmethod
    def counts(self, y: Tensor) -> Tensor:
        """[rows]: how many targets each row has."""

    @abstractmethod
    def observe(self, outputs: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Each observation that the task's metrics need, summed over a row's targets: [rows]."""

    @abstractmethod
    def observe_constant(self, y: Tensor) -> dict[str, Tensor]:
        """The same for the best answer that ignores the input."""

    @abstractmethod
    def divergence(self, outputs: Tensor, dense: Reference, y: Tensor | None) -> Tensor:
        """[rows]: the distance from the dense outputs, in nats or their like. `y` only marks what is padding."""

    @abstractmethod
    def lesson(self, outputs: Tensor, dense: Tensor, y: Tensor | None, labelled: bool) -> tuple[Tensor, Tensor]:
        """A function of the outputs, and the retraining loss's gradient with respect to it.

        The loss draws towards the dense outputs and, if `labelled`, towards `y`. Stating the gradient saves the passes
        over a whole vocabulary that autograd would make.
        """

    @abstractmethod
    def random_loss(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        """A scalar whose gradient is random, with the divergence's curvature (the Fisher matrix) as covariance."""

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def near_chance(self, predictions: Tensor, y: Tensor) -> str | None:
        """How the predictions score, if that is about what guessing would. Both are flattened."""

    def reference(self, dense: Tensor) -> Reference:
        """The dense outputs as `divergence` takes them, with the work done that all candidates share."""
        return (dense,)

    def derive(self, sums: dict[str, Array]) -> dict[str, Array]:
        """The observations that need those of all rows."""
        return {}

    def positions(self, y: Tensor) -> int:
        """How many predictions the model makes for one row."""
        return 1

    def strata(self, y: Tensor) -> list[int] | None:
        """What each half should hold equal shares of; None to keep the rows in order."""
        return [0] * len(y)


def random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(like, memory_format=torch.contiguous_format).bernoulli_(0.5, generator=generator) * 2 - 1
