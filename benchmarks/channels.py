"""Removing channels, beside Torch-Pruning: python -m benchmarks.channels WORKLOADS

Each job goes through `evoprune run`. Its result is then loaded by its own load.py, and counted, timed and scored here.
"""

import argparse
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from benchmarks.jobs import ESTIMATE, run_job
from benchmarks.peers.torch_pruning import smallest_that_hold, torch_pruned
from benchmarks.pretrained import DISTILBERT, accuracy_on
from benchmarks.train import ensure_trained
from benchmarks.workloads import DEFAULT_CACHE, open_workload

VARIANTS = {
    "default": [],
    "rules": ["--search=rules"],
    "latency": ["--minimize=latency"],
    "no-distillation": ["--distill-steps=0"],
    "rules-no-distillation": ["--search=rules", "--distill-steps=0"],
    "retrained": ["--rounds=3", "--epochs=1"],
}
PLAN = {
    "lenet5-fashion": ["default", "rules", "no-distillation", "rules-no-distillation"],
    "resnet14-fashion": list(VARIANTS),
    "distilbert": ["default"],
}
_BATCH_SIZE, _TIMING_SECONDS = 64, 5


@dataclass(frozen=True)
class Subject:
    flags: list[str]
    dense: Callable[[], nn.Module]
    batch: torch.Tensor
    accuracy: Callable[[nn.Module], float]  # on the test file, in percent
    peer: Callable[[float, bool], nn.Module]
    bisections: int


def cnn(name: str, folder: Path, cache: Path) -> Subject:
    ensure_trained(workload := open_workload(name, folder, cache))
    torch.manual_seed(0)
    train = [x for (x,), _ in islice(workload.epoch(), 32)]
    peer = partial(torch_pruned, workload.dense(), train[0][:2], roots=None, train=train)
    batch = train[0][:_BATCH_SIZE]
    return Subject(workload.flags(), workload.dense, batch, lambda m: workload.score(m, "test")["accuracy"], peer, 6)


def distilbert(folder: Path) -> Subject:
    files = {"data": "test", "train": "train", "test": "dev"}
    flags = [f"--model=hf:{DISTILBERT}", *(f"--{k}={folder}/data/sst-2/{v}.tsv" for k, v in files.items())]
    dense = partial(transformers.AutoModelForSequenceClassification.from_pretrained, DISTILBERT)
    batch = torch.randint(1000, 20000, (_BATCH_SIZE, 24))  # the mean length of these sentences
    roots = [name for name, _ in dense().named_modules() if name.endswith("ffn.lin1")]
    peer = partial(torch_pruned, dense(), {"input_ids": batch[:2]}, roots=roots, train=[])
    return Subject(flags, dense, batch, accuracy_on(folder / "data/sst-2/dev.tsv"), peer, 4)


def macs(model: nn.Module, batch: torch.Tensor) -> int:
    """Of linear layers and convolutions."""
    counts = []

    def count(layer: Any, _: Any, output: torch.Tensor) -> None:
        counts.append(output.numel() * layer.weight[0].numel())

    hooks = [each.register_forward_hook(count) for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    model(batch[:1])
    for hook in hooks:
        hook.remove()
    return sum(counts)


def speedup(dense: nn.Module, pruned: nn.Module, batch: torch.Tensor) -> float:
    ratios, started = list[float](), time.perf_counter()
    while len(ratios) < 6 or time.perf_counter() - started < _TIMING_SECONDS:
        marks = [time.perf_counter()]
        for model in (dense, pruned):
            model(batch)
            marks.append(time.perf_counter())
        ratios.append((marks[1] - marks[0]) / (marks[2] - marks[1]))
    return statistics.median(ratios[1:])


def rows(subject: Subject, variants: list[str], seed: int) -> Iterator[list[str]]:
    dense = subject.dense().eval()
    whole, before = macs(dense, subject.batch), subject.accuracy(dense)

    def cells(model: nn.Module, accuracy: float) -> list[str]:
        gains = whole / macs(model, subject.batch), speedup(dense, model, subject.batch)
        return [*(f"{gain:.2f}x" for gain in gains), f"{before - accuracy:.2f}"]

    accuracies = {}
    for variant in variants:
        with tempfile.TemporaryDirectory() as out:
            flags = [*subject.flags, "--structure=channels", "--budget=accuracy:1pt", f"--seed={seed}"]
            flags += [f"--confidence={ESTIMATE}", f"--latency-threads={torch.get_num_threads()}"]
            job = run_job([*flags, *VARIANTS[variant]], Path(out))
            model = runpy.run_path(f"{out}/load.py")["load_pruned"](subject.dense(), f"{out}/packed.safetensors").eval()
        accuracies[variant] = subject.accuracy(model)
        yield [variant, *cells(model, accuracies[variant]), f"{job.seconds / 60:.1f}"]
    if "default" in accuracies:  # The peer alone is tuned on the test file, which favours it.
        lowest = min(accuracies["default"], before)
        found = smallest_that_hold(subject.peer, lambda model: subject.accuracy(model) >= lowest, subject.bisections)
        best = min(found, key=lambda model: macs(model, subject.batch))
        yield ["Torch-Pruning", *cells(best, subject.accuracy(best)), ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", nargs="+", choices=PLAN, default=list(PLAN))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--threads", type=int, default=1, help="for timing, here and in the jobs")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print("| workload | job | fewer MACs | speed-up | test loss | minutes |\n" + "|---" * 6 + "|")
    for name in options.only:
        subject = distilbert(options.workloads) if name == "distilbert" else cnn(name, options.workloads, options.cache)
        with torch.no_grad():
            for row in rows(subject, options.variants or PLAN[name], options.seed):
                print(f"| {' | '.join([name, *row])} |", flush=True)


if __name__ == "__main__":
    main()
