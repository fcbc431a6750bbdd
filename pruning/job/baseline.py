"""Scoring the dense model on the search half, and speaking up where a result would mean little or nothing."""

import math
from functools import partial

import numpy as np

from evoprune.pruning.data.text.running import TextCollator
from evoprune.pruning.data.text.translation import Seq2SeqCollator
from evoprune.pruning.evaluation.calibrating import examine_dense, near_chance
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.workload import Workload
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.metrics import BLEU, OWN_SCORE
from evoprune.pruning.tasks.budgets import Judge, resolution
from evoprune.pruning.tasks.scores import Scores

_ROOMY = 4  # Under this many times the finest budget, a confidence bound takes up most of a budget.
_CAUSES = (
    "that x is scaled as in training, and that y is numbered as then",
    "that the vocabulary is in the order of training, and that the text is tokenised as then",
)


def score_baseline(spec: JobSpec, workload: Workload, pool: Pool) -> tuple[Scores, Scores]:
    """The dense model's scores on the search half and on its guide rows. Raises SpecError if it is broken."""
    source = workload.splits["search"].source
    examined = pool.run([partial(examine_dense, split) for split in dict.fromkeys(("search", workload.guide))])
    scores, guessing = [each for each, _ in examined], examined[0][1]
    for name, metric in workload.metrics.items():
        if not math.isfinite(metric.value(scores[0])):
            raise SpecError(f"The dense model's {name} on {source} is NaN or infinite. Check the data and the weights.")
    if guessing and _judged_by_labels(spec, workload) and not _ranks_well(spec, workload, scores[0]):
        causes = _CAUSES[isinstance(workload.splits["search"].collator, TextCollator | Seq2SeqCollator)]
        raise SpecError(
            f"The dense model scores near chance on {source}: {guessing}. Every candidate would pass. Check that "
            f"the model has its trained weights, {causes}."
        )
    return scores[0], scores[-1]


def budget_warnings(spec: JobSpec, workload: Workload, dense: Scores) -> list[str]:
    """For budgets that are finer than the held-out half can measure, or so wide that they protect nothing."""
    rows, warnings = len(workload.splits["holdout"]), []
    for budget in spec.budgets:
        finest = resolution(budget, workload.metrics[budget.metric], dense, rows, spec.confidence or 0.95)
        if budget.amount < finest.amount:
            outcome = "no candidate is likely to pass" if spec.confidence else "the true loss may be well over it"
            warnings.append(
                f"{rows} held-out examples cannot resolve the budget {budget}, only about {finest}, so {outcome}. "
                "Give more data or a wider budget."
            )
        elif spec.confidence and budget.amount < _ROOMY * finest.amount:
            warnings.append(
                f"With {rows} held-out examples, the confidence bound takes up most of the budget {budget}. "
                "More data would let more be pruned."
            )
    by_task = spec.budgets and all(budget.metric != OWN_SCORE for budget in spec.budgets)
    if by_task and Judge(spec.budgets, workload.metrics, dense).spent(_constant_answer(workload)) <= 1:
        warnings.append(
            f"Always giving the same answer would meet {' and '.join(spec.budget)}, so the result may be useless. "
            "Tighten the budget; where some classes are rare, add one such as loss:5%."
        )
    return warnings


def broken_holdout(spec: JobSpec, workload: Workload, pool: Pool) -> list[str]:
    """A warning if the user's own held-out data could confirm anything. Ask only once the ladder has been tested."""
    if not spec.holdout or not _judged_by_labels(spec, workload):
        return []
    (guessing,) = pool.run([partial(near_chance, "holdout")])
    source = workload.splits["holdout"].source
    return [f"The dense model scores near chance on {source}: {guessing}. It verifies little."] if guessing else []


def trusts_training_labels(workload: Workload, pool: Pool) -> tuple[bool, list[str]]:
    """Whether retraining should use the labels of `train`, and a warning if it has some that look wrong."""
    train = workload.splits["train"]
    if train.y is None or not workload.task.metrics:
        return False, []
    (guessing,) = pool.run([partial(near_chance, "calibration")])
    warning = f"The dense model scores near chance on {train.source}: {guessing}. Its labels were not trained on."
    return not guessing, [warning] if guessing else []


def _judged_by_labels(spec: JobSpec, workload: Workload) -> bool:
    return workload.own_score is None or any(budget.metric != OWN_SCORE for budget in spec.budgets)


def _constant_answer(workload: Workload) -> Scores:
    y, task = workload.splits["search"].targets, workload.task
    sums = {key: value.double().numpy() for key, value in task.observe_constant(y).items()} | {BLEU: np.zeros(len(y))}
    return Scores(sums | task.derive(sums), task.counts(y).double().numpy())


def _ranks_well(spec: JobSpec, workload: Workload, dense: Scores) -> bool:
    """A model for rare events may never predict one and still beat the base rate's loss, which a job can protect."""
    if {budget.metric for budget in spec.budgets}.isdisjoint({"loss", "perplexity", "mse", OWN_SCORE}) and spec.budgets:
        return False
    return dense.mean("loss") < 0.98 * _constant_answer(workload).mean("loss")
