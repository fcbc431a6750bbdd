"""Running one job through `evoprune run`, and counting and scoring what it wrote."""

import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from benchmarks.workloads import Workload, lost


@dataclass(frozen=True)
class Run:
    compression: float
    test_loss: float  # in the budget's unit
    seconds: float
    packed_ratio: float  # the packed file over the bytes of the non-zero values
    report: dict[str, Any]


def run_once(workload: Workload, budget: str, flags: list[str]) -> Run:
    with tempfile.TemporaryDirectory() as out:
        arguments = [*workload.flags(), f"--budget={budget}", f"--out={out}", *flags]
        started = time.perf_counter()
        command = [sys.executable, "-m", "evoprune", "run", "--json", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - started
        if done.returncode:
            raise SystemExit(f"{workload.name} ended with exit code {done.returncode}:\n{done.stderr}")
        packed = Path(out) / "packed.safetensors"
        pruned = runpy.run_path(f"{out}/load.py")["load_pruned"](workload.build(), packed)
        packed_bytes = packed.stat().st_size
    test_loss = lost(budget, workload.score(workload.dense(), "test"), workload.score(pruned, "test"))
    return Run(compression(pruned), test_loss, seconds, packed_bytes / (4 * nonzero(pruned)), json.loads(done.stdout))


def nonzero(model: nn.Module) -> int:
    return sum(int(parameter.count_nonzero()) for parameter in model.parameters())


def compression(model: nn.Module) -> float:
    return sum(parameter.numel() for parameter in model.parameters()) / nonzero(model)


def spread(values: list[float], form: str) -> str:
    """The median, and the range where there are several."""
    median = form.format(statistics.median(values))
    return median if len(values) == 1 else f"{median} ({form.format(min(values))} to {form.format(max(values))})"
