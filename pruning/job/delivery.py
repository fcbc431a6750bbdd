"""Writing the result's files. Each is opened again and verified, or it is not delivered."""

import math
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from evoprune.pruning.compression.member import Member
from evoprune.pruning.export.artifacts import MODEL, PACKED
from evoprune.pruning.export.base import CompressedModel, Format, compressed_model
from evoprune.pruning.export.weight_files import (
    ModelFolder,
    Packed,
    PlainInt8Weights,
    dense_bytes,
    has_the_narrow_shapes,
    is_hugging_face_folder,
)
from evoprune.pruning.job.plain_int8 import PlainInt8, is_rival
from evoprune.pruning.job.preparation import PreparedJob
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.report.outcome import Delivery
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.scoring import score_dense
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.spec.errors import JobError
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.verification.comparison import Compared, comparison
from evoprune.pruning.verification.files import (
    measure_latency,
    measure_time_shares,
    score_file,
)
from evoprune.pruning.verification.held_out import HeldOutTest, Trial


def deliver_weights(
    job: PreparedJob, pool: Pool[Member], chosen: Trial | None, held_out: HeldOutTest, folder: Path
) -> Delivery:
    """packed.safetensors, load.py and model/. The figures are those of the packed file."""
    workload = job.workload
    model = compressed_model(workload.dense, job.compression, load_file(chosen.checkpoint.path) if chosen else {})
    Packed().write(model, folder)
    test = workload.reported_splits  # They are first scored here.
    splits: list[Split] = [*test, "search", "holdout"]
    plain = PlainInt8(job, pool)
    calls: list[Callable[[Member], Any]] = [partial(score_dense, split) for split in test]
    calls += [partial(score_file, Packed(), folder, split) for split in splits]
    scores: list[Any] = pool.run([*calls, *plain.calls])
    dense: dict[Split, Scores] = {"holdout": held_out.in_torch.dense, **dict(zip(test, scores, strict=False))}
    pruned = dict(zip(splits, scores[len(test) : len(calls)], strict=True))
    if chosen and chosen.spent <= 1 and held_out.in_torch.spent(pruned["holdout"]) > 1:
        raise JobError(
            "The reloaded model misses the budget that its weights met before. The model must give the same "
            "outputs for the same weights: look for state outside its state_dict."
        )
    _write_model_folder(job, pool, model, folder)
    opens = is_hugging_face_folder(folder), has_the_narrow_shapes(folder)
    if job.spec.runtime == "onnx":  # There it is timed.
        return Delivery(model, dense, pruned, {}, {}, *opens)

    rows = {
        "dense": Compared(dense_bytes(workload.dense, folder), dense),
        "pruned": Compared((folder / PACKED).stat().st_size, pruned),
        "plain_int8": plain.compared(scores[len(calls) :], folder),
    }
    files: dict[str, tuple[Format, Path]] = {"pruned": (Packed(), folder)}
    if is_rival(job) and not rows["plain_int8"].not_scored:
        files["plain_int8"] = PlainInt8Weights(), plain.folder
    (latency,) = pool.run([partial(measure_latency, files, job.compression.changes_shapes)])
    shares = {}
    if job.compression.changes_shapes and job.compression.skipped:
        sides = {"dense": None, "pruned": folder}
        shares = {side: pool.run([partial(measure_time_shares, each)])[0] for side, each in sides.items()}
    return Delivery(model, dense, pruned, latency, shares, *opens, comparison=comparison(rows, latency, held_out.check))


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
