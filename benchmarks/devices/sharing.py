"""Whole jobs on one process and on two, and how much of their time is spent on the work itself."""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.jobs import run_in_process
from evoprune.pruning.compression import member
from evoprune.pruning.compression.blocks.compressor import BlockPruning
from evoprune.pruning.compression.channels.compressor import ChannelPruning
from evoprune.pruning.compression.quantization.quantizer import Quantizer
from evoprune.pruning.compression.sparsity.layers import LayerPruner
from evoprune.pruning.models import outputs
from evoprune.pruning.runtime import teams
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.usage import Usage
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.training import student
from evoprune.workers.processes import ProcessPool

# Forward passes, calibration (passes too), refits and training.
_WORK = (
    (outputs, "_call"),
    (member, "_calibrate"),
    (LayerPruner, "prune"),
    (ChannelPruning, "apply"),
    (BlockPruning, "apply"),
    (Quantizer, "_rounded"),
    (student, "train"),
)
_EXCHANGES = (teams._Group, "largest"), (teams._Group, "sum_gradients")  # within training, and not counted as work


class _Stopwatch:
    """Of a member's process. Calls within a timed call do not count again."""

    def __init__(self) -> None:
        self.seconds, self._is_running = 0.0, False

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._is_running:
                return function(*args, **kwargs)
            self._is_running, started = True, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self._is_running, self.seconds = False, self.seconds + time.perf_counter() - started

        return run


_WORKING, _EXCHANGING = _Stopwatch(), _Stopwatch()


def timed_job(spec: JobSpec, processes: int) -> dict[str, Any]:
    """From the start of its processes to its report. `outside` is the share of their time that is not that work."""
    load, figures, worked = ProcessPool.load, Usage.figures, []

    def load_and_time(pool: ProcessPool[Any], *arguments: Any) -> None:
        load(pool, *arguments)
        pool.run_on_all(_start_timing)

    def figures_and_times(usage: Usage) -> dict[str, Any]:
        worked.extend(usage._pool.run_on_all(_worked_seconds))
        return figures(usage)

    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(ProcessPool, "load", load_and_time),
        patch.object(Usage, "figures", figures_and_times),
    ):
        report = run_in_process(spec, Path(out), processes)
    print(report["usage"], file=sys.stderr)
    return {
        "seconds": report["seconds"],
        "outside": 1 - sum(worked) / (processes * report["seconds"]),
        "trained_in_teams": report["usage"]["trained_in_teams"],
        "compression": report["size"]["compression"],
        "test": report["metrics"]["test"]["pruned"],
    }


def _start_timing(_: Replica) -> None:
    for stopwatch, places in ((_WORKING, _WORK), (_EXCHANGING, _EXCHANGES)):
        for owner, name in places:
            setattr(owner, name, stopwatch.around(getattr(owner, name)))


def _worked_seconds(_: Replica) -> float:
    return _WORKING.seconds - _EXCHANGING.seconds
