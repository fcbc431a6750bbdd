"""Compression within budget, with no retraining: python -m benchmarks.compression WORKLOADS"""

import argparse
import sys
from pathlib import Path

from benchmarks.jobs import run_once, spread
from benchmarks.train import ensure_trained
from benchmarks.workloads import DEFAULT_CACHE, open_workload

BUDGETS = {
    "lenet300-fashion": "accuracy:1pt",
    "lenet5-fashion": "accuracy:1pt",
    "resnet14-fashion": "accuracy:1pt",
    "wordlstm-captions": "perplexity:5%",
}
VARIANTS = {
    "default": [],
    "no-distillation": ["--distill-steps", "0"],
    "rules": ["--search", "rules"],
    "classic": ["--search", "classic"],
    "one-process": ["--workers", "1"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["default", "classic"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="where array files and models are kept")
    options = parser.parse_args()
    print("| workload | budget | variant | compression | test loss | seconds | packed / values |\n" + "|---" * 7 + "|")
    for name in options.only:
        workload, runs = open_workload(name, options.workloads, options.cache), {}
        ensure_trained(workload)
        for variant in options.variants:
            flags = [[*VARIANTS[variant], f"--seed={seed}"] for seed in options.seeds]
            runs[variant] = [run_once(workload, BUDGETS[name], each) for each in flags]
            forms = {"compression": "{:.1f}x", "test_loss": "{:.2f}", "seconds": "{:.0f}", "packed_ratio": "{:.2f}"}
            cells = [spread([getattr(run, field) for run in runs[variant]], form) for field, form in forms.items()]
            print(f"| {' | '.join([name, BUDGETS[name], variant, *cells])} |", flush=True)
        if runs.keys() >= {"default", "one-process"}:
            both, alone = ([run.report["groups"] for run in runs[each]] for each in ("default", "one-process"))
            print(f"{name}: one process gave {'the same' if both == alone else 'OTHER'} rates", file=sys.stderr)


if __name__ == "__main__":
    main()
