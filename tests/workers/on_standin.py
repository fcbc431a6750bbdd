"""Runs jobs on the stand-in device, which changes torch for good and so gets a process of its own.

Each line of standard input is a JSON object with the arguments of `run`, and is answered by a line of JSON.
"""

import gc
import json
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.devices import standin
from evoprune.pruning.job import device_memory
from evoprune.pruning.spec.errors import EvopruneError
from evoprune.workers.launch import launch
from tests.workers.standin_checks import check_device
from tests.workers.standin_jobs import JOBS, short_plans

ROOMY = 1 << 30


def run(job, capacity_bytes=ROOMY, taken_bytes=0, **plan):
    """`taken_bytes` of the device are another program's, which the plan does not know of. `plan` limits its numbers."""
    device = standin.install(capacity_bytes)
    # A tiny model's own share would have each of its layers calibrated in a pass of its own.
    share = patch.object(device_memory, "_WORKING_SHARE", device_memory._WORKING_SHARE if "deep" in job else 4)
    with tempfile.TemporaryDirectory() as name, short_plans(**plan), share:
        torch.manual_seed(0)
        inputs, out = JOBS[job](Path(name)), Path(name, "out")
        out.mkdir()
        gc.freeze()  # Or each collection would go through all that has been imported.
        before = device.memory_allocated()
        device.reset_peak_memory_stats()
        device.allocate(taken_bytes)
        gc.disable()  # What only the collector would free counts as left behind.
        try:
            answer = {"report": launch(inputs, ["standin:0"], out, lambda _: None, time.time(), in_process=True).report}
        except EvopruneError as error:
            answer = {"error": str(error), "trace": traceback.format_exc()}
        finally:
            gc.enable()
            device.free(taken_bytes)
    peak_bytes = device.max_memory_allocated() - taken_bytes
    return answer | {"peak_bytes": peak_bytes, "left_bytes": device.memory_allocated() - before}


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.set_num_threads(1)
    standin.install(ROOMY)
    check_device()
    gc.collect()
    for line in sys.stdin:
        print(json.dumps(run(**json.loads(line))), file=answers, flush=True)
