"""What a compressed model costs, from the shapes that it is left with.

Costs do not add across kinds of compression: half the width at half the density is a quarter. So each kind states the
share that it leaves of every layer, the shares are multiplied, and only then priced.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import entr

from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.spec.quantities import FLOAT_BITS
from evoprune.pruning.tasks.scores import Array

# The columns of what remains. A kind of pruning states the first three, as shares. The last is a number of bits.
FIRST_AXIS, SECOND_AXIS, VALUES, BITS = range(4)
# With these, the estimate is within about a tenth of the packed files of benchmarks/quantization.
_POSITION_SHARE = 0.9  # of the entropy of random positions: rows and columns that are empty cost nothing
_SAVED_BITS, _SAVED_BITS_WITH_ZEROS = 0.9, 0.4  # of each code, since large ones are rare
_FLOAT_SHARE = 0.85  # of a float's bytes, since its exponent is no surprise
_FILE_BYTES, _TENSOR_BYTES, _LAYER_BYTES, _ROW_BITS = 150, 6, 30, 3


class CostModel(Protocol):
    def __call__(self, remaining: Array) -> float:
        """`remaining` is [layers, 3] or [layers, 4]."""


@dataclass(frozen=True)
class CountedCost:
    """In weights or multiply-adds. Zeros count as free."""

    dense: Array  # [layers]

    @classmethod
    def of(cls, weights: list[Weight], minimized: str) -> "CountedCost":
        return cls(np.array([weight.size if minimized == "weights" else weight.macs for weight in weights], float))

    def __call__(self, remaining: Array) -> float:
        return float(remaining[:, :BITS].prod(1) @ self.dense)


@dataclass(frozen=True)
class CodedSize:
    """About what the packed file takes. It steers the search; checkpoints are judged by their real files."""

    sizes: Array  # this and the next two: [layers]
    rows: Array
    float_bits: Array
    other_bytes: float
    dense_bytes: float  # of the model as an ordinary safetensors file

    @classmethod
    def of(cls, weights: list[Weight], dense: DenseModel, short_vectors: bool) -> "CodedSize":
        tensors = {names[0]: dense.state[names[0]] for names in dense.tied}
        others = [tensors[name] for name in tensors.keys() - {weight.name for weight in weights}]
        other_bytes = sum(e.numel() if short_vectors and e.dim() == 1 else _FLOAT_SHARE * e.nbytes for e in others)
        return cls(
            np.array([weight.size for weight in weights], float),
            np.array([weight.size / weight.inputs for weight in weights]),
            np.array([8 * _FLOAT_SHARE * tensors[weight.name].element_size() for weight in weights]),
            round(other_bytes) + _FILE_BYTES + _TENSOR_BYTES * len(tensors) + _LAYER_BYTES * len(weights),
            _FILE_BYTES + sum(len(name) + 60 + tensor.nbytes for name, tensor in tensors.items()),
        )

    def __call__(self, remaining: Array) -> float:
        density, bits = np.minimum(remaining[:, VALUES], 1), remaining[:, BITS]
        is_float = bits >= FLOAT_BITS
        positions = _POSITION_SHARE * (entr(density) + entr(1 - density)) / np.log(2)
        as_gaps = positions + density * np.where(is_float, self.float_bits, bits - _SAVED_BITS)
        as_values = np.where(is_float, self.float_bits, bits - _SAVED_BITS_WITH_ZEROS) * density**0.4
        cells = self.sizes * remaining[:, :VALUES].prod(1)
        rows = np.minimum(self.rows * remaining[:, FIRST_AXIS], cells * density)
        return self.other_bytes + float(cells @ np.minimum(as_gaps, as_values) + _ROW_BITS * rows.sum()) / 8
