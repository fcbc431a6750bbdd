"""The decisions of quantisation: how many bits each group's weights get, or whether they stay float."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.compression.base import BITS_UNIT, Decision, InspectedModel, Options
from evoprune.pruning.compression.quantization import grids
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.precision import has_int8_dot_products
from evoprune.pruning.models.weights import Weight, form_groups, select_weights
from evoprune.pruning.spec.quantities import FLOAT_BITS

# Both are stored beside a checkpoint's tensors: the option of each decision, and after a weight's name its steps.
CHOSEN_BITS, STEPS = "#bits", "#steps"


@dataclass(frozen=True)
class Quantization:
    weights: list[Weight]
    decisions: list[Decision]
    in_onnx: bool  # whether onnxruntime's int8 kernels will run it, which round each layer's inputs too
    largest_int8: int
    rounds_vectors: bool  # whether biases and norms lose the digits that do not matter

    @classmethod
    def plan(cls, model: InspectedModel) -> Self:
        """A pretrained model's embeddings and head are among the weights, though pruning spares them."""
        spec, in_onnx = model.spec, model.spec.runtime == "onnx"
        weights, _ = select_weights(spec, model.dense, model.module, model.inspection, set(), [])
        if spec.minimized == "latency":
            weights = [weight for weight in weights if weight.layout.multiplies or weight.layout.embeds]
        decisions = []
        for group in form_groups(spec, weights, model.module, list(model.inspection.layouts)) if weights else ():
            members, options = [weights[index] for index in group.members], spec.bit_options
            if spec.minimized == "latency" and not any(each.layout.multiplies for each in members):
                options = options[:1]  # A look-up takes no time either way, and the file is smaller in int8.
            names = tuple(each.name for each in members)
            decisions.append(Decision(f"{group.name}#{BITS_UNIT}", FLOAT_BITS, options, BITS_UNIT, names))
        # Without such instructions, onnxruntime's sums of 8-bit products saturate, and its quantiser gives up a bit.
        largest = 64 if in_onnx and not has_int8_dot_products() else grids.largest_code(8)
        return cls(weights, decisions, in_onnx, largest, spec.minimized == "bytes")

    def bits_by_weight(self, options: Options) -> dict[str, int]:
        """Of those that are quantised."""
        pairs = zip(self.decisions, options, strict=True)
        return {name: int(bits) for each, bits in pairs if bits < FLOAT_BITS for name in each.weights}

    def measure(self, state: State) -> Options:
        return tuple(state[CHOSEN_BITS].tolist()) if CHOSEN_BITS in state else (FLOAT_BITS,) * len(self.decisions)

    def stated(self, options: Options) -> State:
        """What `measure` reads."""
        return {CHOSEN_BITS: torch.from_numpy(np.array(options, np.int64))}

    def largest_code(self, bits: int) -> int:
        return self.largest_int8 if bits == 8 else grids.largest_code(bits)

    def steps(self, matrices: Tensor, bits: int) -> Tensor:
        fit = grids.int8_steps if self.in_onnx and bits == 8 else grids.best_steps
        return fit(matrices, self.largest_code(bits))
