"""A job's peak memory on the stand-in device, which is installed in this process for good."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.devices import standin
from benchmarks.devices.generated import Transformer, model_bytes
from evoprune.pruning.job import planning, preparation
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.runtime import timing
from evoprune.pruning.runtime.plan import Plan
from evoprune.pruning.spec.job import JobSpec
from evoprune.workers.launch import launch

# The planner gives a GPU 100 times a core's work. These cut the repetitions, and none of the sizes.
_MOST = {
    "admm_steps": 4,
    "survey_size": 8,
    "recovery_rounds": 2,
    "spare_rounds": 1,
    "finalists": 2,
    "recovery_steps": 10,
    "most_recovery_steps": 10,
    "max_checkpoints": 2,
}


@contextmanager
def short_plans(**most: int) -> Iterator[None]:
    """For jobs in this process. `most` limits further numbers of the plan."""

    def make_plan(*arguments: Any) -> Plan:
        plan = planning.make_plan(*arguments)
        limited: dict[str, Any] = {name: min(getattr(plan, name), each) for name, each in (_MOST | most).items()}
        return replace(plan, **limited)

    with patch.object(preparation, "make_plan", make_plan), patch.object(timing, "_MOST_TURNS", 5):
        yield


def peak_of(model: Transformer, capacity: float, **options: Any) -> dict[str, Any]:
    """The device's `capacity` and the figures are in multiples of the model's bytes."""
    with tempfile.TemporaryDirectory() as name, short_plans():
        files, out = model.write(Path(name), rows=32), Path(name, "out")
        device = standin.install(int(capacity * model_bytes(files)))
        device.reset_peak_memory_stats()
        spec = JobSpec(**files | {"search": "rules", "groups": "role", "distill_steps": 0} | options)
        out.mkdir()
        report = launch(Inputs(spec), ["standin:0"], out, lambda _: None, time.time(), in_process=True).report
        return {
            "peak": device.max_memory_allocated() / model_bytes(files),
            "expected": report["plan"]["expected_peak_bytes"] / model_bytes(files),
            "resident_models": report["plan"]["resident_models"],
            "ran_out": any("Memory ran out" in each for each in report["warnings"]),
        }
