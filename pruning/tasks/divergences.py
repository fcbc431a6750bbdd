"""Distances from the dense model's outputs. They need no labels, so the search and distillation can use any inputs.

A `mask` is [rows, positions] and false at padding; None means that every position counts.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from evoprune.pruning.models.outputs import OtherOutputs, Outputs

Target = tuple[Tensor, ...]  # a dense output, prepared once for all the candidates that are compared with it

# On a CPU, fresh memory for a whole vocabulary's scores costs more than the arithmetic, so they go in pieces this big.
_PIECE_NUMBERS = 1 << 21
# About the KL divergence at which the benchmark's classifiers have lost a point of accuracy.
_NATS_AT_THE_LIMIT = 0.05


class Divergence(ABC):
    """For one output tensor, whose first axis is the batch's rows."""

    def target(self, dense: Tensor) -> Target:
        return (dense,)

    @abstractmethod
    def per_row(self, output: Tensor, target: Target, mask: Tensor | None) -> Tensor:
        """[rows]: the distance, summed over each row's positions."""

    def loss(self, output: Tensor, dense: Tensor, mask: Tensor | None, temperature: float) -> Tensor:
        """The scalar that distillation minimises."""
        return self.per_row(output, self.target(dense), mask).mean()

    @abstractmethod
    def fisher_sample(self, output: Tensor, generator: torch.Generator) -> Tensor:
        """A scalar whose gradient is random, with the divergence's curvature (the Fisher matrix) as its covariance."""


@dataclass(frozen=True)
class KlDivergence(Divergence):
    """Over `width` classes, given as logits, log-probabilities or probabilities. A width of 1 stands for two."""

    width: int
    probabilities: bool = False

    def logits(self, output: Tensor) -> Tensor:
        """[rows, positions, classes]"""
        output = output.reshape(len(output), -1, self.width)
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
        nats = negative_entropy - expected_log
        return (nats if mask is None else nats.where(mask, 0)).sum(1)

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
        return _WithGradient.apply(logits, gradient.mul_((mask / mask.sum().clamp(min=1)).unsqueeze(2)))

    def fisher_sample(self, output: Tensor, generator: torch.Generator) -> Tensor:
        logs = self.log_probabilities(output)
        return (logs * (logs.detach() / 2).exp() * _random_signs(logs, generator)).sum()


@dataclass(frozen=True)
class SquaredError(Divergence):
    """Half the mean squared error over the dense output's variance: the KL divergence between two such Gaussians."""

    variance: float = 1.0

    def per_row(self, output: Tensor, target: Target, mask: Tensor | None) -> Tensor:
        (dense,) = target
        if output.shape != dense.shape:  # as where a detector finds another number of boxes
            return dense.new_full((len(dense),), torch.inf)
        if not dense.numel():
            return dense.new_zeros(len(dense))
        error = (output - dense).where(output != dense, 0)  # Equal infinities, as in a mask, are no error.
        return error.reshape(len(error), -1).square().mean(1) / (2 * self.variance)

    def fisher_sample(self, output: Tensor, generator: torch.Generator) -> Tensor:
        scale = (self.variance * max(output[0].numel(), 1)) ** -0.5
        return (output * _random_signs(output, generator)).sum() * scale


class Disagreement(Divergence):
    """For whole numbers, such as predicted classes: half the share that differ, as if each had an error of 1."""

    def per_row(self, output: Tensor, target: Target, mask: Tensor | None) -> Tensor:
        (dense,) = target
        if output.shape != dense.shape:
            return torch.full((len(dense),), torch.inf, device=dense.device)
        if not dense.numel():
            return torch.zeros(len(dense), device=dense.device)
        return (output != dense).reshape(len(dense), -1).float().mean(1) / 2

    def fisher_sample(self, output: Tensor, generator: torch.Generator) -> Tensor:
        return torch.zeros((), device=output.device)


@dataclass(frozen=True)
class ModelDivergence:
    """Over all of a model's outputs: the main one by its task's divergence, and each other one by its error."""

    main: Divergence
    axes: OtherOutputs = field(default_factory=dict)
    others: tuple[Divergence, ...] = ()
    max_error: float = 0.1  # of each other output, relative to its standard deviation

    @classmethod
    def fitted(
        cls, main: Divergence, axes: OtherOutputs, samples: list[Outputs], max_error: float
    ) -> "ModelDivergence":
        """`samples` are the dense model's outputs for a few batches."""
        others: list[Divergence] = []
        for batches in list(zip(*samples, strict=True))[1:]:
            others.append(SquaredError(_variance(batches)) if batches[0].is_floating_point() else Disagreement())
        return cls(main, axes, tuple(others), max_error)

    @property
    def other_weight(self) -> float:
        """So that an output at its limit counts in the search as much as the main one at a typical budget."""
        return _NATS_AT_THE_LIMIT / (self.max_error**2 / 2)

    def target(self, dense: Outputs) -> list[Target]:
        return [divergence.target(output) for divergence, output in zip((self.main, *self.others), dense, strict=True)]

    def per_row(self, outputs: Outputs, targets: list[Target], mask: Tensor | None) -> list[Tensor]:
        """[rows] for each output."""
        parts = zip((self.main, *self.others), outputs, targets, strict=True)
        return [divergence.per_row(output, target, mask) for divergence, output, target in parts]

    def loss(self, outputs: Outputs, dense: Outputs, mask: Tensor | None, temperature: float) -> Tensor:
        total = self.main.loss(outputs[0], dense[0], mask, temperature)
        for divergence, output, wanted in zip(self.others, outputs[1:], dense[1:], strict=True):
            total = total + self.other_weight * divergence.loss(output, wanted, mask, temperature)
        return total

    def fisher_sample(self, outputs: Outputs, generator: torch.Generator) -> Tensor:
        total = self.main.fisher_sample(outputs[0], generator)
        for divergence, output in zip(self.others, outputs[1:], strict=True):
            total = total + self.other_weight**0.5 * divergence.fisher_sample(output, generator)
        return total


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
    return torch.empty_like(like, memory_format=torch.contiguous_format).bernoulli_(0.5, generator=generator) * 2 - 1


def _variance(batches: tuple[Tensor, ...]) -> float:
    """Of a typical element, from row to row. An output that hardly varies is measured against its size instead."""
    if len({batch.shape[1:] for batch in batches}) == 1:
        values = torch.cat([batch.reshape(len(batch), -1) for batch in batches])
    else:  # Sequences differ in length.
        values = torch.cat([batch.reshape(-1, 1) for batch in batches])
    values = values.nan_to_num(0, 0, 0).double()
    variance = float(values.var(0).mean()) if len(values) > 1 else 0.0
    return max(variance, 1e-6 * float(values.square().mean())) or 1.0
