"""Jobs under `minimize: bytes`. Each file is measured on disk, opened by its own load.py and scored here."""

import runpy
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from safetensors.torch import load_file

from benchmarks.jobs import run_in_process
from benchmarks.records import Record
from benchmarks.workloads import Workload, lost
from evoprune.pruning.export.base import compressed_model
from evoprune.pruning.export.weight_files import packed_bytes
from evoprune.pruning.job import narrowing
from evoprune.pruning.search.context import SearchContext
from evoprune.pruning.search.narrowing_round import Narrowed
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.verification.choice import undominated

_CURVE_POINTS = 6


def measure_size(workload: Workload, changes: dict[str, Any]) -> Record:
    """The `curve` has the compression and the test loss of the job's smallest checkpoints, which it never sees."""
    fields = dict(flag.removeprefix("--").split("=", 1) for flag in workload.flags())
    spec = JobSpec(**fields | {"minimize": "bytes"} | changes)
    before, dense_bytes = workload.score(workload.dense(), "test"), workload.weights.stat().st_size
    checkpoints, choose = [], narrowing.choose

    def keep_checkpoints(context: SearchContext, made: list[Narrowed], held_out: Any) -> Any:
        dense, compression = context.evaluator.workload.dense, context.space.compression
        for each in undominated([each.checkpoint for each in made])[-_CURVE_POINTS:]:
            model = compressed_model(dense, compression, load_file(each.path))
            checkpoints.append((packed_bytes(model), model.build(), each.validation.divergence))
        return choose(context, made, held_out)

    def test_loss(model: Any) -> float:
        return lost(spec.budget[0], before, workload.score(model, "test"))

    with tempfile.TemporaryDirectory() as out, patch.object(narrowing, "choose", keep_checkpoints):
        report = run_in_process(spec, Path(out))
        size_bytes = Path(out, "packed.safetensors").stat().st_size
        model = runpy.run_path(f"{out}/load.py")["load_pruned"](workload.build(), f"{out}/packed.safetensors")
    return {
        "bytes": size_bytes,
        "compression": dense_bytes / size_bytes,
        "over_plain_int8": report["comparison"]["plain_int8"]["bytes"] / size_bytes,
        "test_loss": test_loss(model),
        "minutes": report["seconds"] / 60,
        "kept": {each["name"]: each["kept"] for each in report["groups"]},
        "rates_from": report["search"]["rates_from"],
        "curve": [(dense_bytes / size, test_loss(each)) for size, each, _ in checkpoints],
        "divergences": [(dense_bytes / size, divergence) for size, _, divergence in checkpoints],
    }
