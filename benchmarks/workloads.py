"""The reference workloads."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_CACHE = Path.home() / ".cache" / "evoprune-benchmarks"


@dataclass(frozen=True)
class Workload:
    callable: str  # in nets.py
    data: str
    budget: str
    epochs: int  # this and the next two: how the dense model was trained
    batch_size: int
    peak_rate: float


WORKLOADS = {
    "lenet300-fashion": Workload("lenet300", "fashion", "accuracy:1pt", 20, 128, 2e-3),
    "lenet5-fashion": Workload("lenet5", "fashion", "accuracy:1pt", 6, 128, 2e-3),
    "resnet14-fashion": Workload("resnet14", "fashion", "accuracy:1pt", 5, 128, 5e-3),
    "wordlstm-captions": Workload("WordLSTM", "captions", "perplexity:5%", 3, 16, 6e-3),
}


def weights_file(workloads: Path, name: str) -> Path:
    return workloads / "models" / f"{name}.safetensors"
