"""The calls that make checkpoints. A checkpoint is a recipe's final weights, in their stored dtypes, in a file.

Each is scored on the search data as it is made. The held-out data plays no part here.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import TypeVar

from safetensors.torch import load_file

from evoprune.pruning.compression.base import Recipe, Refit, to_stored
from evoprune.pruning.compression.member import Member
from evoprune.pruning.compression.quantization.quantizer import Quantizer
from evoprune.pruning.models.checkpoints import State
from evoprune.pruning.models.outputs import tensor_at
from evoprune.pruning.models.precision import in_bfloat16
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.memory import write_tensors
from evoprune.pruning.runtime.placement import HOST
from evoprune.pruning.runtime.scoring import probe_divergence, score
from evoprune.pruning.spec.errors import SpecError, describe, is_out_of_memory
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.training.distillation import distill, trains_in_bfloat16
from evoprune.pruning.training.loop import TrainingRun
from evoprune.pruning.training.recovery import Recovery, recover
from evoprune.pruning.training.retraining import Retraining, retrain

T = TypeVar("T")
_PROBE_NOISE = 3.0  # over the root of its rows: by that share a classifier's divergence on the probe may mislead
# Long training chooses among this many times the weights better than a refit does: by 15% in divergence on LeNet-300.
_GRADUAL_SPAN, _LEAST_GRADUAL_STEPS = 2.5, 300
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
    steps: int = 0  # of its own recovery
    distilled: bool = False  # whether distillation was tried and helped
    parent: Recipe | None = None  # of the checkpoint that it was pruned from, in place of the dense model
    # In progressive narrowing: the effort of its pass, and the checkpoints between the dense model and it.
    effort: str | None = None
    ancestors: tuple["Checkpoint", ...] = ()


def build(
    start: Path | None, thorough: bool, recipe: Recipe, path: Path, deadline: Deadline, member: Member
) -> Checkpoint:
    """Refit and distil, starting from that checkpoint or from the dense model."""
    started = time.time()
    member.release_search_memory()
    refit = Refit("full", deadline if thorough else Deadline(0))
    refitted = _set_aside(member.apply(member.sources.of(start), recipe, refit), path, member)
    late = refit.deadline.passed()
    checkpoint = _distilled(recipe, refitted, path, member.workload.plan.distill_steps, deadline, started, member)
    return replace(checkpoint, cut_short=checkpoint.cut_short or late)


def build_child(parent: Checkpoint, recipe: Recipe, path: Path, deadline: Deadline, member: Member) -> Checkpoint:
    """Prune a slightly larger checkpoint further. The child inherits its distillation, so it needs less of its own."""
    started = time.time()
    # The parent's layers see nearly the dense model's inputs, so those statistics serve.
    source = replace(member.sources.of(parent.path), folder=member.sources.dense.folder, facts={})
    share = min(1.0, _LEAST_CHILD_SHARE + math.log(parent.recipe.cost / recipe.cost))
    steps = math.ceil(share * member.workload.plan.distill_steps)
    refitted = _set_aside(member.apply(source, recipe, Refit("short")), path, member)
    return replace(_distilled(recipe, refitted, path, steps, deadline, started, member), parent=parent.recipe)


def _set_aside(tensors: State, path: Path, member: Member) -> Callable[[], State]:
    """A way to get them back. Where training needs the host's memory, they wait in a file that only the leader has."""
    seat = member.worker.seat
    if member.worker.device != HOST or not member.workload.plan.distill_steps or (seat and seat.rank):
        return lambda: tensors
    write_tensors(tensors, path)
    return partial(load_file, path)


def build_retrained(
    start: Path, settings: Retraining, recipe: Recipe, path: Path, deadline: Deadline, member: Member
) -> Checkpoint:
    """Where training diverges, the checkpoint's scores say so. Its weights may then not be finite."""
    source = member.sources.of(start)
    quantizer = member.quantizer(recipe)
    tensors = (
        member.apply(source, recipe, Refit("full")) if settings.refits else quantizer.before_training(source.changed)
    )
    member.student.load(tensors)
    try:
        trained, epochs, cut_short = retrain(member, source, recipe, settings, deadline, quantizer)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise SpecError(
            f"the model could not be trained ({describe(error)}). Make it differentiable, or drop epochs.",
            field="epochs",
        ) from error
    started = time.time()
    write_tensors(quantizer.finished(tensors | _stored(trained, member), was_trained=True), path)
    checkpoint = open_checkpoint(recipe, path, member)
    return replace(checkpoint, cut_short=cut_short, untrained_seconds=time.time() - started, epochs=epochs)


def build_recovered(
    base: Checkpoint | None, recipe: Recipe, effort: str, work: float, path: Path, deadline: Deadline, member: Member
) -> Checkpoint:
    """Cut that checkpoint or the dense model, and distil at length. `work` is over that of a normal round."""
    quantizer = member.quantizer(recipe)
    tensors, run = _recovered(base, recipe, work, deadline, quantizer, member)
    write_tensors(quantizer.finished(tensors, was_trained=run.steps > 0), path)
    checkpoint = replace(open_checkpoint(recipe, path, member), steps=run.steps, cut_short=run.cut_short)
    return descended_from(base, effort, checkpoint)


def descended_from(base: Checkpoint | None, effort: str, checkpoint: Checkpoint) -> Checkpoint:
    return replace(checkpoint, effort=effort, ancestors=(*base.ancestors, base) if base else ())


def try_briefly(base: Checkpoint | None, recipe: Recipe, work: float, deadline: Deadline, member: Member) -> float:
    """The divergence that is left after that much recovery, on more rows than the search could afford."""
    quantizer = member.quantizer(recipe)
    tensors, run = _recovered(base, recipe, work, deadline, quantizer, member)
    member.student.load(tensors if run.steps else quantizer.nearest(tensors, tensors))
    with in_bfloat16(member.worker.device, member.workload.plan.search_in_bfloat16):
        split = member.workload.validation
        divergence = score(member.student, member.teacher, split, metrics=False, divergence=True, fast=True).divergence
    return math.inf if math.isnan(divergence) else divergence


def _recovered(
    base: Checkpoint | None, recipe: Recipe, work: float, deadline: Deadline, quantizer: Quantizer, member: Member
) -> tuple[State, TrainingRun]:
    """The tensors that differ from the dense model's. They are only refitted where training fails or does harm."""
    member.release_search_memory()
    source = member.sources.of(base.path if base else None)
    first = refitted = member.apply(source, recipe, Refit("full"))
    damage = _probed(quantizer.nearest(refitted, refitted), member)
    settings = Recovery.planned(member, recipe, refitted, work, damage, 1 + len(base.ancestors) if base else 0)
    if member.compression.prunes_gradually and settings.steps >= _LEAST_GRADUAL_STEPS:
        first, settings = (
            member.apply(source, _looser(recipe, member), Refit("short")),
            replace(settings, prunes_to=recipe),
        )

    def attempt(bfloat16: bool) -> tuple[list[str], TrainingRun]:
        member.student.load(first)
        return recover(member, settings, deadline, bfloat16, quantizer)

    names, run = _in_some_precision(attempt, damage, member) or ([], TrainingRun(0, cut_short=False))
    trained = refitted | _stored(names, member)
    if not names or not _is_finite(names, member):
        return refitted, replace(run, steps=0)
    # On few rows training also forgets, and weights half way back lose less (WiSE-FT; Wortsman and others, 2022).
    start = member.workload.dense.state | refitted
    halfway = trained | {
        n: trained[n].lerp(start[n].to(trained[n]), 0.5) for n in names if start[n].is_floating_point()
    }
    choices = [trained] if quantizer.rounds_in_training or settings.prunes_to else [trained, halfway]
    left, best = min(((_probed(each, member), each) for each in choices), key=itemgetter(0))
    noise = 1 + min(_PROBE_NOISE / math.sqrt(len(member.workload.splits["probe"])), 0.25)
    return (best, run) if left < noise * damage else (refitted, replace(run, steps=0))


def _looser(recipe: Recipe, member: Member) -> Recipe:
    pairs = zip(member.compression.decisions, recipe.options, strict=True)
    options = (kept if each.is_precision else min(int(_GRADUAL_SPAN * kept), each.options[-1]) for each, kept in pairs)
    return member.compression.recipe(tuple(options))


def _probed(tensors: State, member: Member) -> float:
    member.student.load(tensors)
    return probe_divergence(member)


def _in_some_precision(attempt: Callable[[bool], T], damage: float, member: Member) -> T | None:
    """In bfloat16 if that is near enough. Its trial is one forward pass, so training may still fail in it."""
    for bfloat16 in (True, False) if trains_in_bfloat16(member, damage) else (False,):
        try:
            return attempt(bfloat16)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            member.student.is_training = False
            cause = describe(error)
    member.worker.warnings.append(f"The model's gradients could not be computed ({cause}), so it was not distilled.")
    return None


def open_checkpoint(recipe: Recipe, path: Path, member: Member) -> Checkpoint:
    """Score the tensors in that file."""
    workload, student, tensors = member.workload, member.student, load_file(path)
    student.load(tensors)
    search = validation = score(student, member.teacher, "search", divergence=True, decode=workload.decodes, fast=True)
    if workload.validation != "search":
        validation = score(student, member.teacher, workload.validation, divergence=True, fast=True)
    finite = math.isfinite(search.divergence) and _is_finite(tensors.keys() & workload.dense.state.keys(), member)
    weights = [tensor_at(student.model, weight.name) for weight in member.compression.weights]
    sound = finite and all(weight.any() for weight in weights if weight.numel())
    nonzero = sum(int(parameter.count_nonzero()) for parameter in student.model.parameters())
    return Checkpoint(recipe, path, nonzero, sound, search, validation)


def _distilled(
    recipe: Recipe,
    refitted: Callable[[], State],
    path: Path,
    steps: int,
    deadline: Deadline,
    started: float,
    member: Member,
) -> Checkpoint:
    """The checkpoint from the refitted tensors, distilled if that brings it closer to the dense model."""
    trainable = {weight.name for weight in member.compression.weights}
    if member.compression.changes_shapes or member.compression.quantization:
        trainable.update(member.workload.vectors)  # They are cut or rounded too, and so no longer the input's anyway.
    names = sorted(name for name, tensor in refitted().items() if name in trainable and tensor.numel())
    distilled, cut_short, quantizer = None, False, member.quantizer(recipe)
    if steps and names:
        paused = time.time()
        distilled, cut_short = _distill(refitted, names, steps, deadline, quantizer, member)
        started += time.time() - paused
    helped = distilled is not None
    write_tensors(quantizer.finished(distilled or refitted(), was_trained=helped), path)
    del distilled  # Scoring needs the room.
    checkpoint = open_checkpoint(recipe, path, member)
    return replace(checkpoint, cut_short=cut_short, untrained_seconds=time.time() - started, distilled=helped)


def _distill(
    refitted: Callable[[], State],
    names: list[str],
    steps: int,
    deadline: Deadline,
    quantizer: Quantizer,
    member: Member,
) -> tuple[State | None, bool]:
    """The tensors if it helped, and whether the deadline had a say."""
    before = _probed(quantizer.nearest(refitted(), names), member)

    def attempt(bfloat16: bool) -> TrainingRun:
        member.student.load(refitted())
        return distill(member, names, steps, before, deadline, bfloat16, quantizer)

    run = _in_some_precision(attempt, before, member)
    if run is None:
        return None, False
    is_finite, distilled = _is_finite(names, member), refitted() | _stored(names, member)
    return distilled if is_finite and _probed(distilled, member) < before else None, run.cut_short


def _is_finite(names: Iterable[str], member: Member) -> bool:
    """Whether the student's tensors of those names are. They are on the device already."""
    return all(tensor_at(member.student.model, name).isfinite().all() for name in names)


def _stored(names: list[str], member: Member) -> State:
    dense = member.workload.dense.state
    return {name: to_stored(tensor_at(member.student.model, name), dense[name].dtype) for name in names}
