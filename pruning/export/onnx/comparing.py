"""The four files that a user might ship, side by side: dense and pruned, each in fp32 and in int8."""

from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from evoprune.pruning.export.checkpoint import reload
from evoprune.pruning.export.names import ONNX, ONNX_INT8
from evoprune.pruning.export.onnx.graph import NotExportableError, write_onnx
from evoprune.pruning.export.onnx.int8 import write_int8
from evoprune.pruning.export.onnx.runtime import OnnxModel, feeds, onnx_module
from evoprune.pruning.models.outputs import arguments_for, forward
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import score
from evoprune.pruning.runtime.timing import hardware, in_turns, latency_batch, spread
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.spec.errors import SpecError, describe

_CALIBRATION_BATCHES = 8
_TIMING_SECONDS = 1.5
_SCORED: tuple[Split, ...] = ("holdout", "test")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Variant:
    name: str
    path: Path
    source: Path | None = None  # from which it is quantised


def export_dense(pool: Pool) -> None:
    """Before the search, so that a model which cannot be exported costs no time."""
    if isinstance(fault := pool.run([partial(_export, None, pool.scratch / "dense.onnx")])[0], str):
        raise SpecError(f"export: the model cannot be written as ONNX ({fault}). Drop export, or change that code.")


def export_pruned(pool: Pool, folder: Path, threads: int) -> dict[str, Any] | None:
    """Write the files into `folder`, and give the report's `onnx`."""
    (difference,) = pool.run([partial(_export, folder, folder / ONNX)])
    if isinstance(difference, str):
        pool.notes.append(f"The pruned model could not be written as ONNX ({difference}). The checkpoint is whole.")
        return None
    variants = [
        _Variant("dense", dense := pool.scratch / "dense.onnx"),
        _Variant("pruned", folder / ONNX),
        _Variant("dense_int8", pool.scratch / "dense.int8.onnx", dense),
        _Variant("pruned_int8", folder / ONNX_INT8, folder / ONNX),
    ]
    scored = zip(variants, pool.run([partial(_scored, each) for each in variants]), strict=True)
    figures = {variant: each for variant, each in scored if each}
    (latency,) = pool.run([partial(_timed, list(figures), threads)])
    rows = {variant.name: each | {"latency_ms": latency.pop(variant.name)} for variant, each in figures.items()}
    return latency | {"largest_difference": difference} | rows


def _export(folder: Path | None, path: Path, replica: Replica) -> float | str:
    """The largest difference, or what went wrong."""
    model = reload(replica.workload, folder) if folder else replica.workload.dense.build()
    try:
        return write_onnx(model, latency_batch(replica), path)
    except NotExportableError as error:
        return str(error)


def _scored(variant: _Variant, replica: Replica) -> dict[str, Any] | None:
    workload = replica.workload
    try:
        if variant.source:
            macs = [sum(w.macs for w in workload.weights if (len(w.shape) > 2) == kind) for kind in (True, False)]
            batches = islice(replica.batches("calibration"), _CALIBRATION_BATCHES)
            calibration = (feeds(*arguments_for(replica.dense, batch.x)) for batch in batches)
            write_int8(variant.source, variant.path, macs[0] > macs[1], calibration)
        model = OnnxModel(variant.path, replica.dense)
        scores = {split: score(replica, model, split) for split in _SCORED if split in workload.splits}
    except Exception as error:  # onnxruntime raises kinds of its own.
        replica.notes.append(f"The ONNX comparison lacks {variant.name}, which failed ({describe(error)}).")
        if variant.source:
            variant.path.unlink(missing_ok=True)
        return None
    return {
        "bytes": sum(each.stat().st_size for each in variant.path.parent.glob(f"{variant.path.name}*")),
        "metrics": {split: workload.values(each) for split, each in scores.items()},
    }


def _timed(variants: list[_Variant], threads: int, replica: Replica) -> dict[str, Any]:
    x = latency_batch(replica).to(_CPU)
    calls = {each.name: partial(forward, OnnxModel(each.path, replica.dense, threads), x) for each in variants}
    timings = {name: spread(each) for name, each in in_turns(calls, _CPU, _TIMING_SECONDS).items()}
    return {"runtime": f"onnxruntime {onnx_module('onnxruntime').__version__}", "hardware": hardware(_CPU), **timings}
