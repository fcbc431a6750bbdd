"""Real-valued outputs."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from evoprune.pruning.tasks.base import Task
from evoprune.pruning.tasks.divergences import SquaredError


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
