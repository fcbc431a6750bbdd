"""Faster models: python -m benchmarks.speed WORKLOADS"""

import argparse
from functools import partial
from pathlib import Path

import torch

from benchmarks.jobs import spread
from benchmarks.peers.curves import fitted
from benchmarks.peers.optimisers import geometric_mean
from benchmarks.records import Record, RunLog, comma_separated, markdown_table
from benchmarks.speed.jobs import VARIANTS, measure_job, measure_torch_pruning
from benchmarks.speed.search import check_fitness, compare_searches
from benchmarks.speed.subjects import NAMES, Subject, open_subject
from benchmarks.workloads import DEFAULT_CACHE
from evoprune.pruning.spec.quantities import parse_budget

_PARTS = (*VARIANTS, "torch-pruning", "optimisers", "fitness")
_SEARCHED_AT = {"lenet5-fashion": "20x", "resnet14-fashion": "6x", "distilgpt2": "1.5x"}  # or else 4x
_COLUMNS = {"speedup": "{:.2f}x", "fewer_macs": "{:.1f}x", "test_loss": "{:.2f}", "minutes": "{:.1f}"}


def _measure(subject: Subject, name: str, part: str, effort: str, seed: int) -> Record:
    if part in VARIANTS:
        changes = VARIANTS[part] | {"effort": effort, "seed": seed}
        return measure_job(subject, changes, with_curve=part in ("estimate", "rules"))
    if part == "torch-pruning":
        return measure_torch_pruning(subject)
    return (compare_searches if part == "optimisers" else check_fitness)(subject, _SEARCHED_AT.get(name, "4x"), seed)


def _gain_over_rules(subject: Subject, searched: Record, ruled: Record) -> float:
    """In speed, at the test loss that the budget allows."""
    curves = {"search": searched["curve"], "rules": ruled["curve"]}
    speeds = fitted(curves, parse_budget(subject.budget).amount)
    return speeds["search"] / speeds["rules"]


def _tables(subjects: dict[str, Subject], runs: dict[tuple[str, str], list[Record]]) -> list[str]:
    jobs, gains, searches, correlations = [], [], [], []
    for (name, part), seeds in runs.items():
        if "speedup" in seeds[0]:
            cells = (spread([e[key] for e in seeds], form) if key in seeds[0] else "" for key, form in _COLUMNS.items())
            jobs.append([name, part, *cells])
        if part == "rules" and (name, "estimate") in runs:
            ratios = list(map(partial(_gain_over_rules, subjects[name]), runs[name, "estimate"], seeds))
            gains.append([name, spread(ratios, "{:.2f}x")])
        for method in seeds[0]["fitness"] if part == "optimisers" else ():
            means = (geometric_mean([each[key][method] for each in seeds]) for key in ("fitness", "trained"))
            searches.append([name, method, *(f"{each:.2f}" for each in means)])
        if part == "fitness":
            correlations.append([name, *(spread([each[key] for each in seeds], "{:.2f}") for key in seeds[0])])
    tables = [
        (["workload", "job", "speed-up", "fewer MACs", "test loss", "minutes"], jobs),
        (["workload", "the search over the rules"], gains),
        (["workload", "optimiser", "fitness", "trained"], searches),
        (["workload", "fitness", "plain divergence"], correlations),
    ]
    return [markdown_table(columns, rows) for columns, rows in tables if rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", type=comma_separated(str, NAMES), default=list(NAMES))
    parser.add_argument("--parts", type=comma_separated(str, _PARTS), default=list(_PARTS))
    parser.add_argument("--seeds", type=comma_separated(int), default=[0])
    parser.add_argument("--effort", choices=["quick", "normal", "thorough"], default="normal")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--log", type=Path, help="a file of the runs so far, which are not repeated")
    options = parser.parse_args()
    log, runs = RunLog(options.log), dict[tuple[str, str], list[Record]]()
    subjects = {name: open_subject(name, options.workloads, options.cache) for name in options.only}
    with torch.no_grad():
        for name, subject in subjects.items():
            for part in options.parts:
                applies = {"7x": name == "distilbert", "torch-pruning": bool(subject.images)}.get(part, True)
                for seed in options.seeds if applies else ():
                    settings = {"workload": name, "part": part, "effort": options.effort, "seed": seed}
                    measure = partial(_measure, subject, name, part, options.effort, seed)
                    runs.setdefault((name, part), []).append(log.figures(settings, measure))
    print("\n\n".join(_tables(subjects, runs)))


if __name__ == "__main__":
    main()
