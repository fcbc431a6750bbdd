"""The four files that a user might ship, side by side: dense and pruned, each in fp32 and in int8."""

import shutil
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from evoprune.pruning.export.base import NotExportableError
from evoprune.pruning.export.onnx import Onnx, OnnxInt8, onnx_module
from evoprune.pruning.job.files import compressed_model, reload
from evoprune.pruning.models.outputs import forward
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


def export_dense(pool: Pool) -> None:
    """Before the search, so that a model which cannot be exported costs no time."""
    (fault,) = pool.run([partial(_write, None, pool.scratch / "dense", None)])
    if fault:
        raise SpecError(f"export: the model cannot be written as ONNX ({fault}). Drop export, or change that code.")


def export_pruned(pool: Pool, checkpoint: Path | None, folder: Path, threads: int) -> dict[str, Any] | None:
    """Write the files into `folder`, and give the report's `onnx`."""
    (fault,) = pool.run([partial(_write, checkpoint, pool.scratch / "pruned", None)])
    if fault:
        pool.notes.append(f"The pruned model could not be written as ONNX ({fault}). The checkpoint is whole.")
        return None
    folders = {name: pool.scratch / name for name in ("dense", "pruned")}
    for name, source in list(folders.items()):
        (fault,) = pool.run([partial(_write, None, pool.scratch / f"{name}_int8", source)])
        if fault:
            pool.notes.append(f"The ONNX comparison lacks {name}_int8, which failed ({fault}).")
        else:
            folders[f"{name}_int8"] = pool.scratch / f"{name}_int8"
    (figures,) = pool.run([partial(_compare, folders, folder, threads)])
    return figures


def _format(source: Path | None, replica: Replica) -> Onnx | OnnxInt8:
    if source is None:
        return Onnx(latency_batch(replica), {})
    weights = replica.workload.weights
    convolutional = sum(w.macs for w in weights if len(w.shape) > 2) > sum(w.macs for w in weights) / 2
    calibration = [batch.x for batch in islice(replica.batches("calibration"), _CALIBRATION_BATCHES)]
    return OnnxInt8(source, calibration, convolutional, {})


def _write(checkpoint: Path | None, folder: Path, source: Path | None, replica: Replica) -> str | None:
    """What went wrong, if anything."""
    folder.mkdir(exist_ok=True)
    model = compressed_model(replica.workload, load_file(checkpoint) if checkpoint else {})
    try:
        _format(source, replica).write(model, folder)
    except NotExportableError as error:
        return str(error)
    return None


def _compare(folders: dict[str, Path], delivered: Path, threads: int, replica: Replica) -> dict[str, Any]:
    workload, x = replica.workload, latency_batch(replica).to(_CPU)
    models, rows = {}, {}
    for name, folder in folders.items():
        kind = _format(folder if name.endswith("int8") else None, replica)
        model = kind.load(workload.dense, folder, threads)
        try:
            scores = {split: score(replica, model, split) for split in _SCORED if split in workload.splits}
        except Exception as error:  # onnxruntime raises kinds of its own.
            replica.notes.append(f"The ONNX comparison lacks {name}, which failed ({describe(error)}).")
            continue
        models[name] = model
        rows[name] = {
            "bytes": sum(each.stat().st_size for each in folder.iterdir()),
            "metrics": {split: workload.values(each) for split, each in scores.items()},
        }
        if name.startswith("pruned"):
            shutil.copytree(folder, delivered, dirs_exist_ok=True)
    timings = in_turns({name: partial(forward, model, x) for name, model in models.items()}, _CPU, _TIMING_SECONDS)
    exported = _format(None, replica).load(workload.dense, folders["pruned"])
    difference = forward(exported, x) - forward(reload(workload, delivered).float(), x).detach()
    return {
        "runtime": f"onnxruntime {onnx_module('onnxruntime').__version__}",
        "hardware": hardware(_CPU),
        "largest_difference": float(difference.nan_to_num(0, 0, 0).abs().max()),
        **{name: row | {"latency_ms": spread(timings[name])} for name, row in rows.items()},
    }
