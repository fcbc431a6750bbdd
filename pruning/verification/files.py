"""Scoring and timing the files that a job delivers. Each is opened the way a user would open it."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from evoprune.pruning.export.base import Format
from evoprune.pruning.export.onnx import Onnx, OnnxInt8, onnx_module
from evoprune.pruning.export.weight_files import Packed
from evoprune.pruning.models.outputs import forward
from evoprune.pruning.runtime.replica import Replica, Runner, Teacher
from evoprune.pruning.runtime.scoring import score
from evoprune.pruning.runtime.timing import hardware, in_turns, latency_batch, spread, time_shares, using_threads
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.spec.errors import describe
from evoprune.pruning.tasks.scores import Scores

OnnxFiles = dict[str, tuple[Onnx | OnnxInt8, Path]]  # by the report's names, with "dense" first
_TIMING_SECONDS, _GLANCE_SECONDS = 1.5, 0.3  # The second is for where no gain is expected.
_LEAST_CHANGE = 0.05  # in latency, for it to count
_CPU = torch.device("cpu")


def score_file(file_format: Format, folder: Path, split: Split, replica: Replica) -> Scores:
    model = file_format.load(replica.workload.dense, folder).to(replica.worker.device)
    is_probe = split == "probe"
    return score(Runner(model, replica.data), replica.teacher, split, divergence=is_probe, decode=not is_probe)


def measure_latency(folder: Path, shapes_changed: bool, replica: Replica) -> dict[str, Any]:
    """The report's `latency`. A speed-up or a slowing counts as such only if three turns in four show it."""
    device, threads, x = replica.worker.device, replica.workload.plan.latency_threads, latency_batch(replica.data)
    models = {"dense": replica.teacher.model, "pruned": Packed().load(replica.workload.dense, folder).to(device)}
    with using_threads(threads):
        calls = {name: partial(forward, model, x) for name, model in models.items()}
        timings = in_turns(calls, device, _TIMING_SECONDS if shapes_changed else _GLANCE_SECONDS)
    speedup = spread(np.divide(timings["dense"], timings["pruned"]))
    # With the same shapes the same kernels run, so any difference is noise.
    clear = shapes_changed and len(timings["dense"]) > 2 and abs(speedup["median"] - 1) > _LEAST_CHANGE
    return {
        "hardware": hardware(device),
        "batch_size": len(x),
        "threads": threads,
        "turns": len(timings["dense"]),
        **{f"{name}_ms": spread(each) for name, each in timings.items()},
        "speedup": speedup,
        "faster": clear and speedup["low"] > 1,
        "slower": clear and speedup["high"] < 1,
    }


def measure_time_shares(folder: Path | None, replica: Replica) -> dict[str, float]:
    """By weight, in the packed model in that folder or else in the dense one."""
    device = replica.worker.device
    model = Packed().load(replica.workload.dense, folder).to(device) if folder else replica.teacher.model
    with using_threads(replica.workload.plan.latency_threads):
        return time_shares(model, latency_batch(replica.data), device)


def score_onnx(files: OnnxFiles, name: str, replica: Replica) -> dict[Split, Scores] | str:
    """That file's scores in onnxruntime, or why it could not be run.

    It is compared with the dense graph, since no graph carries a recurrent layer's state unless `forward` returns it.
    """
    workload = replica.workload
    splits: list[Split] = ["holdout", "test"] if "test" in workload.splits else ["holdout"]
    try:
        dense, model = (kind.load(workload.dense, folder) for kind, folder in (files["dense"], files[name]))
        teacher = Teacher(dense, replica.data)
        runner = teacher if name == "dense" else Runner(model, replica.data)
        return {split: score(runner, teacher, split, decode=workload.decodes) for split in splits}
    except Exception as error:  # onnxruntime raises kinds of its own.
        return describe(error)


def time_onnx(files: OnnxFiles, packed_folder: Path, replica: Replica) -> dict[str, Any]:
    """The report's `onnx`, without the scores."""
    dense, threads = replica.workload.dense, replica.workload.plan.latency_threads
    x = latency_batch(replica.data).to(_CPU)
    models = {name: kind.load(dense, folder, threads) for name, (kind, folder) in files.items()}
    timings = in_turns({name: partial(forward, model, x) for name, model in models.items()}, _CPU, _TIMING_SECONDS)
    difference = forward(models["pruned"], x) - forward(Packed().load(dense, packed_folder).float(), x)
    figures = {
        name: {"bytes": sum(file.stat().st_size for file in folder.iterdir()), "latency_ms": spread(timings[name])}
        for name, (_, folder) in files.items()
    }
    return {
        "runtime": f"onnxruntime {onnx_module('onnxruntime').__version__}",
        "hardware": hardware(_CPU),
        "largest_difference": float(difference.nan_to_num(0, 0, 0).abs().max()),
        **figures,
    }
