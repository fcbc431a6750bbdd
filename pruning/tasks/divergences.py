"""Distances from the dense model's outputs. They need no labels, so the search and distillation can use any inputs.

A `mask` is [rows, positions] and false at padding; None means that every position counts, and that a row's
distance is the mean over them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Target = tuple[Tensor, ...]  # a dense output, prepared once for all the candidates that are compared with it

# On a CPU, fresh memory for a whole vocabulary's scores costs more than the arithmetic, so they go in pieces this big.
_PIECE_NUMBERS = 1 << 21


class Divergence(ABC):
    """For one output tensor, whose first axis is the batch's rows."""

    def target(self, dense: Tensor) -> Target:
        return (dense,)

    @abstractmethod
    def per_row(self, output: Tensor, target: Target, mask: Tensor | None) -> Tensor:
        """[rows]: the distance, summed over each row's positions."""

    def loss(self, output: Tensor, dense: Tensor, mask: Tensor | None, temperature: float) -> Tensor:
        """The scalar that distillation minimises."""
        rows = self.per_row(output, self.target(dense), mask)
        return rows.mean() if mask is None else rows.sum() / mask.sum().clamp(min=1)

    @abstractmethod
    def fisher_sample(self, output: Tensor, generator: torch.Generator) -> Tensor:
        """A scalar whose gradient is random, with the divergence's curvature (the Fisher matrix) as its covariance."""


@dataclass(frozen=True)
class KlDivergence(Divergence):
    """Over `width` classes, given as logits, log-probabilities or probabilities. A width of 1 stands for two."""

    width: int | None  # None where it differs between batches
    probabilities: bool = False
    class_axis: int = -1

    def by_position(self, output: Tensor) -> Tensor:
        """[rows, positions, width]"""
        output = output if self.width == 1 else output.movedim(self.class_axis, -1)
        return output.reshape(len(output), -1, self.width or output.shape[-1])

    def logits(self, output: Tensor) -> Tensor:
        """[rows, positions, classes]"""
        output = self.by_position(output)
        if self.width == 1:
            first_class = 1 - output if self.probabilities else torch.zeros_like(output)
            output = torch.cat([first_class, output], -1)
        return output.clamp(min=1e-30).log() if self.probabilities else output

    def log_probabilities(self, output: Tensor) -> Tensor:
        return _log_softmax(self.logits(output))

    def target(self, dense: Tensor) -> Target:
        """The probabilities, and minus their entropy."""
        logs = self.log_probabilities(dense)
        probabilities = logs.exp()
        return probabilities, logs.mul_(probabilities).sum(-1)

    def per_row(self, output: Tensor, target: Target, mask: Tensor | None) -> Tensor:
        probabilities, negative_entropy = target
        logits = self.logits(output)
        positions = max(1, _PIECE_NUMBERS // logits[:, 0].numel()) if logits.is_cpu else logits.shape[1]
        pieces = zip(logits.split(positions, 1), probabilities.split(positions, 1), strict=True)
        expected_log = torch.cat([_log_softmax(piece).mul_(wanted).sum(-1) for piece, wanted in pieces], 1)
        return over_positions(negative_entropy - expected_log, mask)

    def loss(self, output: Tensor, dense: Tensor, mask: Tensor | None, temperature: float) -> Tensor:
        """It has the gradient of the temperature times the mean KL between the softened classes, but not its value.

        Stating that gradient saves the passes over a whole vocabulary that autograd would make.
        """
        logits = self.logits(output)
        student, teacher = logits.detach(), self.logits(dense)
        if temperature != 1:
            student, teacher = student / temperature, teacher / temperature
        gradient = student.softmax(-1).sub_(teacher.softmax(-1))
        if mask is None:
            return _WithGradient.apply(logits, gradient.div_(gradient[..., 0].numel()))
        return _WithGradient.apply(
            logits, gradient.masked_fill_(~mask.unsqueeze(2), 0).mul_(1 / mask.sum().clamp(min=1))
        )

    def fisher_sample(self, output: Tensor, generator: torch.Generator) -> Tensor:
        logs = self.log_probabilities(output)
        return (logs * (logs.detach() / 2).exp() * _random_signs(logs, generator)).sum()


@dataclass(frozen=True)
class SquaredError(Divergence):
    """Half the mean squared error over the dense output's variance: the KL divergence between two such Gaussians."""

    variance: float = 1.0
    time_axis: int = 1  # along which a mask applies

    def per_row(self, output: Tensor, target: Target, mask: Tensor | None) -> Tensor:
        (dense,) = target
        if output.shape != dense.shape:  # as where a detector finds another number of boxes
            return dense.new_full((len(dense),), torch.inf)
        if not dense.numel():
            return dense.new_zeros(len(dense))
        error = (output - dense).where(output != dense, 0)  # Equal infinities, as in a mask, are no error.
        return _masked(error, mask, self.time_axis, Tensor.square) / (2 * self.variance)

    def fisher_sample(self, output: Tensor, generator: torch.Generator) -> Tensor:
        scale = (self.variance * max(output[0].numel(), 1)) ** -0.5
        return (output * _random_signs(output, generator)).sum() * scale


@dataclass(frozen=True)
class Disagreement(Divergence):
    """For whole numbers, such as predicted classes: half the share that differ, as if each had an error of 1."""

    time_axis: int = 1

    def per_row(self, output: Tensor, target: Target, mask: Tensor | None) -> Tensor:
        (dense,) = target
        if output.shape != dense.shape:
            return torch.full((len(dense),), torch.inf, device=dense.device)
        if not dense.numel():
            return torch.zeros(len(dense), device=dense.device)
        return _masked(output != dense, mask, self.time_axis, Tensor.float) / 2

    def fisher_sample(self, output: Tensor, generator: torch.Generator) -> Tensor:
        return torch.zeros((), device=output.device)


def over_positions(values: Tensor, mask: Tensor | None) -> Tensor:
    """[rows] from [rows, positions]: the sum over the mask, or without one the mean."""
    return values.mean(1) if mask is None else values.where(mask, 0).sum(1)


def _masked(errors: Tensor, mask: Tensor | None, time_axis: int, size: Callable[[Tensor], Tensor]) -> Tensor:
    if mask is None:
        return size(errors.reshape(len(errors), -1)).mean(1)
    errors = errors.movedim(time_axis, 1).reshape(*mask.shape, -1)
    # Before `size`, so that what a model leaves at padding, even NaN, reaches no gradient.
    return size(errors.masked_fill(~mask.unsqueeze(2), 0)).mean(2).sum(1)


class _WithGradient(torch.autograd.Function):
    """A scalar, zero, whose gradient with respect to the first tensor is the second."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, tensor: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return tensor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *scale: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0].mul_(scale[0]), None


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.clamp(min=-1e30).log_softmax(-1)  # The floor keeps a class at -inf from making 0 * inf.


def _random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    bits = torch.empty(like.shape, dtype=like.dtype, device=generator.device).bernoulli_(0.5, generator=generator)
    return bits.to(like.device).mul_(2).sub_(1)
