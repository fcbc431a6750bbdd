"""`export: onnx`: the result of a job for torch as ONNX too, in fp32 and in plain int8, each if it holds the budget."""

import shutil
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from evoprune.pruning.compression.member import Member
from evoprune.pruning.export.artifacts import ONNX, ONNX_INT8
from evoprune.pruning.export.base import CompressedModel, NotExportableError, compressed_model
from evoprune.pruning.export.onnx import Onnx
from evoprune.pruning.export.onnx_int8 import OnnxInt8
from evoprune.pruning.job.preparation import PreparedJob
from evoprune.pruning.models.outputs import ModelInput
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.timing import latency_batch
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.tasks.budgets import BudgetCheck
from evoprune.pruning.verification.comparison import budget_rows
from evoprune.pruning.verification.files import (
    OnnxFile,
    OnnxFiles,
    score_onnx,
    time_onnx,
)
from evoprune.pruning.verification.held_out import Trial

_INT8_CALIBRATION_BATCHES = 8
_CPU = torch.device("cpu")
_DELIVERED = {"pruned": ONNX, "pruned_int8": ONNX_INT8}


def write_dense_onnx(pool: Pool[Member], field: str) -> OnnxFiles:
    """Before the search, so that a model which cannot be exported costs no time."""
    (written,) = pool.run([partial(_write_onnx, None, pool.scratch / "dense")])
    if isinstance(written, str):
        raise SpecError(
            f"the model cannot be written as ONNX ({written}). Drop {field}, or change that code.", field=field
        )
    return {"dense": OnnxFile(written, pool.scratch / "dense")}


def deliver_onnx(
    job: PreparedJob, pool: Pool[Member], chosen: Trial | None, files: OnnxFiles, folder: Path
) -> dict[str, Any] | None:
    """Compare dense and pruned, each in fp32 and int8, and deliver the pruned files that hold the budget.

    Returns the report's `onnx`.
    """
    workload, files = job.workload, dict(files)

    def add(name: str, written: Onnx | OnnxInt8 | str) -> None:
        if isinstance(written, str):
            lack(name, f"it could not be written ({written})")
        else:
            files[name] = OnnxFile(written, pool.scratch / name)

    def lack(name: str, reason: str) -> None:
        what = f"{_DELIVERED[name]} was not delivered" if name in _DELIVERED else f"The ONNX comparison lacks {name}"
        pool.warnings.append(f"{what}: {reason}.")

    checkpoint = chosen.checkpoint.path if chosen else None
    add("pruned", pool.run([partial(_write_onnx, checkpoint, pool.scratch / "pruned")])[0])
    if "pruned" not in files:
        return None
    calls = {
        f"{name}_int8": partial(write_int8, source, pool.scratch / f"{name}_int8", ONNX_INT8)
        for name, (_, source) in files.items()
    }
    for name, written in zip(calls, pool.run(list(calls.values())), strict=True):
        add(name, written)

    scores = {}
    for name, found in zip(list(files), pool.run([partial(score_onnx, files, name) for name in files]), strict=True):
        if isinstance(found, str):
            lack(name, f"it could not be verified in onnxruntime ({found})")
            del files[name]
        else:
            scores[name] = found
    if not {"dense", "pruned"} <= scores.keys():
        return None

    (figures,) = pool.run([partial(time_onnx, files, folder)])
    check = BudgetCheck(workload.budgets, workload.metrics, scores["dense"]["holdout"], job.spec.confidence)
    for name, found in scores.items():
        figures[name]["metrics"] = {split: workload.values(each) for split, each in found.items()}
        if name not in _DELIVERED:
            continue
        budgets = figures[name]["budgets"] = budget_rows(check, found["holdout"])
        missed = [each["metric"] for each in budgets if not each["held"]]
        # The input's weights, and rates that the user gave, are returned in any case. model.onnx is only those.
        figures[name]["delivered"] = not missed or (name == "pruned" and (chosen is None or chosen.spent > 1))
        if figures[name]["delivered"]:
            shutil.copytree(files[name].folder, folder, dirs_exist_ok=True)
        else:
            lack(name, f"on the held-out data it misses the budget on {' and '.join(missed)}")
    return figures


def _write_onnx(checkpoint: Path | None, folder: Path, member: Member) -> Onnx | str:
    """The format, or why it cannot hold the model."""
    model = compressed_model(member.workload.dense, member.compression, load_file(checkpoint) if checkpoint else {})
    exporter = Onnx(latency_batch(member.data).to(_CPU), member.workload.divergence.axes)
    folder.mkdir(exist_ok=True)
    try:
        member.worker.warnings.extend(exporter.first_that_works(model, folder).warnings)
    except NotExportableError as error:
        return str(error)
    return exporter


def calibration_batches(member: Member) -> list[ModelInput]:
    return [batch.x.to(_CPU) for batch in islice(member.data.batches("calibration"), _INT8_CALIBRATION_BATCHES)]


def write_int8(source: Path, folder: Path, file_name: str, member: Member) -> OnnxInt8 | str:
    weights, workload = member.compression.layers, member.workload
    convolutional = sum(each.macs for each in weights if len(each.shape) > 2) > sum(each.macs for each in weights) / 2
    kind = OnnxInt8(source, calibration_batches(member), convolutional, workload.divergence.axes, file_name)
    folder.mkdir(exist_ok=True)
    try:
        kind.write(CompressedModel(workload.dense), folder)
    except NotExportableError as error:
        return str(error)
    return replace(kind, calibration=[])  # They need not travel back.
