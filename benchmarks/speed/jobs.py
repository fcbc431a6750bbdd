"""Whole jobs. Each result is opened by its own load.py, and timed and scored here."""

import runpy
import tempfile
import time
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any
from unittest.mock import patch

from safetensors.torch import load_file

from benchmarks.jobs import ESTIMATE, run_in_process
from benchmarks.peers.torch_pruning import smallest_that_hold, torch_pruned
from benchmarks.records import Record
from benchmarks.speed.subjects import Subject
from evoprune.pruning.export.base import compressed_model
from evoprune.pruning.job import narrowing
from evoprune.pruning.runtime.timing import using_threads
from evoprune.pruning.search.context import SearchContext
from evoprune.pruning.search.narrowing_round import Narrowed
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.quantities import parse_budget
from evoprune.pruning.verification.choice import undominated

VARIANTS: dict[str, dict[str, Any]] = {
    "estimate": {"minimize": "latency", "confidence": ESTIMATE},
    "default": {"minimize": "latency"},
    "rules": {"minimize": "latency", "confidence": ESTIMATE, "search": "rules"},
    "7x": {"structure": "blocks,channels", "budget": None, "target": "7x"},
}
_CURVE_POINTS, _PROCESSES = 5, 2


def measure_job(subject: Subject, changes: dict[str, Any], with_curve: bool) -> Record:
    """The `curve` has the speed-up and the test loss of the job's smallest checkpoints, which it never sees."""
    spec = JobSpec(**subject.fields | {"budget": subject.budget, "latency_batch_size": len(subject.batch)} | changes)
    checkpoints, choose = [], narrowing.choose

    def keep_checkpoints(context: SearchContext, made: list[Narrowed], held_out: Any) -> Any:
        dense, compression = context.evaluator.workload.dense, context.space.compression
        for each in undominated([each.checkpoint for each in made])[-_CURVE_POINTS:] if with_curve else ():
            checkpoints.append(compressed_model(dense, compression, load_file(each.path)).build())
        return choose(context, made, held_out)

    with tempfile.TemporaryDirectory() as out, patch.object(narrowing, "choose", keep_checkpoints):
        report = run_in_process(spec, Path(out), _PROCESSES)
        model = runpy.run_path(f"{out}/load.py")["load_pruned"](subject.dense(), f"{out}/packed.safetensors").eval()
    with using_threads(_PROCESSES):
        dense = subject.dense().eval()
        before = subject.score(dense)
        return {
            "speedup": subject.speedup(dense, model, seconds=4),
            "test_loss": subject.lost(before, model),
            "fewer_macs": report["size"]["dense"]["macs"] / report["size"]["pruned"]["macs"],
            "minutes": report["seconds"] / 60,
            "kept": {each["name"]: each["kept"] for each in report["groups"]},
            "recovery": report["recovery"],
            "rates_from": report["search"]["rates_from"],
            "curve": [(subject.speedup(dense, each, seconds=1), subject.lost(before, each)) for each in checkpoints],
        }


def measure_torch_pruning(subject: Subject) -> Record:
    """The faster of its uniform and global pruning. It alone is tuned on the test file, which favours it."""
    started, dense = time.time(), subject.dense().eval()
    before, allowed = subject.score(dense), parse_budget(subject.budget).amount
    pruned = partial(torch_pruned, dense, subject.batch[:2], roots=None, train=subject.images)
    with using_threads(_PROCESSES):
        found = smallest_that_hold(pruned, lambda model: subject.lost(before, model) <= allowed, bisections=5)
        speedup, model = max(((subject.speedup(dense, each, seconds=2), each) for each in found), key=itemgetter(0))
    return {"speedup": speedup, "test_loss": subject.lost(before, model), "minutes": (time.time() - started) / 60}
