"""The distance over all of a model's outputs that count."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from evoprune.pruning.data.padding import Padding
from evoprune.pruning.models.outputs import ModelInput, OtherOutputs, Outputs
from evoprune.pruning.tasks.divergences import Disagreement, Divergence, SquaredError, Target

# About the KL divergence at which the benchmark's classifiers have lost a point of accuracy.
_NATS_AT_THE_LIMIT = 0.05


@dataclass(frozen=True)
class FurtherOutput:
    name: str
    divergence: Divergence
    weight: float
    limit: float | None  # of its error over its standard deviation; None where the task's own metrics score it
    is_padded: bool = False  # whether it has a position for each of the input's


@dataclass(frozen=True)
class ModelDivergence:
    """The main output by its task's divergence, and each further one by its error."""

    main: Divergence
    main_error: Divergence = field(default_factory=SquaredError)  # for a budget on `output-error`
    axes: OtherOutputs = field(default_factory=dict)
    further: tuple[FurtherOutput, ...] = ()  # in the order of `axes`
    padding: Padding | None = None

    def target(self, dense: Outputs) -> list[Target]:
        parts = (self.main, *(each.divergence for each in self.further))
        return [divergence.target(output) for divergence, output in zip(parts, dense, strict=True)]

    def further_errors(self, outputs: Outputs, targets: list[Target], x: ModelInput) -> list[Tensor]:
        """[rows] for each further output: its mean over the row."""
        errors = []
        for each, output, target in zip(self.further, outputs[1:], targets[1:], strict=True):
            mask = self._mask(each, x)
            error = each.divergence.per_row(output, target, mask)
            errors.append(error if mask is None else error / mask.sum(1))
        return errors

    def weighted(self, further_errors: list[Tensor]) -> Tensor | int:
        return sum(each.weight * error for each, error in zip(self.further, further_errors, strict=True))

    def loss(self, outputs: Outputs, dense: Outputs, x: ModelInput, mask: Tensor | None, temperature: float) -> Tensor:
        """`mask` is the main output's."""
        total = self.main.loss(outputs[0], dense[0], mask, temperature)
        for each, output, wanted in zip(self.further, outputs[1:], dense[1:], strict=True):
            total = total + each.weight * each.divergence.loss(output, wanted, self._mask(each, x), temperature)
        return total

    def fisher_sample(self, outputs: Outputs, generator: torch.Generator) -> Tensor:
        total = self.main.fisher_sample(outputs[0], generator)
        for each, output in zip(self.further, outputs[1:], strict=True):
            total = total + each.weight**0.5 * each.divergence.fisher_sample(output, generator)
        return total

    def _mask(self, output: FurtherOutput, x: ModelInput) -> Tensor | None:
        return self.padding.mask(x) if self.padding and output.is_padded else None


def weight_at(limit: float) -> float:
    """So that an output at its limit counts in the search as much as the main one at a typical budget."""
    return _NATS_AT_THE_LIMIT / (limit**2 / 2)


def fitted_error(batches: list[Tensor], masks: list[Tensor] | None = None, time_axis: int = 1) -> Divergence:
    """From one output of the dense model for a few batches, and their masks if it has padding."""
    if not batches[0].is_floating_point():
        return Disagreement(time_axis)
    if masks:
        values = torch.cat([each.movedim(time_axis, 1)[mask] for each, mask in zip(batches, masks, strict=True)])
    elif len({batch.shape[1:] for batch in batches}) == 1:
        values = torch.cat(batches)
    else:  # Sequences differ in length.
        values = torch.cat([batch.flatten() for batch in batches])
    return SquaredError(_variance(values.reshape(len(values), -1)), time_axis)


def _variance(values: Tensor) -> float:
    """Of a typical element, from row to row. An output that hardly varies is measured against its size instead."""
    values = values.nan_to_num(0, 0, 0).double()
    variance = float(values.var(0).mean()) if len(values) > 1 else 0.0
    return max(variance, 1e-6 * float(values.square().mean())) or 1.0
