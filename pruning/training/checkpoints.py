"""The calls that make checkpoints. A checkpoint is a recipe's final weights, in their stored dtypes, in a file.

Each is scored on the search data as it is made. The held-out data plays no part here.
"""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from evoprune.pruning.compression.base import Recipe, Refit, to_stored
from evoprune.pruning.compression.composition import Member
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.outputs import tensor_at
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.memory import write_tensors
from evoprune.pruning.runtime.scoring import probe_divergence, score
from evoprune.pruning.spec.errors import SpecError, describe
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.training.distillation import distill, trains_in_bfloat16
from evoprune.pruning.training.retraining import Retraining, retrain

_LEAST_CHILD_SHARE = 0.3  # of the distillation's steps. The log of the cut in cost is added to it.


@dataclass(frozen=True)
class Checkpoint:
    recipe: Recipe
    path: Path  # of the tensors that differ from the dense model's
    nonzero: int  # of all parameters
    sound: bool  # whether its weights and outputs are finite, and no layer is empty
    search: Scores
    validation: Scores
    cut_short: bool = False  # by the time limit
    untrained_seconds: float = 0.0  # what it took beside training, which a time limit cannot shorten
    epochs: float = 0.0  # of retraining
    distilled: bool = False  # whether distillation was tried and helped
    parent: Recipe | None = None  # of the checkpoint that it was pruned from, in place of the dense model


def build(
    start: Path | None, thorough: bool, recipe: Recipe, path: Path, deadline: Deadline, member: Member
) -> Checkpoint:
    """Refit and distil, starting from that checkpoint or from the dense model."""
    started = time.time()
    member.release_search_memory()
    refit = Refit("full", deadline if thorough else Deadline(0))
    write_tensors(member.apply(member.sources.of(start), recipe, refit), path)
    late = refit.deadline.passed()
    checkpoint = _distilled(recipe, path, member.workload.plan.distill_steps, deadline, started, member)
    return replace(checkpoint, cut_short=checkpoint.cut_short or late)


def build_child(parent: Checkpoint, recipe: Recipe, path: Path, deadline: Deadline, member: Member) -> Checkpoint:
    """Prune a slightly larger checkpoint further. The child inherits its distillation, so it needs less of its own."""
    started = time.time()
    # The parent's layers see nearly the dense model's inputs, so those statistics serve.
    source = replace(member.sources.of(parent.path), folder=member.sources.dense.folder, facts={})
    write_tensors(member.apply(source, recipe, Refit("short")), path)
    share = min(1.0, _LEAST_CHILD_SHARE + math.log(parent.recipe.cost / recipe.cost))
    steps = math.ceil(share * member.workload.plan.distill_steps)
    return replace(_distilled(recipe, path, steps, deadline, started, member), parent=parent.recipe)


def build_retrained(
    start: Path, settings: Retraining, recipe: Recipe, path: Path, deadline: Deadline, member: Member
) -> Checkpoint:
    """Where training diverges, the checkpoint's scores say so. Its weights may then not be finite."""
    source = member.sources.of(start)
    tensors = member.apply(source, recipe, Refit("full")) if settings.refits else source.changed
    member.student.load(tensors)
    try:
        trained, epochs, cut_short = retrain(member, source, recipe, settings, deadline)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise SpecError(
            f"epochs: the model could not be trained ({describe(error)}). Make it differentiable, or drop epochs."
        ) from error
    started = time.time()
    write_tensors(tensors | _stored(trained, member), path)
    checkpoint = open_checkpoint(recipe, path, member)
    return replace(checkpoint, cut_short=cut_short, untrained_seconds=time.time() - started, epochs=epochs)


def open_checkpoint(recipe: Recipe, path: Path, member: Member) -> Checkpoint:
    """Score the tensors in that file."""
    workload, student, tensors = member.workload, member.student, load_file(path)
    student.load(tensors)
    search = validation = score(student, member.teacher, "search", divergence=True, decode=workload.decodes, fast=True)
    if workload.validation != "search":
        validation = score(student, member.teacher, workload.validation, divergence=True, fast=True)
    finite = math.isfinite(search.divergence) and all(tensor.isfinite().all() for tensor in tensors.values())
    sound = finite and all(tensor_at(student.model, weight.name).any() for weight in member.compression.weights)
    nonzero = sum(int(parameter.count_nonzero()) for parameter in student.model.parameters())
    return Checkpoint(recipe, path, nonzero, sound, search, validation)


def _distilled(
    recipe: Recipe, path: Path, steps: int, deadline: Deadline, started: float, member: Member
) -> Checkpoint:
    """The checkpoint from the refitted tensors in `path`, distilled if that brings it closer to the dense model."""
    trainable = {weight.name for weight in member.compression.weights}
    if member.compression.changes_shapes:  # Biases and scales are cut too, so they are no longer the input's anyway.
        trainable.update(member.workload.vectors)
    names = [name for name in load_file(path) if name in trainable]
    helped = cut_short = False
    if steps and names:
        paused = time.time()
        helped, cut_short = _distill_file(path, names, steps, deadline, member)
        started += time.time() - paused
    checkpoint = open_checkpoint(recipe, path, member)
    return replace(checkpoint, cut_short=cut_short, untrained_seconds=time.time() - started, distilled=helped)


def _distill_file(path: Path, names: list[str], steps: int, deadline: Deadline, member: Member) -> tuple[bool, bool]:
    """Whether it helped, and whether the deadline had a say. The refitted tensors wait in the file, not in memory."""
    member.student.load(load_file(path))
    before = probe_divergence(member)
    # The trial of bfloat16 is one forward pass, so training may still fail in it.
    for bfloat16 in (True, False) if trains_in_bfloat16(member, before) else (False,):
        member.student.load(load_file(path))
        try:
            run = distill(member, names, steps, before, deadline, bfloat16)
            break
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = describe(error)
    else:
        member.worker.warnings.append(
            f"The model's gradients could not be computed ({cause}), so it was not distilled."
        )
        return False, False
    distilled = load_file(path) | _stored(names, member)
    member.student.load(distilled)
    helped = probe_divergence(member) < before and all(distilled[name].isfinite().all() for name in names)
    if helped:
        write_tensors(distilled, path)
    return helped, run.cut_short


def _stored(names: list[str], member: Member) -> State:
    dense = member.workload.dense.state
    return {name: to_stored(tensor_at(member.student.model, name), dense[name].dtype) for name in names}
