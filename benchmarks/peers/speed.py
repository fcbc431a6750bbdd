"""Whole jobs against classic, the search on one process and on two, and where its members' time goes."""

import tempfile
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from benchmarks.peers.session import Trial, session
from evoprune.pruning.compression.sparsity.layers import LayerPruner
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.runtime import runners
from evoprune.pruning.runtime.events import Event
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.search.evolution import search_ncs
from evoprune.workers.launch import launch

_USEFUL_SECONDS = [0.0]  # in a member's process


def timed_job(trial: Trial, processes: int, **changes: Any) -> dict[str, Any]:
    """`held` has the time and the cost of each candidate that met the budget on the search half."""
    started, held, generations = time.time(), [], []

    def hear(event: Event) -> None:
        if event.kind in ("estimate", "rung") and (event.data["budget_spent"] or 0) <= 1:
            held.append((time.time() - started, event.data["cost"]))
        elif event.kind == "generation":
            generations.append(time.time())

    with tempfile.TemporaryDirectory() as out:
        report = launch(Inputs(trial.spec(**changes)), ["cpu"] * processes, Path(out), hear, started).report
    return {
        "seconds": time.time() - started,
        "generation_seconds": (generations[-1] - generations[0]) / max(len(generations) - 1, 1),
        "held": held,
        "compression": report["size"]["compression"],
        "cost": report["size"]["prunable"]["nonzero"],
        "rates": [group["rate"] for group in report["groups"]],
        "test": report["metrics"]["test"],
    }


def search_speed(trial: Trial, processes: int) -> dict[str, float]:
    """From empty caches. `outside` is the share of the members' time that is neither a forward pass nor a refit."""
    with session(trial.spec(), processes) as context:
        pool = context.evaluator.pool
        pool.run_on_all(_start_timing)
        started = time.perf_counter()
        search_ncs(context)
        seconds = time.perf_counter() - started
        useful = sum(pool.run_on_all(_useful_seconds))
    return {"per_second": context.evaluator.evaluations / seconds, "outside": 1 - useful / (processes * seconds)}


def _timed(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            _USEFUL_SECONDS[0] += time.perf_counter() - started

    return run


def _start_timing(_: Replica) -> None:
    for owner, name in ((runners, "forward_all"), (LayerPruner, "prune")):
        setattr(owner, name, _timed(getattr(owner, name)))


def _useful_seconds(_: Replica) -> float:
    return _USEFUL_SECONDS[0]
