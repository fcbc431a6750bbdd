"""Ours and the peers side by side: python -m benchmarks.peers WORKLOADS [--quick]"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.peers.magnitude import classic_at_equal_loss, fixed_rules
from benchmarks.peers.optimisers import compare_searches
from benchmarks.peers.page import write_page
from benchmarks.peers.scaling import SIZES, scaled_job
from benchmarks.peers.session import Trial
from benchmarks.peers.speed import search_speed, timed_job
from benchmarks.train import ensure_trained
from benchmarks.workloads import BUDGETS, DEFAULT_CACHE, open_workload

_PROCESSES = 2
_MEMBERS, _GENERATIONS, _QUICK_GENERATIONS = 8, 100, 10  # of classic
_QUICK_WORKLOADS = ["lenet300-fashion", "lenet5-fashion", "resnet14-fashion"]


class _Measured:
    """Each figure is written down as it comes, so that a run that was cut off can go on."""

    def __init__(self, path: Path, resume: bool) -> None:
        self._path, self._known = path, json.loads(path.read_text()) if resume and path.exists() else {}

    def __call__(self, name: str, measure: Callable[..., Any], *arguments: Any) -> Any:
        if name not in self._known:
            self._known[name] = measure(*arguments)
            self._path.write_text(json.dumps(self._known))
            print(f"Measured {name}", file=sys.stderr, flush=True)
        return self._known[name]


def _classic(trial: Trial, generations: int) -> dict[str, Any]:
    """Its time is that of all generations, at the pace of those that were run."""
    job = timed_job(trial, _PROCESSES, search="classic", population=_MEMBERS, generations=generations)
    return job | {"seconds": job["seconds"] + (_GENERATIONS - generations) * job["generation_seconds"]}


def _workload(trials: list[Trial], classic_seeds: int, generations: int, measured: _Measured) -> dict[str, Any]:
    def once(label: str, measure: Callable[..., Any], trial: Trial, *arguments: Any) -> Any:
        return measured(f"{label} on {trial.workload.name}, seed {trial.seed}", measure, trial, *arguments)

    jobs = [once("the default job", timed_job, each, _PROCESSES) for each in trials]
    label = f"classic for {generations} generations"
    classic = [(each, once(label, _classic, each, generations)) for each in trials[:classic_seeds]]
    return {
        "jobs": jobs,
        "classic": [job for _, job in classic],
        "classic at equal loss": [once(f"{label}, scaled", classic_at_equal_loss, t, j["rates"]) for t, j in classic],
        "searches": [
            once("the searches", compare_searches, each, _PROCESSES, job["compression"])
            for each, job in zip(trials, jobs, strict=True)
        ],
        "fixed": once("the fixed rules", fixed_rules, trials[0], _PROCESSES),
        "speed": [[once(f"the search on {n} processes", search_speed, each, n) for n in (1, 2)] for each in trials],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--quick", action="store_true", help="one seed, no LSTM, and a tenth of classic's generations")
    parser.add_argument("--only", nargs="+", choices=BUDGETS)
    parser.add_argument("--seeds", type=int, choices=(1, 2, 3), default=3, help="how many")
    parser.add_argument("--classic-seeds", type=int, choices=(1, 2, 3), default=3, help="it takes the longest")
    parser.add_argument("--page", type=Path, help="default: docs/benchmarks.md, or for a part of it build/peers.md")
    parser.add_argument("--resume", action="store_true", help="keep what the last run measured")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="where array files and models are kept")
    options = parser.parse_args()
    page = options.page or Path("build/peers.md" if options.quick or options.only else "docs/benchmarks.md")
    for folder in (page.parent, options.cache):
        folder.mkdir(parents=True, exist_ok=True)
    measured, results = _Measured(options.cache / "peers.json", options.resume), {}
    seeds, generations = (range(1), _QUICK_GENERATIONS) if options.quick else (range(options.seeds), _GENERATIONS)
    for name in options.only or (_QUICK_WORKLOADS if options.quick else BUDGETS):
        ensure_trained((opened := partial(open_workload, name, options.workloads, options.cache))())
        results[name] = _workload(
            [Trial(opened(), seed) for seed in seeds], options.classic_seeds, generations, measured
        )
    results["scaling"] = {name: measured(f"scaling: {name}", scaled_job, *size) for name, size in SIZES.items()}
    write_page(results, page)
    print(f"The tables are in {page}")


if __name__ == "__main__":
    main()
