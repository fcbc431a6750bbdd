"""Memory on a device, two processes against one, and ten times the depth: python -m benchmarks.devices [WORKLOADS]"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.devices.generated import Transformer
from benchmarks.devices.memory import peak_of
from benchmarks.devices.sharing import timed_job
from benchmarks.jobs import run_job
from benchmarks.records import Record, RunLog, comma_separated, markdown_table
from benchmarks.speed.subjects import open_subject
from benchmarks.workloads import DEFAULT_CACHE
from evoprune.pruning.spec.job import JobSpec

_PARTS = "sharing", "depth", "memory"  # The last changes torch for good.
_HALF, _NARROWING = {"target": "50%"}, {"structure": "blocks,channels", "budget": "accuracy:1pt"}
# By name: the dtype, the device's memory over the model's bytes, and the job.
_MEMORY: dict[str, tuple[torch.dtype, float, dict[str, Any]]] = {
    "weights, float32": (torch.float32, 8, _HALF),
    "weights, bfloat16": (torch.bfloat16, 8, _HALF),
    "blocks and channels, bfloat16": (torch.bfloat16, 8, {"structure": "blocks,channels", "target": "30%"}),
    "weights and bits, bfloat16": (torch.bfloat16, 8, {"minimize": "bytes", "target": "3x"}),
    "weights, bfloat16, on a small device": (torch.bfloat16, 2.5, _HALF),
    "the same, on a smaller one": (torch.bfloat16, 1.3, _HALF),
    "weights, bfloat16, distilled": (torch.bfloat16, 4, _HALF | {"distill_steps": 40}),
}
# By name: the workload, and the job.
_SHARING: dict[str, tuple[str, dict[str, Any]]] = {
    "lenet5, blocks and channels": ("lenet5-fashion", _NARROWING),
    "resnet14, the same at effort quick": ("resnet14-fashion", _NARROWING | {"effort": "quick"}),
    "resnet14, retrained": ("resnet14-fashion", {"target": "10x", "epochs": 1, "rounds": 2}),
}


def _at_depth(blocks: int) -> Record:
    with tempfile.TemporaryDirectory() as name:
        files = Transformer(blocks, width=256, vocabulary=512, window=64).write(Path(name), rows=256)
        flags = [f"--{field}={value}" for field, value in (files | _HALF).items()]
        job = run_job(flags, Path(name, "out"))
    return {"seconds": job.seconds, "peak_bytes": job.peak_bytes}


def _depth(log: RunLog) -> str:
    low, high = (log.figures({"blocks": blocks}, partial(_at_depth, blocks)) for blocks in (3, 30))
    rows = [
        [name, *(f"{each[key] / unit:,.0f}" for each in (low, high)), f"{high[key] / low[key]:.1f}x"]
        for name, key, unit in (("seconds", "seconds", 1), ("peak MB of a process", "peak_bytes", 1e6))
    ]
    return markdown_table(["", "3 blocks", "30 blocks", "ratio"], rows)


def _memory(log: RunLog) -> str:
    rows = []
    for name, (dtype, capacity, job) in _MEMORY.items():
        model = Transformer(24, width=128, vocabulary=256, window=32, dtype=dtype)
        found = log.figures({"memory": name}, partial(peak_of, model, capacity, **job))
        figures = (f"{each:.2f}x" for each in (capacity, found["expected"], found["peak"]))
        rows.append([name, *figures, str(found["resident_models"])])
    return markdown_table(["job", "the device has", "expected", "peak", "models on the device"], rows)


def _sharing(log: RunLog, workloads: Path, cache: Path) -> str:
    rows = []
    for name, (workload, job) in _SHARING.items():
        spec = JobSpec(**open_subject(workload, workloads, cache).fields | job)
        one, two = (log.figures({"job": name, "processes": n}, partial(timed_job, spec, n)) for n in (1, 2))
        times = f"{one['seconds']:.0f}", f"{two['seconds']:.0f}", f"{one['seconds'] / two['seconds']:.2f}x"
        answer = "the same" if one["test"] == two["test"] else "differs"
        rows.append([name, *times, f"{one['outside']:.0%}", f"{two['outside']:.0%}", answer])
    return markdown_table(["job", "seconds on one", "on two", "ratio", "outside, on one", "on two", "answer"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, nargs="?", help="needed for sharing")
    parser.add_argument("--parts", type=comma_separated(str, _PARTS), default=list(_PARTS))
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--log", type=Path, help="a file of the runs so far, which are not repeated")
    options = parser.parse_args()
    if "sharing" in options.parts and not options.workloads:
        parser.error("sharing needs the workloads folder. Give it, or --parts depth,memory.")
    log = RunLog(options.log)
    parts = {"sharing": partial(_sharing, log, options.workloads, options.cache)}
    parts |= {"depth": partial(_depth, log), "memory": partial(_memory, log)}
    for name in (name for name in _PARTS if name in options.parts):
        print(parts[name](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
