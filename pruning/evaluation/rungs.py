"""The calls that build and score rungs. A rung is final weights, in their stored dtype."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from pruning.errors import describe
from pruning.evaluation.candidates import Candidate
from pruning.evaluation.clock import Deadline
from pruning.evaluation.levels import to_stored, write_tensors
from pruning.evaluation.replica import Replica
from pruning.evaluation.workload import Split
from pruning.methods.distillation import distil
from pruning.metrics.catalog import Scores
from pruning.models.outputs import tensor_at


@dataclass(frozen=True)
class Rung:
    candidate: Candidate
    path: Path  # the weights that differ from the dense model's
    search: Scores
    guide: Scores
    hurried: bool  # whether the time limit cut its making short
    fixed_seconds: float  # what it took beside distillation


def build_rung(candidate: Candidate, path: Path, deadline: Deadline, thorough: bool, replica: Replica) -> Rung:
    """Refit, distil if the effort allows, and score on the search half. The held-out half plays no part."""
    workload = replica.workload
    tensors, hurried, started = {}, not thorough, time.time()
    for index, (weight, keep) in enumerate(zip(workload.weights, candidate.keeps, strict=True)):
        if keep < weight.nonzero:
            hurried |= deadline.passed()
            tensors[weight.name] = replica.levels.prune(index, keep, final=not hurried)
    replica.put(tensors)
    if tensors and workload.effort.distill_steps:
        lessons, paused = _Lessons(replica, deadline), time.time()
        tensors = _distilled(tensors, lessons, replica)
        started += time.time() - paused
        hurried |= lessons.hurried
    write_tensors(tensors, path)
    search = replica.score(replica.model, "search", divergence=True)
    guide = search if workload.guide == "search" else replica.score(replica.model, "guide", divergence=True)
    return Rung(candidate, path, search, guide, hurried, time.time() - started)


def score_rung(path: Path, split: Split, replica: Replica) -> Scores:
    replica.put(load_file(path))
    return replica.score(replica.model, split)


class _Lessons:
    """Calibration batches, round and round, for the planned steps or until the deadline."""

    def __init__(self, replica: Replica, deadline: Deadline) -> None:
        self._replica, self._deadline = replica, deadline
        self.hurried = False

    def __iter__(self) -> Iterator[tuple[float, Tensor, Callable[[], Tensor]]]:
        replica = self._replica
        steps, inputs = replica.workload.effort.distill_steps, replica.inputs("calibration")
        started, allowed = time.time(), max(self._deadline.remaining(), 1e-9)
        for step in range(steps):
            # Past half of the time allowed, the clock may overtake the steps, so that the schedule still ends gently.
            planned, timed = (step + 0.5) / steps, 2 * (time.time() - started) / allowed - 1
            self.hurried |= timed > planned
            if timed >= 1:
                return
            batch = step % len(inputs)
            yield max(planned, timed), inputs[batch], partial(replica.dense_outputs, "calibration", batch)


def _distilled(refitted: dict[str, Tensor], lessons: _Lessons, replica: Replica) -> dict[str, Tensor]:
    """The distilled weights if they are closer to the dense model on the probe, else those given. Leaves them in."""
    before = replica.divergence()
    parameters: dict[str, Tensor] = {name: tensor_at(replica.model, name) for name in refitted}
    try:
        distil(replica.model, list(parameters.values()), replica.workload.task, lessons, before)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        replica.notes.append(
            f"The model's gradients could not be computed ({describe(error)}), so it was not distilled."
        )
    else:
        distilled = {name: to_stored(parameters[name], tensor.dtype) for name, tensor in refitted.items()}
        replica.put(distilled)
        if replica.divergence() < before and all(tensor.isfinite().all() for tensor in distilled.values()):
            return distilled
    replica.put(refitted)
    return refitted
