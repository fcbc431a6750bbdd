"""Running a job on a machine's devices."""

import tempfile
from pathlib import Path

from pruning.evaluation.pool import InProcessPool
from pruning.events import Listener
from pruning.job.inputs import Inputs
from pruning.job.pipeline import Finished, run_job
from workers.devices import CPU, core_count
from workers.processes import ProcessPool


def launch(
    inputs: Inputs, devices: list[str], folder: Path, emit: Listener, started: float, in_process: bool = False
) -> Finished:
    """Run the job with one member process per device, or in this process on the first. Artifacts go to `folder`."""
    cores = min(len(devices), core_count()) if devices[0] == CPU else core_count()
    with tempfile.TemporaryDirectory(prefix="evoprune-", ignore_cleanup_errors=True) as scratch:
        if in_process:
            return run_job(inputs, InProcessPool(devices[0], Path(scratch)), folder, emit, started, cores)
        with ProcessPool(devices, Path(scratch)) as pool:
            return run_job(inputs, pool, folder, emit, started, cores)
