"""Ways to prune one layer. A new method is one file, one entry in METHODS and its name in the spec."""

from pruning.methods.admm import Admm
from pruning.methods.base import Method
from pruning.methods.magnitude import Magnitude, WeightedMagnitude
from pruning.methods.sparsegpt import SparseGpt
from pruning.methods.wanda import Wanda

FALLBACK = "weighted magnitude"
METHODS: dict[str, type[Method]] = {
    "magnitude": Magnitude,
    "wanda": Wanda,
    "sparsegpt": SparseGpt,
    "admm": Admm,
    FALLBACK: WeightedMagnitude,
}
