"""The call that retrains a rung's weights while it tightens their masks to a candidate's counts."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from evoprune.pruning.evaluation.candidates import Candidate
from evoprune.pruning.evaluation.levels import to_stored
from evoprune.pruning.evaluation.rungs import Rung, finish_rung
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.outputs import differentiable, tensor_at
from evoprune.pruning.retraining.lessons import Lessons
from evoprune.pruning.retraining.optimiser import Entries, Optimiser
from evoprune.pruning.retraining.settings import Training
from evoprune.pruning.retraining.trained import tracking_statistics
from evoprune.pruning.retraining.units import clear_idle
from evoprune.pruning.runtime.clock import Deadline, paced
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.spec.errors import SpecError, describe

_WARMED_UP, _COOLING_FROM, _TIGHT_BY = 0.05, 0.4, 0.6  # shares of the steps
_TIGHTENINGS = 50
_LEAST_NORM_ROWS = 8
_REPORTS = 10


def retrain(
    start: Path, training: Training, candidate: Candidate, path: Path, deadline: Deadline, replica: Replica
) -> Rung:
    """Where training diverges, the rung's scores say so: its weights may then not be finite."""
    workload = replica.workload
    replica.start_from(start)
    untrained = replica.base | (replica.levels.final(candidate.keeps) if training.refits else {})
    replica.put(untrained)
    carried = {name: untrained[name] for name in untrained.keys() - {weight.name for weight in workload.weights}}
    del untrained
    lessons = Lessons(replica, training.batch_size, training.round, training.damage)
    names = [*(weight.name for weight in workload.weights), *workload.vectors]
    tracked = workload.vectors if training.batch_size >= _LEAST_NORM_ROWS else []
    try:
        with (
            differentiable(replica.model, [tensor_at(replica.model, name) for name in names]),
            tracking_statistics(replica.model, tracked) as buffers,
        ):
            optimiser = Optimiser(_entries(training, replica), training.optimizer, training.clip_norm)
            steps, hurried = _train(optimiser, lessons, training, candidate, deadline, replica)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise SpecError(
            f"epochs: the model could not be trained ({describe(error)}). Make it differentiable, or drop epochs."
        ) from error
    began = time.time()
    names += [name for name in buffers if name in workload.dense.state]
    replica.put(carried | _stored(names, replica))
    for each in () if workload.structure.reshapes else optimiser.entries[len(workload.weights) :]:
        clear_idle(replica, each.tensor, each.places[~each.reached & (each.values != 0)])
    rung = finish_rung(candidate, carried | _stored(names, replica), path, hurried, began, replica)
    whole = steps == _planned_steps(training, lessons)
    return replace(rung, epochs=training.epochs if whole else steps / lessons.steps_per_epoch)


def _planned_steps(training: Training, lessons: Lessons) -> int:
    return max(1, round(training.epochs * lessons.steps_per_epoch))


def _stored(names: list[str], replica: Replica) -> State:
    state = replica.workload.dense.state
    return {name: to_stored(tensor_at(replica.model, name), state[name].dtype) for name in names}


def _entries(training: Training, replica: Replica) -> list[Entries]:
    weights = [tensor_at(replica.model, weight.name) for weight in replica.workload.weights]
    sizes = [float(each.detach().norm() / each.count_nonzero().clamp(min=1).sqrt()) or 1.0 for each in weights]

    def entries(tensor: Tensor, allowed: Tensor, size: float, decays: bool) -> Entries:
        places = allowed.detach().flatten().nonzero().flatten()
        return Entries(tensor, places, training.peak_rate(size), training.decay(size) if decays else 0.0)

    zeros_from = replica.model if replica.workload.structure.reshapes else replica.dense
    vectors = [[tensor_at(model, name) for model in (replica.model, zeros_from)] for name in replica.workload.vectors]
    return [
        *(entries(weight, weight, size, decays=True) for weight, size in zip(weights, sizes, strict=True)),
        *(entries(vector, dense, min(sizes), decays=False) for vector, dense in vectors),
    ]


def _train(
    optimiser: Optimiser,
    lessons: Lessons,
    training: Training,
    candidate: Candidate,
    deadline: Deadline,
    replica: Replica,
) -> tuple[int, bool]:
    """Returns the steps taken, and whether the deadline had a say."""
    tensors = [each.tensor for each in optimiser.entries]
    tightening = _tighten(optimiser.entries if replica.workload.structure.tightens else [], candidate)
    tightened, reported, hurried = 0, 0, False
    schedule = paced(_planned_steps(training, lessons), deadline)
    for (done, late), (batch, outputs, dense) in zip(schedule, lessons, strict=False):
        hurried |= late
        replica.tidy()
        scores, slope = replica.workload.task.lesson(outputs, dense, batch.y, training.labelled)
        gradients = torch.autograd.grad(scores, tensors, slope, allow_unused=True, materialize_grads=True)
        optimiser.step(
            [each.to_dense() for each in gradients], min(done / _WARMED_UP, 1, (1 - done) / (1 - _COOLING_FROM))
        )
        while tightened < min(done / _TIGHT_BY, 1) * _TIGHTENINGS:
            tightened = next(tightening)
        if reported < (reported := int(done * _REPORTS)):
            replica.report(reported / _REPORTS)
            if not all(each.values.isfinite().all() for each in optimiser.entries):
                break
    for _ in tightening:
        pass
    return optimiser.steps, hurried


def _tighten(entries: list[Entries], candidate: Candidate) -> Iterator[int]:
    """Fast at first, while many weights are still redundant, and ever more slowly."""
    counts = [len(each.places) for each in entries]
    for turn in range(1, _TIGHTENINGS + 1):
        for each, count, keep in zip(entries, counts, candidate.keeps, strict=False):
            each.shrink_to(round(keep * (count / keep) ** ((1 - turn / _TIGHTENINGS) ** 2)))
        for each in entries:
            each.reached.zero_()
        yield turn
