"""The calls that build and score rungs. A rung is final weights, in their stored dtype."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from evoprune.pruning.compression.sparsity.distillation import distil
from evoprune.pruning.data.examples import Batch
from evoprune.pruning.evaluation.candidates import Candidate
from evoprune.pruning.evaluation.levels import levels_folder, to_stored, write_tensors
from evoprune.pruning.evaluation.rounding import bfloat16_will_do
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.outputs import tensor_at
from evoprune.pruning.runtime.clock import Deadline, paced
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import probe_divergence, score
from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.spec.errors import describe
from evoprune.pruning.tasks.scores import Scores

_LEAST_BRANCH_SHARE = 0.3  # of the distillation's steps. The log of the cut in cost is added to it.


@dataclass(frozen=True)
class Rung:
    candidate: Candidate
    path: Path  # the tensors that differ from the dense model's
    nonzero: int  # of all parameters
    sound: bool  # whether its weights and outputs are finite, and no layer is empty
    search: Scores
    guide: Scores
    hurried: bool  # whether the time limit cut its making short
    fixed_seconds: float  # what it took beside distillation or retraining
    epochs: float = 0.0  # for which it was retrained
    distilled: bool = False  # whether that was tried and helped
    trunk: Candidate | None = None  # the rung that it was cut from, if it is a branch


def build_rung(
    base: Path | None, thorough: bool, candidate: Candidate, path: Path, deadline: Deadline, replica: Replica
) -> Rung:
    """Refit, distil if the effort allows, and score on the search half. The held-out half plays no part."""
    replica.start_from(base)
    started = time.time()
    replica.make_room()
    tensors = replica.levels.final(candidate.keeps, lambda: not thorough or deadline.passed())
    lessons = _Lessons(replica, replica.workload.effort.distill_steps, deadline, not thorough or deadline.passed())
    return _polished(candidate, tensors, path, lessons, started, replica)


def build_branch(trunk: Rung, candidate: Candidate, path: Path, deadline: Deadline, replica: Replica) -> Rung:
    """Cut a rung from a more cautious one. It inherits that one's distillation, so it is quicker and usually better."""
    replica.start_from(None)
    started, tensors, effort = time.time(), load_file(trunk.path), replica.workload.effort
    workload = replica.workload.after(tensors)
    levels = workload.structure.levels(workload, replica.device, levels_folder(replica.scratch, None), replica.notes)
    tensors |= levels.final(candidate.keeps, near=True)
    share = min(1.0, _LEAST_BRANCH_SHARE + math.log(trunk.candidate.cost / candidate.cost))
    lessons = _Lessons(replica, math.ceil(share * effort.distill_steps), deadline, hurried=False)
    return replace(_polished(candidate, tensors, path, lessons, started, replica), trunk=trunk.candidate)


def _polished(
    candidate: Candidate, tensors: State, path: Path, lessons: "_Lessons", started: float, replica: Replica
) -> Rung:
    replica.put(replica.base | tensors)
    distilled = None
    if tensors and lessons.steps:
        paused = time.time()
        tensors = (distilled := _distilled(tensors, path, lessons, replica)) or load_file(path)
        started += time.time() - paused
    rung = finish_rung(candidate, replica.base | tensors, path, lessons.hurried, started, replica)
    return replace(rung, distilled=distilled is not None)


def finish_rung(
    candidate: Candidate, tensors: State, path: Path, hurried: bool, started: float, replica: Replica
) -> Rung:
    workload = replica.workload
    write_tensors(tensors, path)
    replica.put(tensors)
    search = score(replica, replica.model, "search", divergence=True, decode=workload.decodes)
    guide = search if workload.guide == "search" else score(replica, replica.model, "guide", divergence=True)
    nonzero = sum(int(parameter.count_nonzero()) for parameter in replica.model.parameters())
    sound = math.isfinite(search.divergence) and all(tensor.isfinite().all() for tensor in tensors.values())
    sound = sound and all(replica.parameter(index).any() for index in range(len(workload.weights)))
    return Rung(candidate, path, nonzero, sound, search, guide, hurried, time.time() - started)


def score_rung(path: Path, split: Split, replica: Replica) -> Scores:
    replica.put(load_file(path))
    return score(replica, replica.model, split, decode=replica.workload.decodes)


class _Lessons:
    """Calibration batches, round and round, for the planned steps or until the deadline."""

    def __init__(self, replica: Replica, steps: int, deadline: Deadline, hurried: bool) -> None:
        self._replica, self._deadline = replica, deadline
        self.steps, self.hurried = steps, hurried

    def taught(self, coarse: bool) -> Iterator[tuple[float, Batch, Tensor]]:
        """With the share of the steps that is done, and the dense outputs: if `coarse`, from bfloat16."""
        replica, batches = self._replica, self._replica.batches("calibration")
        passes = (zip(batches, replica.dense_outputs("calibration", coarse), strict=True) for _ in count())
        steps = paced(self.steps, self._deadline)
        for (done, late), (batch, dense) in zip(steps, chain.from_iterable(passes), strict=False):
            self.hurried |= late
            replica.tidy()
            yield done, batch, dense


def _distilled(refitted: State, waiting: Path, lessons: _Lessons, replica: Replica) -> State | None:
    """The distilled weights, if they are closer to the dense model on the probe.

    Those given are taken out of `refitted`, and wait in a file.
    """
    before = probe_divergence(replica)
    workload = replica.workload
    trained = {*(each.name for each in workload.weights), *(workload.vectors if workload.structure.reshapes else ())}
    write_tensors(refitted, waiting)
    parameters = {name: tensor_at(replica.model, name) for name in refitted if name in trained}
    for name in parameters:
        del refitted[name]
    try:
        _teach(list(parameters.values()), waiting, lessons, before, replica)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        replica.notes.append(
            f"The model's gradients could not be computed ({describe(error)}), so it was not distilled."
        )
    else:
        distilled = refitted | {
            name: to_stored(each, workload.dense.state[name].dtype) for name, each in parameters.items()
        }
        replica.put(replica.base | distilled)
        if probe_divergence(replica) < before and all(tensor.isfinite().all() for tensor in distilled.values()):
            return distilled
    return None


def _teach(parameters: list[Tensor], untaught: Path, lessons: _Lessons, damage: float, replica: Replica) -> None:
    """In bfloat16 if a trial allows it. The trial is one forward pass, so fp32 takes over if training fails in it."""
    task, effort, dense = replica.workload.task, replica.workload.effort, replica.workload.structure.reshapes
    if bfloat16_will_do(replica, damage, hurry=effort.large):
        try:
            return distil(replica.model, parameters, task, lessons.taught(effort.large), damage, effort, dense, True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            replica.model.zero_grad()
            replica.put(replica.base | load_file(untaught))
    return distil(replica.model, parameters, task, lessons.taught(False), damage, effort, dense, False)
