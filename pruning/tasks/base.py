"""What a model's main output means, and so how labels score it."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

import torch
from torch import Tensor

from evoprune.pruning.tasks.divergences import Divergence
from evoprune.pruning.tasks.scores import Array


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
