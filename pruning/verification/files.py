"""Scoring and timing the files that a job delivers. Each is opened the way a user would open it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from evoprune.pruning.export.base import Format
from evoprune.pruning.export.onnx import Onnx
from evoprune.pruning.export.onnx_int8 import OnnxInt8
from evoprune.pruning.export.onnx_session import onnx_module
from evoprune.pruning.export.served import ServedOnnx
from evoprune.pruning.export.weight_files import Packed
from evoprune.pruning.models.outputs import forward
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.runners import Runner, Teacher
from evoprune.pruning.runtime.scoring import score
from evoprune.pruning.runtime.timing import (
    Timings,
    hardware,
    in_turns,
    latency_batch,
    spread,
    time_shares,
    using_threads,
)
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.spec.errors import describe, is_out_of_memory
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.verification.comparison import folder_bytes

_TIMING_SECONDS, _GLANCE_SECONDS = 1.5, 0.3  # The second is for where no gain is expected.
_LEAST_CHANGE = 0.05  # in latency, for it to count
_CPU = torch.device("cpu")


class OnnxFile(NamedTuple):
    format: Onnx | OnnxInt8 | ServedOnnx
    folder: Path  # that it wrote


OnnxFiles = dict[str, OnnxFile]  # by the report's names, with "dense" first


def score_file(file_format: Format, folder: Path, split: Split, replica: Replica) -> Scores:
    is_probe = split == "probe"
    with replica.visited_by(file_format.load(replica.workload.dense, folder)) as runner:
        return score(runner, replica.teacher, split, divergence=is_probe, decode=not is_probe)


def measure_latency(files: dict[str, tuple[Format, Path]], shapes_changed: bool, replica: Replica) -> dict[str, Any]:
    """The report's `latency`, of the dense model and these files in torch."""
    device, threads, x = replica.worker.device, replica.workload.plan.latency_threads, latency_batch(replica.data)
    if replica.data.has_shrunk:
        x = x[: replica.data.most_rows]
    seconds = _TIMING_SECONDS if shapes_changed else _GLANCE_SECONDS
    models = {name: kind.load(replica.workload.dense, folder) for name, (kind, folder) in files.items()}
    with using_threads(threads):
        if device == _CPU:
            everyone = {"dense": replica.teacher.model} | models
            timings = in_turns({name: partial(forward, each, x) for name, each in everyone.items()}, device, seconds)
        else:  # A GPU may have room for only one of them, and has little noise that taking turns would even out.
            timings = {}
            for name in ("dense", *files):
                with _alone(models.get(name), replica) as model:
                    timings |= in_turns({name: partial(forward, model, x)}, device, seconds / (1 + len(files)))
            turns = min(map(len, timings.values()))
            timings = {name: each[-turns:] for name, each in timings.items()}
    return latency_figures(timings, shapes_changed, "torch", replica) | {"batch_size": len(x)}


def latency_figures(timings: Timings, kernels_changed: bool, runtime: str, replica: Replica) -> dict[str, Any]:
    """A speed-up or a slowing counts as such only if three turns in four show it."""
    plan, speedup = replica.workload.plan, spread(np.divide(timings["dense"], timings["pruned"]))
    # Where the same kernels run, any difference is noise.
    clear = kernels_changed and len(timings["dense"]) > 2 and abs(speedup["median"] - 1) > _LEAST_CHANGE
    figures = {
        "runtime": _onnxruntime() if runtime == "onnx" else f"torch {torch.__version__}",
        "hardware": hardware(_CPU if runtime == "onnx" else replica.worker.device),
        "batch_size": plan.latency_batch_size,
        "threads": plan.latency_threads,
        "turns": len(timings["dense"]),
        **{f"{name}_ms": spread(each) for name, each in timings.items()},
        "speedup": speedup,
        "faster": clear and speedup["low"] > 1,
        "slower": clear and speedup["high"] < 1,
    }
    if "plain_int8" in timings:
        figures["speedup_over_plain_int8"] = spread(np.divide(timings["plain_int8"], timings["pruned"]))
    return figures


def measure_time_shares(folder: Path | None, replica: Replica) -> dict[str, float]:
    """By weight, in the packed model in that folder or else in the dense one."""
    loaded = Packed().load(replica.workload.dense, folder) if folder else None
    with _alone(loaded, replica) as model, using_threads(replica.workload.plan.latency_threads):
        return time_shares(model, latency_batch(replica.data), replica.worker.device)


@contextmanager
def _alone(model: nn.Module | None, replica: Replica) -> Iterator[nn.Module]:
    """That model or the dense one, ready to be timed."""
    visiting = nullcontext(replica.teacher) if model is None else replica.visited_by(model)
    with visiting as runner, replica.timing(runner) as placed:
        yield placed


def score_graph(dense_file: OnnxFile, file: OnnxFile, split: Split, replica: Replica) -> Scores:
    """Running text is compared with the dense graph, since a graph has no recurrent state but what it returns."""
    workload, is_dense = replica.workload, file.folder == dense_file.folder
    if is_dense and workload.splits[split].y is None and not workload.own_score and split != "probe":
        return score(replica.teacher, replica.teacher, split)  # Against itself it is perfect in any runtime.
    model = file.format.load(workload.dense, file.folder)
    if is_dense:
        itself = Teacher(model, replica.data, replica.teacher.model)
        return score(itself, itself, split, decode=workload.decodes)
    teacher = replica.teacher
    if workload.splits[split].running:
        teacher = Teacher(dense_file.format.load(workload.dense, dense_file.folder), replica.data, teacher.model)
    return score(Runner(model, replica.data), teacher, split, decode=workload.decodes)


def score_onnx(files: OnnxFiles, name: str, replica: Replica) -> dict[Split, Scores] | str:
    """That file's scores in onnxruntime, or why it could not be run."""
    splits: list[Split] = ["holdout", *replica.workload.reported_splits]
    try:
        return {split: score_graph(files["dense"], files[name], split, replica) for split in splits}
    except Exception as error:  # onnxruntime raises kinds of its own.
        if is_out_of_memory(error):
            raise
        return describe(error)


def time_graphs(files: OnnxFiles, seconds: float, replica: Replica) -> Timings:
    dense, threads = replica.workload.dense, replica.workload.plan.latency_threads
    x = latency_batch(replica.data).to(_CPU)
    calls = {name: kind.load(dense, folder, threads).bare_call(x) for name, (kind, folder) in files.items()}
    return in_turns(calls, _CPU, seconds)


def time_onnx(files: OnnxFiles, packed_folder: Path, replica: Replica) -> dict[str, Any]:
    """The report's `onnx`, without the scores."""
    dense, x, (kind, folder) = replica.workload.dense, latency_batch(replica.data).to(_CPU), files["pruned"]
    timings = time_graphs(files, _TIMING_SECONDS, replica)
    difference = forward(kind.load(dense, folder), x) - forward(Packed().load(dense, packed_folder).float(), x)
    figures = {
        name: {"bytes": folder_bytes(folder), "latency_ms": spread(timings[name])}
        for name, (_, folder) in files.items()
    }
    return {
        "runtime": _onnxruntime(),
        "hardware": hardware(_CPU),
        "largest_difference": float(difference.nan_to_num(0, 0, 0).abs().max()),
        **figures,
    }


def _onnxruntime() -> str:
    return f"onnxruntime {onnx_module('onnxruntime').__version__}"
