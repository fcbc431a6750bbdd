"""Train the dense models that a workloads folder lacks, into the cache: python -m benchmarks.train WORKLOADS"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from benchmarks.workloads import DEFAULT_CACHE, RECIPES, Workload, open_workload


def fit(model: nn.Module, workload: Workload, epochs: int, after_step: Callable[[], None] = lambda: None) -> None:
    """Train on the labels by the workload's recipe."""
    optimizer = torch.optim.AdamW(model.train().parameters(), weight_decay=0.05, fused=True)
    steps = epochs * sum(1 for _ in workload.epoch())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, workload.recipe.peak_rate, total_steps=steps)
    for _ in range(epochs):
        for inputs, y in workload.epoch():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(*inputs).flatten(0, -2), y.flatten()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            after_step()


def ensure_trained(workload: Workload) -> None:
    if not workload.weights.exists():
        torch.manual_seed(0)
        model = workload.build()
        fit(model, workload, workload.recipe.epochs)
        save_file(model.state_dict(), workload.weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="where array files and models are kept")
    options = parser.parse_args()
    for name in options.only:
        ensure_trained(workload := open_workload(name, options.workloads, options.cache))
        print(workload.weights, workload.score(workload.dense(), "test"), flush=True)


if __name__ == "__main__":
    main()
