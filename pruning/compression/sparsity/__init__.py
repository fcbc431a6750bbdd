"""Ways to prune one layer. A new method is one file, one entry in METHODS and its name in the spec."""

from evoprune.pruning.compression.sparsity.admm import Admm
from evoprune.pruning.compression.sparsity.base import Method
from evoprune.pruning.compression.sparsity.magnitude import Magnitude, WeightedMagnitude
from evoprune.pruning.compression.sparsity.sparsegpt import SparseGpt
from evoprune.pruning.compression.sparsity.wanda import Wanda

FALLBACK = "weighted magnitude"
METHODS: dict[str, type[Method]] = {
    "magnitude": Magnitude,
    "wanda": Wanda,
    "sparsegpt": SparseGpt,
    "admm": Admm,
    FALLBACK: WeightedMagnitude,
}
