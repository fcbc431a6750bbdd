"""Writing the checkpoint, and measuring what was written."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file
from torch import nn

from evoprune.pruning.export import load
from evoprune.pruning.export.names import LOADER, MODEL, PACKED
from evoprune.pruning.export.packing import as_bytes, metadata, write_packed
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.outputs import forward
from evoprune.pruning.models.ties import tie
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import score
from evoprune.pruning.runtime.timing import hardware, in_turns, latency_batch, spread, using_threads
from evoprune.pruning.runtime.workload import Split, Workload
from evoprune.pruning.spec.errors import JobError
from evoprune.pruning.tasks.scores import Scores

_SECONDS = {False: 0.3, True: 1.5}  # of timing, by whether shapes have changed
_LEAST_CHANGE = 0.05


def write_checkpoint(workload: Workload, rung: Path | None, folder: Path) -> State:
    """Write the dense model with the rung's weights in place.

    Returns the state as read back from the packed file, and whatever else the rung holds.
    """
    state = dict(workload.dense.state)
    changed = load_file(rung) if rung else {}
    for names in workload.dense.tied:
        state |= dict.fromkeys(names, next((changed[name] for name in names if name in changed), state[names[0]]))
    (folder / MODEL).parent.mkdir(parents=True)
    reshaping = _reshaping(state, workload)
    _write_full_size(state, workload, reshaping, folder / MODEL)
    write_packed(state, workload.dense.tied, folder / PACKED, reshaping)
    shutil.copyfile(load.__file__, folder / LOADER)
    for name in (MODEL, PACKED):
        reloaded = load.read_state(folder / name)
        if reloaded.keys() != state.keys() or not all(as_bytes(reloaded[k]).equal(as_bytes(state[k])) for k in state):
            raise JobError(f"{name} did not read back as it was written. Check the disk, and run the job again.")
    return changed | reloaded


def _reshaping(state: State, workload: Workload) -> dict[str, Any] | None:
    dense, structure = workload.dense.state, workload.structure
    resized = {name: list(tensor.shape) for name, tensor in dense.items() if tensor.shape != state[name].shape}
    attributes = dict(sorted(structure.attributes(state).items() - structure.attributes(dense).items()))
    return {"resized": resized, "attributes": attributes} if resized else None


def _write_full_size(state: State, workload: Workload, reshaping: dict[str, Any] | None, path: Path) -> None:
    """Tied tensors stand under each of their keys, so that a strict load works. `from_pretrained` wants them once."""
    aliases = {alias: name for name, *others in workload.dense.tied for alias in others}
    header = {"format": "pt"} | (metadata({}, reshaping) if reshaping else {})
    if workload.dense.by_keywords and aliases:
        state = {name: tensor for name, tensor in state.items() if name not in aliases}
        header |= metadata({"tied": aliases}, reshaping)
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


def measure_latency(folder: Path, threads: int, replica: Replica) -> dict[str, Any]:
    """The report's `latency`. A speed-up or a slowing counts as such only if three turns in four show it."""
    x, workload = latency_batch(replica), replica.workload
    models = {"dense": replica.dense, "pruned": reload(workload, folder).to(replica.device)}
    with using_threads(threads):
        calls = {name: partial(forward, model, x) for name, model in models.items()}
        timings = in_turns(calls, replica.device, _SECONDS[workload.structure.reshapes])
    speedup = spread(np.divide(timings["dense"], timings["pruned"]))
    clear = len(timings["dense"]) > 2 and abs(speedup["median"] - 1) > _LEAST_CHANGE
    return {
        "hardware": hardware(replica.device),
        "batch_size": len(x),
        "threads": threads,
        "turns": len(timings["dense"]),
        **{f"{name}_ms": spread(each) for name, each in timings.items()},
        "speedup": speedup,
        "faster": clear and speedup["low"] > 1 and workload.structure.reshapes,
        "slower": clear and speedup["high"] < 1,
    }
