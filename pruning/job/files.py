"""Scoring and timing the files that a job wrote."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from evoprune.pruning.compression.channels.cutting import axis_masks
from evoprune.pruning.compression.channels.levels import KEPT
from evoprune.pruning.export.base import CompressedModel
from evoprune.pruning.export.packed import Packed
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.outputs import forward
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import score
from evoprune.pruning.runtime.timing import hardware, in_turns, latency_batch, spread, using_threads
from evoprune.pruning.runtime.workload import Split, Workload
from evoprune.pruning.structures.channels import Channels
from evoprune.pruning.tasks.scores import Scores

_SECONDS = {False: 0.3, True: 1.5}  # of timing, by whether shapes have changed
_LEAST_CHANGE = 0.05


def compressed_model(workload: Workload, changed: State) -> CompressedModel:
    dense, structure = workload.dense, workload.structure
    attributes = dict(structure.attributes(changed).items() - structure.attributes(dense.state).items())
    settings = dict(structure.settings(changed).items() - structure.settings(dense.state).items())
    kept = {}
    if isinstance(structure, Channels) and KEPT in changed:
        kept = axis_masks(structure.plan.sets, changed[KEPT].split(structure.plan.dense_units), dense.state)
    return CompressedModel(dense, changed, attributes, settings, kept)


def reload(workload: Workload, folder: Path) -> nn.Module:
    return Packed().load(workload.dense, folder)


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
