"""Speed in onnxruntime and bytes on disk: python -m benchmarks.quantization WORKLOADS"""

import argparse
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.jobs import ESTIMATE
from benchmarks.peers.curves import fitted
from benchmarks.quantization.served import compare_served, run_served
from benchmarks.quantization.sizes import measure_size
from benchmarks.records import RunLog, comma_separated, markdown_table
from benchmarks.speed.subjects import open_subject
from benchmarks.train import ensure_trained
from benchmarks.workloads import DEFAULT_CACHE, open_workload

_SERVED = "resnet14-fashion", "distilbert"
_ONE_POINT = {"budget": "accuracy:1pt"}
_SIZED: dict[str, dict[str, Any]] = {
    "lenet300-fashion": _ONE_POINT,
    "lenet5-fashion": _ONE_POINT,
    "resnet14-fashion": _ONE_POINT,
    "lenet300-mnist": {"budget": "accuracy:0.5pt", "rounds": 8, "epochs": 8},
    "lenet5-mnist": {"budget": "accuracy:0.5pt", "rounds": 8, "epochs": 3},
}
_JOBS: dict[str, dict[str, Any]] = {
    "estimate": {"confidence": ESTIMATE},
    "default": {},
    "quick": {"effort": "quick"},
    "rules": {"confidence": ESTIMATE, "search": "rules"},
}
_PARTS = "bytes", "onnx", "peers"


def _bytes(options: argparse.Namespace, log: RunLog) -> str:
    rows = []
    for name in (name for name in options.only if name in _SIZED):
        ensure_trained(workload := open_workload(name, options.workloads, options.cache))
        runs = {}
        for job in (job for job in options.jobs if job == "estimate" or "rounds" not in _SIZED[name]):
            measure = partial(measure_size, workload, _SIZED[name] | _JOBS[job] | {"seed": options.seed})
            run = runs[job] = log.figures(
                {"part": "bytes", "workload": name, "job": job, "seed": options.seed}, measure
            )
            figures = f"{run['compression']:.0f}x", f"{run['over_plain_int8']:.0f}x", f"{run['test_loss']:.2f}"
            rows.append([name, job, f"{run['bytes']:,}", *figures, f"{run['minutes']:.1f}", ""])
            if job == "rules" and "estimate" in runs:
                sizes = fitted({each: runs[each]["curve"] for each in ("estimate", "rules")}, allowed=1.0)
                rows[-1][-1] = f"{sizes['estimate'] / sizes['rules']:.2f}x"
    columns = ["workload", "job", "bytes", "smaller", "than plain int8", "test loss", "minutes", "the search over it"]
    return markdown_table(columns, rows)


def _served(options: argparse.Namespace, log: RunLog) -> str:
    """The jobs' files stay in the cache, so that all can be timed in turns with the peers."""
    rows = []
    for name in (name for name in options.only if name in _SERVED):
        subject, folders, minutes = open_subject(name, options.workloads, options.cache), {}, {}
        for job in (job for job in options.jobs if job != "rules"):
            folder = folders[job] = options.cache / f"served-{name}-{job}-{options.seed}"

            def run(job: str = job, folder: Path = folder, subject: Any = subject) -> dict[str, Any]:
                shutil.rmtree(folder, ignore_errors=True)
                return run_served(subject, _JOBS[job] | {"seed": options.seed}, folder)

            settings = {"part": "onnx", "workload": name, "job": job, "seed": options.seed}
            minutes[job] = f"{log.figures(settings, run)['minutes']:.0f}"
        if "peers" not in options.parts:
            continue
        settings = {"part": "peers", "workload": name, "jobs": list(folders), "seed": options.seed}
        for runner, each in log.figures(settings, partial(compare_served, subject, folders)).items():
            speedup = "{1:.2f}x ({0:.2f} to {2:.2f})".format(*each["speedup"])
            figures = f"{each['ms']:.3g}", speedup, f"{each['bytes']:,}", f"{each['test_loss']:.2f}"
            rows.append([name, runner, *figures, minutes.get(runner, "")])
    return markdown_table(["workload", "model", "ms", "speed", "bytes", "test loss", "minutes"], rows)


def main() -> None:
    names = list(dict.fromkeys([*_SIZED, *_SERVED]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", type=comma_separated(str, names), default=names)
    parser.add_argument("--parts", type=comma_separated(str, _PARTS), default=list(_PARTS))
    parser.add_argument("--jobs", type=comma_separated(str, list(_JOBS)), default=list(_JOBS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--log", type=Path, help="a file of the runs so far, which are not repeated")
    options = parser.parse_args()
    log = RunLog(options.log)
    with torch.no_grad():
        if "bytes" in options.parts:
            print(_bytes(options, log), end="\n\n")
        if {"onnx", "peers"} & set(options.parts):
            print(_served(options, log))


if __name__ == "__main__":
    main()
