"""Writing the result's files. Each is opened again and verified, or it is not delivered."""

import math
import shutil
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from evoprune.pruning.compression.composition import Compression, Member
from evoprune.pruning.export.artifacts import MODEL, ONNX, ONNX_INT8
from evoprune.pruning.export.base import CompressedModel, NotExportableError
from evoprune.pruning.export.onnx import Onnx, OnnxInt8
from evoprune.pruning.export.weight_files import ModelFolder, Packed, has_the_narrow_shapes, is_hugging_face_folder
from evoprune.pruning.job.preparation import PreparedJob
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.report.outcome import Delivery, budget_rows
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.scoring import score_dense
from evoprune.pruning.runtime.timing import latency_batch
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.spec.errors import JobError, SpecError
from evoprune.pruning.tasks.budgets import BudgetCheck
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.verification.files import (
    OnnxFiles,
    measure_latency,
    measure_time_shares,
    score_file,
    score_onnx,
    time_onnx,
)
from evoprune.pruning.verification.held_out import HeldOutTest, Trial

_INT8_CALIBRATION_BATCHES = 8
_CPU = torch.device("cpu")
_DELIVERED = {"pruned": ONNX, "pruned_int8": ONNX_INT8}


def compressed_model(dense: DenseModel, compression: Compression, checkpoint: Path | None) -> CompressedModel:
    changed = load_file(checkpoint) if checkpoint else {}
    before = compression.attributes({})
    attributes = {name: value for name, value in compression.attributes(changed).items() if value != before[name]}
    settings: dict[str, int] = {}
    kept: dict[tuple[str, int], torch.Tensor] = {}
    for compressor in compression.compressors:
        settings |= dict(compressor.config_settings(changed).items() - compressor.config_settings({}).items())
        kept |= compressor.kept_indices(dense.state, changed)
    return CompressedModel(dense, changed, attributes, settings, kept)


def deliver_weights(
    job: PreparedJob, pool: Pool[Member], chosen: Trial | None, held_out: HeldOutTest, folder: Path
) -> Delivery:
    """packed.safetensors, load.py and model/. The report's figures are those of the packed file."""
    workload = job.workload
    model = compressed_model(workload.dense, job.compression, chosen.checkpoint.path if chosen else None)
    Packed().write(model, folder)
    test: list[Split] = ["test"] if "test" in workload.splits else []  # It is first scored here.
    splits: list[Split] = [*test, "search", "holdout"]
    calls = [partial(score_dense, split) for split in test]
    scores = pool.run([*calls, *(partial(score_file, Packed(), folder, split) for split in splits)])
    dense: dict[Split, Scores] = {"holdout": held_out.dense, **dict(zip(test, scores, strict=False))}
    pruned = dict(zip(splits, scores[len(test) :], strict=True))
    if chosen and chosen.spent <= 1 and held_out.check.spent(pruned["holdout"]) > 1:
        raise JobError(
            "The reloaded model misses the budget that its weights met before. The model must give the same "
            "outputs for the same weights: look for state outside its state_dict."
        )
    _write_model_folder(job, pool, model, folder)
    (latency,) = pool.run([partial(measure_latency, folder, job.compression.changes_shapes)])
    shares = {}
    if job.compression.changes_shapes and job.compression.skipped:
        sides = {"dense": None, "pruned": folder}
        shares = {side: pool.run([partial(measure_time_shares, each)])[0] for side, each in sides.items()}
    return Delivery(
        model, dense, pruned, latency, shares, is_hugging_face_folder(folder), has_the_narrow_shapes(folder)
    )


def _write_model_folder(job: PreparedJob, pool: Pool[Member], model: CompressedModel, folder: Path) -> None:
    """Plain weights are read back bit for bit. A Hugging Face folder has a config too, so its outputs are compared."""
    ModelFolder(job.pretrained).write(model, folder)
    if is_hugging_face_folder(folder):
        formats = Packed(), ModelFolder(job.pretrained)
        packed, opened = pool.run([partial(score_file, each, folder, "probe") for each in formats])
        # In half precision, layers that are padded with zeros round differently.
        if math.isclose(packed.divergence, opened.divergence, rel_tol=0.05, abs_tol=1e-4):
            return
        shutil.rmtree((folder / MODEL).parent)
        ModelFolder(Pretrained()).write(model, folder)
    if job.workload.dense.by_keywords:
        pool.warnings.append(
            "from_pretrained would not give this model back, so model/ holds only its weights. Load them with load.py."
        )


def write_dense_onnx(pool: Pool[Member]) -> OnnxFiles:
    """Before the search, so that a model which cannot be exported costs no time."""
    (written,) = pool.run([partial(_write_onnx, None, pool.scratch / "dense")])
    if isinstance(written, str):
        raise SpecError(f"export: the model cannot be written as ONNX ({written}). Drop export, or change that code.")
    return {"dense": (written, pool.scratch / "dense")}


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
            files[name] = written, pool.scratch / name

    def lack(name: str, reason: str) -> None:
        what = f"{_DELIVERED[name]} was not delivered" if name in _DELIVERED else f"The ONNX comparison lacks {name}"
        pool.warnings.append(f"{what}: {reason}.")

    checkpoint = chosen.checkpoint.path if chosen else None
    add("pruned", pool.run([partial(_write_onnx, checkpoint, pool.scratch / "pruned")])[0])
    if "pruned" not in files:
        return None
    calls = {
        f"{name}_int8": partial(_write_int8, source, pool.scratch / f"{name}_int8")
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
            shutil.copytree(files[name][1], folder, dirs_exist_ok=True)
        else:
            lack(name, f"on the held-out data it misses the budget on {' and '.join(missed)}")
    return figures


def _write_onnx(checkpoint: Path | None, folder: Path, member: Member) -> Onnx | OnnxInt8 | str:
    model = compressed_model(member.workload.dense, member.compression, checkpoint)
    return _written(Onnx(latency_batch(member.data).to(_CPU), member.workload.divergence.axes), model, folder)


def _write_int8(source: Path, folder: Path, member: Member) -> Onnx | OnnxInt8 | str:
    weights, workload = member.compression.weights, member.workload
    convolutional = sum(each.macs for each in weights if len(each.shape) > 2) > sum(each.macs for each in weights) / 2
    batches = [batch.x.to(_CPU) for batch in islice(member.data.batches("calibration"), _INT8_CALIBRATION_BATCHES)]
    kind = OnnxInt8(source, batches, convolutional, workload.divergence.axes)
    written = _written(kind, CompressedModel(workload.dense), folder)
    return written if isinstance(written, str) else replace(kind, calibration=[])  # They need not travel back.


def _written(kind: Onnx | OnnxInt8, model: CompressedModel, folder: Path) -> Onnx | OnnxInt8 | str:
    """The format, or why it cannot hold the model."""
    folder.mkdir(exist_ok=True)
    try:
        kind.write(model, folder)
    except NotExportableError as error:
        return str(error)
    return kind
