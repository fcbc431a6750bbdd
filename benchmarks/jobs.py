"""Running one job through `evoprune run`, and counting and scoring what it wrote."""

import json
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from torch import nn

from benchmarks.workloads import Workload, lost
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.runtime.events import Event
from evoprune.pruning.spec.job import JobSpec
from evoprune.workers.launch import launch

ESTIMATE = 0.5  # Peers and papers report the plain estimate of the loss, so jobs beside them ask for this confidence.


@dataclass(frozen=True)
class Run:
    compression: float
    test_loss: float  # in the budget's unit
    seconds: float
    report: dict[str, Any]


@dataclass(frozen=True)
class Job:
    report: dict[str, Any]
    seconds: float
    peak_bytes: int  # the most resident memory of any one of its processes


def run_job(flags: list[str], out: Path, python: str = sys.executable) -> Job:
    started, peak_bytes = time.perf_counter(), 0
    # Without -P, another checkout's interpreter would import the evoprune of the working directory.
    command = [python, "-P", "-m", "evoprune", "run", *flags, f"--out={out}"]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError):  # A process may end at any moment.
                for each in (parent := psutil.Process(process.pid), *parent.children(recursive=True)):
                    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{each.pid}/status").read_text())
                    peak_bytes = max(peak_bytes, 1024 * int(peak[1]) if peak else 0)
            time.sleep(0.25)
    if process.returncode:
        raise SystemExit(f"The job ended with exit code {process.returncode}.")
    return Job(json.loads((out / "report.json").read_text()), time.perf_counter() - started, peak_bytes)


def run_in_process(spec: JobSpec, out: Path, processes: int = 2) -> dict[str, Any]:
    """With this process as the job's parent, so that a benchmark can look at its checkpoints. Returns the report."""
    started = time.time()

    def show(event: Event) -> None:
        if event.kind in ("phase", "round", "rung", "warning"):
            print(f"{time.time() - started:5.0f} s  {event.message}", file=sys.stderr, flush=True)

    return launch(Inputs(spec), ["cpu"] * processes, out, show, started).report


def run_once(workload: Workload, budget: str, flags: list[str], python: str = sys.executable) -> Run:
    with tempfile.TemporaryDirectory() as out:
        job = run_job([*workload.flags(), f"--budget={budget}", *flags], Path(out), python)
        pruned = runpy.run_path(f"{out}/load.py")["load_pruned"](workload.build(), f"{out}/packed.safetensors")
    test_loss = lost(budget, workload.score(workload.dense(), "test"), workload.score(pruned, "test"))
    return Run(compression(pruned), test_loss, job.seconds, job.report)


def nonzero(model: nn.Module) -> int:
    return sum(int(parameter.count_nonzero()) for parameter in model.parameters())


def compression(model: nn.Module) -> float:
    return sum(parameter.numel() for parameter in model.parameters()) / nonzero(model)


def spread(values: list[float], form: str) -> str:
    """The median, and the range where there are several."""
    median = form.format(statistics.median(values))
    return median if len(values) == 1 else f"{median} ({form.format(min(values))} to {form.format(max(values))})"
