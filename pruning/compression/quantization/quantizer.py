"""Bringing one checkpoint's weights onto their grids: at once for a candidate, or during and after its training."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from evoprune.pruning.compression.base import Constraint, Options, to_stored
from evoprune.pruning.compression.calibration import calibration_inputs, gram_bytes, input_statistics, passes
from evoprune.pruning.compression.quantization import grids
from evoprune.pruning.compression.quantization.decisions import STEPS, Quantization
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.precision import native_products, with_mantissa
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import probe_divergence

_FREEZINGS, _FROZEN_BY = 16, 0.9  # the second is a share of the training
_ROWS_SHARE = 0.25  # of those that refits get
_VECTOR_MANTISSAS, _HARMLESS = (3, 5, 7), 1.02  # bits; and the rise in divergence that they may cause


class Quantizer:
    """Without a `quantization` it changes nothing. `trained` names the weights that training may move."""

    def __init__(
        self, quantization: Quantization | None, options: Options, trained: Collection[str], replica: Replica
    ) -> None:
        self._quantization, self._options, self._trained, self._replica = quantization, options, trained, replica
        self.bits = quantization.bits_by_weight(options) if quantization else {}
        self._weights = [each for each in quantization.weights if each.name in self.bits] if quantization else []
        self._steps: State = {}  # of the grids that training has rounded to

    @property
    def rounds_in_training(self) -> bool:
        """At 8 bits the weights' rounding is too fine to be worth slower steps."""
        return any(bits < 8 and name in self._trained for name, bits in self.bits.items())

    def before_training(self, tensors: State) -> State:
        """Weights that are never trained are rounded now, so that the others can make up for them."""
        if self._quantization is None:
            return tensors
        dense = self._replica.workload.dense.state
        own = {name: dense[name] for name in (*self.bits, *self._replica.workload.vectors)}
        return self.nearest(own | self._without_grids(tensors), self.bits.keys() - self._trained)

    def for_search(self, tensors: State, names: Collection[str]) -> State:
        return self.nearest(self._without_grids(tensors), names) if self._quantization else tensors

    def _without_grids(self, tensors: State) -> State:
        """Of an earlier checkpoint. Its untrained weights go too, to be rounded afresh from the dense ones."""
        assert self._quantization is not None
        untrained = {each.name for each in self._quantization.weights if each.name not in self._trained}
        return {name: each for name, each in tensors.items() if name not in untrained and not name.endswith(STEPS)}

    def nearest(self, tensors: State, names: Collection[str]) -> State:
        """With those of the weights rounded, each by itself."""
        if self._quantization is None:
            return tensors
        tensors = tensors | self._quantization.stated(self._options)
        for weight in self._weights:
            if weight.name in names:
                tensors |= self._rounded(weight, tensors.get(weight.name), gram=None)
        return tensors

    def constraints(self, parameters: Mapping[str, Tensor], start: float) -> list[Constraint]:
        """For training those of the student's parameters. Rounding begins after that share of it."""
        if not self.rounds_in_training:
            return []
        assert self._quantization is not None
        layers = [
            _Layer(weight, parameters[weight.name], self.bits[weight.name])
            for weight in self._weights
            if weight.name in self._trained and weight.name in parameters and parameters[weight.name].numel()
        ]
        return [GradualRounding(self._quantization, layers, start, self._steps)]

    def finished(self, tensors: State, was_trained: bool) -> State:
        """The checkpoint's final tensors. `was_trained` says that they come from training under `constraints`."""
        if self._quantization is None:
            return tensors
        if was_trained and self.rounds_in_training:
            tensors = tensors | self._steps
        else:
            tensors = tensors | self._compensated(tensors)
        return self._with_short_vectors(tensors) if self._quantization.rounds_vectors else tensors

    def _rounded(self, weight: Weight, tensor: Tensor | None, gram: Tensor | None) -> State:
        assert self._quantization is not None
        tensor = self._replica.workload.dense.state[weight.name] if tensor is None else tensor
        if not tensor.numel():
            return {}
        bits, matrices = self.bits[weight.name], weight.layout.matrices(tensor.to(self._replica.worker.device)).float()
        steps, largest = self._quantization.steps(matrices, bits), self._quantization.largest_code(bits)
        if gram is None or len(gram) != len(matrices):
            rounded = grids.nearest(matrices, steps, largest)
        else:
            rounded = grids.compensated(matrices, steps, largest, gram)
        stored = to_stored(weight.layout.stored(rounded, tensor.shape), tensor.dtype).contiguous()
        return {weight.name: stored, weight.name + STEPS: steps.flatten().cpu()}

    def _compensated(self, tensors: State) -> State:
        """The trained weights, rounded with regard to the inputs that they have in a model with these tensors."""
        weights, rounded = [each for each in self._weights if each.name in self._trained], dict[str, Tensor]()
        self._replica.student.load(tensors)
        for indices, _ in passes(dict(enumerate(map(gram_bytes, weights))), self._replica, Deadline()):
            own = [weights[index] for index in indices]
            grams = self._grams(own) if self._replica.workload.plan.calibrates else {}
            for weight in own:
                rounded |= self._rounded(weight, tensors[weight.name], grams.pop(weight.name, None))
        return rounded

    def _grams(self, weights: list[Weight]) -> State:
        replica, plan = self._replica, self._replica.workload.plan
        rows = math.ceil(_ROWS_SHARE * plan.statistics_rows)
        with native_products(replica.student.model, replica.worker.device):
            batches = calibration_inputs(replica, rows, plan.batch_size, Deadline())
            statistics = input_statistics(replica.student.model, weights, batches)
        return {
            name: each["gram"] for name, each in statistics.items() if "gram" in each and each["gram"].isfinite().all()
        }

    def _with_short_vectors(self, tensors: State) -> State:
        """In fp32, biases and norms would be a third of a small model's file."""
        replica, dense = self._replica, self._replica.workload.dense.state
        vectors = {name: tensors.get(name, dense[name]) for name in replica.student.vectors}
        replica.student.load(tensors)
        exact = probe_divergence(replica)
        for bits in _VECTOR_MANTISSAS:
            short = tensors | {name: to_stored(with_mantissa(each, bits), each.dtype) for name, each in vectors.items()}
            replica.student.load(short)
            if probe_divergence(replica) <= _HARMLESS * exact:
                return short
        return tensors


@dataclass
class _Layer:
    weight: Weight
    parameter: Tensor
    bits: int
    steps: Tensor | None = None
    frozen: Tensor | None = None  # this and the next: in the parameter's shape
    values: Tensor | None = None


class GradualRounding(Constraint):
    """Rounds and freezes the weights a part at a time, while the rest train on and make up for it.

    It is incremental quantisation (Zhou and others, 2017), with those first that are nearest to their grid.
    """

    def __init__(self, quantization: Quantization, layers: list[_Layer], start: float, steps: State) -> None:
        """It notes each grid's steps in `steps`."""
        self._quantization, self._layers, self._start, self._steps = quantization, layers, start, steps
        self._freezings = 0

    def after_step(self, progress: float) -> None:
        for layer in self._layers if self._freezings else ():
            assert layer.frozen is not None and layer.values is not None
            torch.where(layer.frozen, layer.values, layer.parameter, out=layer.parameter.data)
        due = min(math.ceil((progress - self._start) / (_FROZEN_BY - self._start) * _FREEZINGS), _FREEZINGS)
        if due > self._freezings:
            self._freezings = due
            for layer in self._layers:
                self._freeze(layer, 1 - (1 - due / _FREEZINGS) ** 2)

    def _freeze(self, layer: _Layer, share: float) -> None:
        parameter, layout = layer.parameter.data, layer.weight.layout
        matrices = layout.matrices(parameter).float()
        if layer.steps is None:
            layer.steps = self._quantization.steps(matrices, layer.bits)
            self._steps[layer.weight.name + STEPS] = layer.steps.flatten().cpu()
        rounded = grids.nearest(matrices, layer.steps, self._quantization.largest_code(layer.bits))
        errors = (rounded - matrices).abs() / layer.steps
        kept = errors[matrices != 0]
        limit = kept.kthvalue(max(1, round(share * len(kept)))).values if len(kept) and share < 1 else math.inf
        layer.frozen = layout.stored(errors <= limit, parameter.shape)
        layer.values = layout.stored(rounded, parameter.shape).to(parameter.dtype)
        parameter.copy_(layer.values.where(layer.frozen, parameter))
