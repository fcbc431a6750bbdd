"""The stages of a job that changes shapes: from progressive narrowing, or from given rates, to the result."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from evoprune.pruning.compression.base import Recipe, Refit
from evoprune.pruning.compression.member import Member
from evoprune.pruning.report.outcome import Recovered, Searched, Selection
from evoprune.pruning.runtime.scoring import score
from evoprune.pruning.search.context import Search, SearchContext
from evoprune.pruning.search.given import GivenRates
from evoprune.pruning.search.limits import measured
from evoprune.pruning.search.narrowing_round import Narrowed, NarrowingRounds, Pass
from evoprune.pruning.search.progressive import Progression
from evoprune.pruning.search.store import CheckpointStore
from evoprune.pruning.spec.errors import JobError
from evoprune.pruning.tasks.budgets import ESTIMATE, BudgetCheck
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.training.checkpoints import Checkpoint, build_recovered
from evoprune.pruning.verification.choice import smallest_within_bound, smallest_within_estimate
from evoprune.pruning.verification.held_out import HeldOutTest, Trial


def narrow(
    context: SearchContext, store: CheckpointStore, search: Search, check: BudgetCheck | None
) -> tuple[Searched, list[Narrowed]]:
    rounds = NarrowingRounds(context, store, search, check)
    made, records = Progression(context, rounds, check).run(), context.snapshots.state.searches
    generations = sum(record.evolution.ncs.generation for record in records if record.evolution)
    evaluations = sum(record.evaluations for record in records)
    return Searched(rounds.first, generations, evaluations, rounds.search_seconds), made


def choose(context: SearchContext, made: list[Narrowed], held_out: HeldOutTest) -> Selection:
    """The smallest checkpoint that holds the budget, or under a target the one that is closest to the dense model."""
    checkpoints = [each.checkpoint for each in made if each.checkpoint.sound]
    chosen: Trial | None
    if not context.spec.budget:
        (chosen,) = held_out.measure([_closest(context, [each.checkpoint for each in made if each.is_final], held_out)])
    elif context.spec.confidence > ESTIMATE:
        chosen = smallest_within_bound(checkpoints, held_out)
    else:
        chosen = smallest_within_estimate(checkpoints, held_out)
    origin = next(each.origin for each in made if chosen is None or each.checkpoint is chosen.checkpoint)
    return _selection(context, origin, chosen, checkpoints, held_out)


def _closest(context: SearchContext, finals: list[Checkpoint], held_out: HeldOutTest) -> Checkpoint:
    finals = [each for each in finals if each.sound]
    if not finals:
        raise JobError(f"At the target {context.spec.target} the model's outputs are not numbers. Give a milder one.")
    if limit := context.limit:  # The closest tends to be the slowest or the largest, so they are measured once more.
        taken: Sequence[float] = held_out.file_bytes(finals) or measured(context, limit, [e.recipe for e in finals])
        finals = [each for each, amount in zip(finals, taken, strict=True) if amount <= max(limit.amount, min(taken))]
    return min(finals, key=lambda each: each.validation.divergence)


def build_given(
    context: SearchContext, store: CheckpointStore, given: GivenRates, held_out: HeldOutTest
) -> tuple[Searched, Selection]:
    """A point of a frontier is built as it was, round by round. Other rates are cut at once, with a pass's work."""
    began, plan = time.time(), context.evaluator.workload.plan
    settings = Pass.of(given.lineage["effort"] if given.lineage else context.spec.effort, plan)
    work = settings.round_work if given.lineage else settings.round_work * settings.rounds
    recipes, base = [*given.ancestors(context.space), context.space.recipe(given.point(context.space))], None
    for done, recipe in enumerate(recipes):
        if base:  # Whatever the rates say, a checkpoint cannot get back what its parent has lost.
            space = store.space_on(base)
            recipe = space.recipe(space.point(recipe.rates))
        build = partial(build_recovered, base, recipe, settings.effort, work)
        end = context.clock.share(0.9 / (len(recipes) - done))
        (base,) = store.kept_together(1 + done, base, settings.effort, [build], end, lambda _: None)
    assert base is not None
    (trial,) = held_out.test([base]) if context.check else held_out.measure([base])
    searched = Searched(given.search(context), 0, 0, time.time() - began)
    return searched, replace(_selection(context, "given", trial, [base], held_out), built=len(recipes))


def _selection(
    context: SearchContext, origin: str, chosen: Trial | None, built: list[Checkpoint], held_out: HeldOutTest
) -> Selection:
    recovered = recovery_of(context, chosen.checkpoint) if chosen else None
    frontier = sorted(built, key=lambda each: -each.recipe.cost)
    return Selection(origin, chosen, None, frontier, held_out.trials, len(built), 0.0, recovered)


def recovery_of(context: SearchContext, checkpoint: Checkpoint) -> Recovered:
    lineage = (*checkpoint.ancestors, checkpoint)
    (before,) = context.evaluator.pool.run([partial(_scores_without_recovery, checkpoint.recipe)])
    return Recovered(before, len(lineage), sum(each.steps for each in lineage))


def _scores_without_recovery(recipe: Recipe, member: Member) -> Scores:
    tensors = member.apply(member.sources.dense, recipe, Refit("full"))
    member.student.load(member.quantizer(recipe).nearest(tensors, tensors))
    return score(member.student, member.teacher, "search", divergence=True, decode=member.workload.decodes, fast=True)
