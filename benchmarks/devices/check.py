"""make gpu-check: the CUDA tests, and a job on a generated transformer of a billion parameters, in ten minutes.

It needs no network and no data. Without a GPU it runs a small version on CPU processes.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.devices.generated import Transformer, model_bytes
from benchmarks.records import markdown_table
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.spec.errors import EvopruneError
from evoprune.pruning.spec.job import JobSpec
from evoprune.service.cli.progress import show_progress
from evoprune.workers.devices import CPU, local_devices
from evoprune.workers.launch import launch

_LARGE = Transformer(blocks=24, width=1792, vocabulary=32_000, window=512, dtype=torch.bfloat16)
_SMALL = Transformer(blocks=4, width=128, vocabulary=512, window=64)
_TESTS = Path(__file__).parents[2] / "tests" / "workers"
_TEST_SECONDS, _JOB_LIMIT = 210, "5m"  # The rest of the ten minutes is for generating the model, and for overruns.


def tests_pass(file: str) -> bool:
    # The checkout's own evoprune/ lacks the folders that an install maps into it, so it must not come first.
    command = [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-o", "pythonpath="]
    try:
        return subprocess.run([*command, str(_TESTS / file)], timeout=_TEST_SECONDS, check=False).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"\nThe tests were stopped after {_TEST_SECONDS} seconds.")
        return False


def job_figures(model: Transformer, devices: list[str]) -> str:
    with tempfile.TemporaryDirectory() as name, show_progress() as show:
        files, out = model.write(Path(name), rows=256), Path(name, "out")
        out.mkdir()
        spec = JobSpec(**files, target="50%", time_limit=_JOB_LIMIT)
        return described(launch(Inputs(spec), devices, out, show, time.time()).report, model_bytes(files))


def described(report: dict[str, Any], size_bytes: int) -> str:
    usage, devices = report["usage"], [f"{name} #{index}" for index, name in enumerate(report["devices"])]
    rows = [
        [phase, f"{each['seconds']:.1f}", *(f"{share:.0%}" for share in each["busy"])]
        for phase, each in usage["phases"].items()
    ]
    lines = [
        f"{report['size']['dense']['parameters']:,} parameters in {size_bytes / 1e6:,.0f} MB, "
        f"pruned to {report['size']['compression']:.2f}x fewer in {report['seconds']:.0f} seconds.\n",
        markdown_table(["phase", "seconds", *(f"{each} busy" for each in devices)], rows) + "\n",
    ]
    for device, peak_bytes in zip(devices, usage["peak_device_bytes"], strict=True):
        if peak_bytes is not None:
            lines.append(
                f"Peak memory on {device}: {peak_bytes / 1e6:,.0f} MB, {peak_bytes / size_bytes:.2f}x the model. "
                f"The plan expected {report['plan']['expected_peak_bytes'] / 1e6:,.0f} MB."
            )
    kilobytes = max(resource.getrusage(each).ru_maxrss for each in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return "\n".join([*lines, f"Peak memory of any process on the host: {kilobytes / 1e3:,.0f} MB."])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    started, devices = time.time(), local_devices()
    has_gpu = devices[0] != CPU
    devices = devices if has_gpu else 2 * [CPU]
    what = ", ".join(map(torch.cuda.get_device_name, devices)) if has_gpu else ""
    print(f"On {what}." if has_gpu else "No GPU can be used, so this is a small version on two CPU processes.")
    try:
        print(job_figures(_LARGE if has_gpu else _SMALL, devices), flush=True)
        has_run = True
    except EvopruneError as error:
        print(f"The job failed: {error}", flush=True)
        has_run = False
    have_passed = tests_pass("test_cuda.py" if has_gpu else "test_distributed.py")
    outcome = "Passed" if has_run and have_passed else "FAILED"
    print(f"{outcome} in {time.time() - started:.0f} seconds.{'' if has_gpu else ' Nothing ran on a GPU.'}")
    sys.exit(0 if has_run and have_passed else 1)


if __name__ == "__main__":
    main()
