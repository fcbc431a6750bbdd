"""Compression within budget on the reference workloads: python -m benchmarks.compression WORKLOADS

Each job goes through `evoprune run`. Sizes and test scores are counted again here, from the files that it wrote.
"""

import argparse
import json
import math
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from benchmarks import nets
from benchmarks.arrays import array_files
from benchmarks.workloads import DEFAULT_CACHE, WORKLOADS, weights_file

VARIANTS = {
    "default": [],
    "no-distillation": ["--distill-steps", "0"],
    "rules": ["--search", "rules"],
    "classic": ["--search", "classic"],
    "one-process": ["--workers", "1"],
}


@dataclass(frozen=True)
class Run:
    compression: float
    test_loss: float  # in points of accuracy, or percent of perplexity
    seconds: float
    packed_ratio: float  # the packed file over the bytes of the non-zero values
    rates: list[float]


def score_on(model: nn.Module, data: Path) -> dict[str, float]:
    with np.load(data) as arrays, torch.no_grad():
        x, y = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"]).flatten()
        logits = torch.cat([model.eval()(part).flatten(0, -2) for part in x.split(200)])
    accuracy = float((logits.argmax(1) == y).double().mean())
    return {"accuracy": accuracy, "perplexity": math.exp(nn.functional.cross_entropy(logits, y))}


def run_once(workloads: Path, cache: Path, name: str, flags: list[str]) -> Run:
    workload, weights = WORKLOADS[name], weights_file(workloads, name)
    files = array_files(workloads, cache, workload.data)
    job = {"model": f"{nets.__file__}:{workload.callable}", "weights": weights, "budget": workload.budget}
    job |= {"data": files["valid"], "train": files["train"], "test": files["test"]}
    with tempfile.TemporaryDirectory() as out:
        arguments = [f"--{field}={value}" for field, value in (job | {"out": out}).items()]
        started = time.perf_counter()
        command = [sys.executable, "-m", "evoprune", "run", "--json", *arguments, *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - started
        if done.returncode:
            raise SystemExit(f"{name} ended with exit code {done.returncode}:\n{done.stderr}")
        packed = Path(out) / "packed.safetensors"
        pruned = runpy.run_path(f"{out}/load.py")["load_pruned"](getattr(nets, workload.callable)(), packed)
        packed_bytes = packed.stat().st_size
    dense = getattr(nets, workload.callable)()
    dense.load_state_dict(load_file(weights))
    before, after = score_on(dense, files["test"]), score_on(pruned, files["test"])
    lost = before["accuracy"] - after["accuracy"]
    if workload.budget.startswith("perplexity"):
        lost = after["perplexity"] / before["perplexity"] - 1
    nonzero = sum(int(parameter.count_nonzero()) for parameter in pruned.parameters())
    parameters = sum(parameter.numel() for parameter in pruned.parameters())
    rates = [group["rate"] for group in json.loads(done.stdout)["groups"]]
    return Run(parameters / nonzero, 100 * lost, seconds, packed_bytes / (4 * nonzero), rates)


def spread(values: list[float], form: str) -> str:
    """The median, and the range where there are several."""
    median = form.format(statistics.median(values))
    return median if len(values) == 1 else f"{median} ({form.format(min(values))} to {form.format(max(values))})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["default", "classic"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="where the array files are kept")
    options = parser.parse_args()
    print("| workload | budget | variant | compression | test loss | seconds | packed / values |\n" + "|---" * 7 + "|")
    for name in options.only:
        runs = {}
        for variant in options.variants:
            flags = [[*VARIANTS[variant], f"--seed={seed}"] for seed in options.seeds]
            runs[variant] = [run_once(options.workloads, options.cache, name, each) for each in flags]
            forms = {"compression": "{:.1f}x", "test_loss": "{:.2f}", "seconds": "{:.0f}", "packed_ratio": "{:.2f}"}
            cells = [spread([getattr(run, field) for run in runs[variant]], form) for field, form in forms.items()]
            print(f"| {' | '.join([name, WORKLOADS[name].budget, variant, *cells])} |", flush=True)
        if runs.keys() >= {"default", "one-process"}:
            same = [run.rates for run in runs["default"]] == [run.rates for run in runs["one-process"]]
            print(f"{name}: one process gave {'the same' if same else 'OTHER'} rates", file=sys.stderr)


if __name__ == "__main__":
    main()
