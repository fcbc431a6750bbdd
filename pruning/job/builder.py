"""Building the checkpoints of a ladder on the members, each once, and within the time limit."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from evoprune.pruning.compression.base import Options, Recipe
from evoprune.pruning.compression.member import Member, sharing_refits
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.teams import run_in_teams
from evoprune.pruning.search.context import SearchContext
from evoprune.pruning.search.given import can_be_child
from evoprune.pruning.training.checkpoints import Checkpoint, build, build_child

Build = Callable[[Recipe, Path, Deadline, Member], Checkpoint]
_TIME_SHARE = 0.22  # under a time limit: of what remains, for the checkpoints that are built at once
TESTING_MARGIN = 1.8  # A checkpoint's time with its test and some distillation, over its time without.


class Builder:
    """Builds a checkpoint when it is first needed. Its weights do not depend on when that is."""

    def __init__(self, context: SearchContext) -> None:
        self._pool, self._clock, self._plan = context.evaluator.pool, context.clock, context.evaluator.workload.plan
        self._compression, self._source = context.space.compression, context.evaluator.source
        self.built: dict[Options, Checkpoint] = {}
        self.ways: dict[Options, Build] = {}  # for those that are not refitted from the dense model
        self.seconds_each = 1e-3  # of wall time
        self._pair_seconds = 0.0  # for two, without their training
        # Thorough refits take about three times as long as the search's, and several of them must fit.
        refit_seconds = 3 * context.evaluator.slowest_seconds + self._plan.extra_refit_seconds
        self._thorough = not self._clock.stops(self._clock.share(_TIME_SHARE), refit_seconds)

    def prune_from(self, parent: Recipe, recipes: Sequence[Recipe]) -> None:
        """Have those that allow it pruned from that checkpoint, if it has been built and has something to hand down.

        One that was cut short may have skipped refits, which its children would have no time for either.
        """
        checkpoint = self.built.get(parent.options)
        if checkpoint and checkpoint.sound and checkpoint.distilled and not (checkpoint.cut_short or checkpoint.parent):
            children = (recipe for recipe in recipes if can_be_child(recipe, parent, self._plan))
            self.ways |= {recipe.options: partial(build_child, checkpoint) for recipe in children}

    def build(self, recipes: Sequence[Recipe]) -> list[Checkpoint]:
        new = list({recipe.options: recipe for recipe in recipes if recipe.options not in self.built}.values())
        devices, started, calls = len(self._pool.devices), time.time(), []
        turns = math.ceil(len(new) / devices)
        for index, recipe in enumerate(new):
            path = self._pool.scratch / f"checkpoint-{len(self.built) + index}.safetensors"
            deadline = self._clock.share(_TIME_SHARE * (1 + index // devices) / turns)
            way = self.ways.get(recipe.options, partial(build, None, self._thorough))
            calls.append(partial(way, recipe, path, deadline))
        refitted = [recipe for recipe in new if recipe.options not in self.ways and self._thorough]
        trains = self._plan.distill_steps or all(recipe.options in self.ways for recipe in new)
        with sharing_refits(self._pool, self._compression, self._source, refitted, self._clock.share(_TIME_SHARE)):
            shared_seconds = time.time() - started
            made = run_in_teams(self._pool, calls, self._plan.most_trainers if trains else 1)
        for checkpoint in made:
            self.built[checkpoint.recipe.options] = checkpoint
            self._clock.intervened |= checkpoint.cut_short
            self.seconds_each = (time.time() - started) / turns / min(devices, 2)
            self._pair_seconds = checkpoint.untrained_seconds * math.ceil(2 / devices) + 2 * shared_seconds / len(new)
        return [self.built[recipe.options] for recipe in recipes]

    def out_of_time(self, pairs: int = 1) -> bool:
        """Training is shortened to fit, but refits and scoring are not."""
        return self._clock.stops(self._clock.share(1.0), pairs * TESTING_MARGIN * self._pair_seconds)
