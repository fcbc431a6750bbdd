"""Writing the checkpoint, and measuring what was written."""

import json
import shutil
import statistics
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from pruning.errors import JobError
from pruning.evaluation.replica import Replica
from pruning.evaluation.scoring import score
from pruning.evaluation.workload import Split, Workload
from pruning.export import load
from pruning.export.names import LOADER, MODEL, PACKED
from pruning.export.packing import as_bytes, write_packed
from pruning.metrics.catalog import Scores
from pruning.models.checkpoints import State
from pruning.models.outputs import ModelInput, forward
from pruning.models.ties import tie

_TIMINGS, _TIMING_SECONDS = 15, 0.4


def write_checkpoint(workload: Workload, rung: Path | None, folder: Path) -> State:
    """Write the dense model with the rung's weights in place. Returns the state as read back from the packed file."""
    state = dict(workload.dense.state)
    changed = load_file(rung) if rung else {}
    for names in workload.dense.tied:
        state |= dict.fromkeys(names, next((changed[name] for name in names if name in changed), state[names[0]]))
    (folder / MODEL).parent.mkdir(parents=True)
    _write_full_size(state, workload, folder / MODEL)
    write_packed(state, workload.dense.tied, folder / PACKED)
    shutil.copyfile(load.__file__, folder / LOADER)
    for name in (MODEL, PACKED):
        reloaded = load.read_state(folder / name)
        if reloaded.keys() != state.keys() or not all(as_bytes(reloaded[k]).equal(as_bytes(state[k])) for k in state):
            raise JobError(f"{name} did not read back as it was written. Check the disk, and run the job again.")
    return reloaded


def _write_full_size(state: State, workload: Workload, path: Path) -> None:
    """Tied tensors stand under each of their keys, so that a strict load works. `from_pretrained` wants them once."""
    aliases = {alias: name for name, *others in workload.dense.tied for alias in others}
    header = {"format": "pt"}
    if workload.dense.by_keywords and aliases:
        state = {name: tensor for name, tensor in state.items() if name not in aliases}
        header["evoprune"] = json.dumps({"format": load.PACKED_FORMAT, "tied": aliases})
    shared = aliases.keys() | workload.dense.overlapping
    save_file(
        {name: t.contiguous().clone() if name in shared else t.contiguous() for name, t in state.items()}, path, header
    )


def reload(workload: Workload, folder: Path) -> nn.Module:
    """A new model filled from the packed file, as a user would fill it."""
    model = load.load_pruned(workload.dense.source.build().cpu(), folder / PACKED)
    tie(model, workload.dense.tied)
    model.eval()
    return model


def score_reloaded(folder: Path, split: Split, replica: Replica) -> Scores:
    return score(replica, reload(replica.workload, folder).to(replica.device), split, decode=True)


def measure_latency(folder: Path, batch_size: int, threads: int, replica: Replica) -> dict[str, Any]:
    """Median milliseconds per batch. The two models take turns, so that they meet the same noise."""
    x = max((each.x for each in islice(replica.batches("search"), 8)), key=len)
    batch = x[torch.arange(batch_size) % len(x)]
    models = {"dense": replica.dense, "pruned": reload(replica.workload, folder).to(replica.device)}
    timings: dict[str, list[float]] = {name: [] for name in models}
    before, started = torch.get_num_threads(), time.perf_counter()
    torch.set_num_threads(threads)
    try:
        for turn in range(1 + _TIMINGS):
            for name, model in models.items():
                timings[name].append(_milliseconds(model, batch, replica.device))
            if turn and time.perf_counter() - started > _TIMING_SECONDS:
                break
    finally:
        torch.set_num_threads(before)
    return {name: statistics.median(each[1:]) for name, each in timings.items()}  # The first turn only warms up.


def _milliseconds(model: nn.Module, batch: ModelInput, device: torch.device) -> float:
    started = time.perf_counter()
    forward(model, batch)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - started) * 1000
