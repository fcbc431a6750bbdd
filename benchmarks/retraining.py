"""Rounds of retraining against iterative global magnitude pruning: python -m benchmarks.retraining WORKLOADS"""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.jobs import ESTIMATE, Run, compression, run_once, spread
from benchmarks.train import ensure_trained, fit
from benchmarks.workloads import DEFAULT_CACHE, Workload, lost, open_workload

JOBS = {  # budget, rounds, epochs
    "lenet300-mnist": ("accuracy:0.5pt", 8, 8),
    "lenet5-mnist": ("accuracy:0.5pt", 8, 3),
    "wordlstm-captions": ("accuracy:0.5pt", 4, 1),
    "luong": ("bleu:1pt", 3, 1),
    "rnnsearch": ("bleu:1pt", 3, 1),
}


@dataclass(frozen=True)
class Baseline:
    test_loss: float  # with as many weights as the job kept
    compression: float  # of its smallest round that held the budget on the valid file


def iterative_magnitude(workload: Workload, budget: str, run: Run, epochs: int, seed: int) -> Baseline:
    """Prune by one threshold and retrain, by equal factors down to the job's count, for at least the job's epochs."""
    torch.manual_seed(seed)
    model, rounds = workload.dense(), math.ceil(run.report["epochs_trained"] / epochs)
    valid, test = (workload.score(model, split) for split in ("valid", "test"))
    weights = [parameter.data for parameter in model.parameters() if parameter.dim() > 1]
    size, kept, within_budget = sum(map(torch.numel, weights)), run.report["size"]["prunable"]["nonzero"], 1.0
    masks: list[Tensor] = []

    def apply_masks() -> None:
        for weight, mask in zip(weights, masks, strict=True):
            weight.mul_(mask)

    for number in range(1, rounds + 1):
        keep = round(size * (kept / size) ** (number / rounds))
        threshold = torch.cat([weight.abs().flatten() for weight in weights]).kthvalue(size - keep + 1).values
        masks[:] = [(weight.abs() >= threshold).float() for weight in weights]
        apply_masks()
        fit(model, workload, epochs, apply_masks)
        if lost(budget, valid, workload.score(model, "valid")) <= float(budget.partition(":")[2].removesuffix("pt")):
            within_budget = compression(model)
    return Baseline(lost(budget, test, workload.score(model, "test")), within_budget)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="where array files and models are kept")
    options = parser.parse_args()
    columns = ["workload", "budget", "rounds x epochs", "all epochs", "compression", "test loss", "seconds"]
    columns += ["magnitude: test loss at that size", "magnitude: compression within budget"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in options.only:
        ensure_trained(workload := open_workload(name, options.workloads, options.cache))
        (budget, rounds, epochs), rows = JOBS[name], []
        for seed in options.seeds:
            flags = [f"--rounds={rounds}", f"--epochs={epochs}", f"--seed={seed}", f"--confidence={ESTIMATE}"]
            run = run_once(workload, budget, flags)
            baseline = iterative_magnitude(workload, budget, run, epochs, seed)
            ours = run.report["epochs_trained"], run.compression, run.test_loss, run.seconds
            rows.append([*ours, baseline.test_loss, baseline.compression])
        forms = "{:g}", "{:.1f}x", "{:.2f}", "{:.0f}", "{:.2f}", "{:.1f}x"
        cells = [spread(list(values), form) for values, form in zip(zip(*rows, strict=True), forms, strict=True)]
        print(f"| {' | '.join([name, budget, f'{rounds} x {epochs}', *cells])} |", flush=True)


if __name__ == "__main__":
    main()
