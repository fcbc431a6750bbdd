"""Scoring the dense model on the search half, and stopping where no result could mean anything."""

import math
from functools import partial
from typing import Any

from pruning.errors import SpecError
from pruning.evaluation.calibrating import near_chance, score_dense
from pruning.evaluation.pool import Call, Pool
from pruning.evaluation.workload import Workload
from pruning.metrics.bounds import resolution
from pruning.metrics.catalog import OWN_SCORE, Scores
from pruning.spec.job import JobSpec


def score_baseline(spec: JobSpec, workload: Workload, pool: Pool) -> tuple[Scores, Scores]:
    """The dense model's scores on the search half and on its guide rows."""
    source = workload.splits["search"].source
    calls: list[Call[Any]] = [partial(score_dense, split) for split in dict.fromkeys(("search", workload.guide))]
    calls.append(partial(near_chance, "search"))
    *scores, guessing = pool.run(calls)
    for name, metric in workload.metrics.items():
        if not math.isfinite(metric.value(scores[0])):
            raise SpecError(
                f"The dense model's {name} on {source} is NaN or infinite. Check its scale and the weights."
            )
    if guessing and _judged_by_labels(spec, workload):
        missing = "" if spec.weights else " No weights were given, so the model may be untrained."
        raise SpecError(
            f"The dense model scores near chance on {source}: {guessing}. Every candidate would pass.{missing} "
            "Check that the weights are the trained ones, that x is scaled as in training, and that y is too."
        )
    return scores[0], scores[-1]


def broken_holdout(spec: JobSpec, workload: Workload, pool: Pool) -> list[str]:
    """A warning if the user's own held-out data could confirm anything. Ask only once the ladder has been tested."""
    if not spec.holdout or not _judged_by_labels(spec, workload):
        return []
    (guessing,) = pool.run([partial(near_chance, "holdout")])
    source = workload.splits["holdout"].source
    return [f"The dense model scores near chance on {source}: {guessing}. It verifies nothing."] if guessing else []


def _judged_by_labels(spec: JobSpec, workload: Workload) -> bool:
    return workload.own_score is None or any(budget.metric != OWN_SCORE for budget in spec.budgets)


def unresolvable_budgets(spec: JobSpec, workload: Workload, dense: Scores) -> list[str]:
    """A warning for each budget that is finer than the held-out half can measure."""
    rows, warnings = len(workload.splits["holdout"]), []
    for budget in spec.budgets:
        finest = resolution(budget, workload.metrics[budget.metric], dense, rows, spec.confidence or 0.95)
        if budget.amount < finest.amount:
            outcome = "no candidate is likely to pass" if spec.confidence else "the true loss may be well over it"
            warnings.append(
                f"{rows} held-out examples cannot resolve the budget {budget}, only about {finest}, so {outcome}. "
                "Give more data or a wider budget."
            )
    return warnings
