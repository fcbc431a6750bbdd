"""Scoring the dense model on the search data, and speaking up where a result would mean little or nothing."""

import math
import time
from functools import partial

import torch
from torch import Tensor

from evoprune.pruning.compression.member import Member
from evoprune.pruning.data.text import Seq2SeqCollator, TextCollator
from evoprune.pruning.runtime.pool import Pool
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.scoring import score
from evoprune.pruning.runtime.workload import Split, Workload
from evoprune.pruning.spec.errors import SpecError, about
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.metrics import AGREEMENT, ENTITY_AGREEMENT, KL, MASK_AGREEMENT, OWN_SCORE, USUAL_ANSWER
from evoprune.pruning.spec.quantities import Budget, parse_duration
from evoprune.pruning.spec.references import parse_model
from evoprune.pruning.tasks.budgets import ESTIMATE, BudgetCheck, tightest_budget
from evoprune.pruning.tasks.scores import Scores

# A loss of accuracy comes with about this many times as many changed predictions, on the benchmark's classifiers.
# So under about this many times the tightest budget, the bound's margin takes more than half of a budget.
_ROOMY = 10
_NEXT_TO_NONE = 1e-3
# To test a checkpoint or two and score the files, and to start up, write and time them.
_LEAST_PASSES, _FIXED_SECONDS = 10, 5
# Of the targets' variance: errors of a thousandth of their spread, as from half precision, and of a tenth.
NOISE_SHARE, USUAL_SHARE = 1e-6, 0.01
_RARE = 4  # Answers that are within this many budgets of agreement can lose a quarter of their kind.


@about("data")
def score_baseline(
    spec: JobSpec, workload: Workload, pool: Pool[Member], search_rows: int | None = None
) -> tuple[Scores, Scores]:
    """The dense model's scores on the search data and on its validation rows. Raises SpecError if it is broken.

    `search_rows` is their number in the job, where the workload has only a sample of them.
    """
    examples, began = workload.splits["search"], time.perf_counter()
    examined = pool.run([partial(_examine, split, True) for split in dict.fromkeys(("search", workload.validation))])
    rows = (search_rows or len(examples)) + len(workload.splits["holdout"])
    pool.warnings += _too_little_time(spec, rows * (time.perf_counter() - began) / len(examples))
    (search, guessing), (validation, _) = examined[0], examined[-1]
    for name, value in workload.values(search).items():
        if not math.isfinite(value):
            raise SpecError(
                f"The dense model's {name} on {examples.source} is NaN or infinite. Check the data and the weights."
            )
    if guessing and spec.is_label_free:
        pool.warnings.append(f"The dense model scores near chance on {examples.source}: {guessing}. Check both.")
    elif guessing and _judged_by_labels(spec, workload) and not _ranks_well(spec, workload, search):
        causes = "that x is scaled as in training, and that y is numbered as then"
        if isinstance(examples.collator, TextCollator | Seq2SeqCollator):
            causes = "that the vocabulary is in the order of training, and that the text is tokenised as then"
        raise SpecError(
            f"The dense model scores near chance on {examples.source}: {guessing}. Every candidate would pass. Check "
            f"that the model has its trained weights, {causes}.",
            field="weights" if spec.weights or parse_model(spec.model).is_code else "data",
        )
    return search, validation


def _too_little_time(spec: JobSpec, pass_seconds: float) -> list[str]:
    least_seconds = _FIXED_SECONDS + _LEAST_PASSES * pass_seconds
    if not spec.time_limit or parse_duration(spec.time_limit) >= least_seconds:
        return []
    least = f"{math.ceil(least_seconds)}s" if least_seconds < 120 else f"{math.ceil(least_seconds / 60)}m"
    return [
        f"The time_limit of {spec.time_limit} will be overrun: a job must start up and make about {_LEAST_PASSES} "
        f"passes over the data, of {pass_seconds:.2g} s each here. Give at least {least}, or a smaller max_examples."
    ]


def in_place_of_noise(workload: Workload, dense: Scores, metric: str, share: float) -> Budget | None:
    """If the dense model's error is only rounding, a budget of that share of what a constant answer loses."""
    constant = _constant_answer(workload) if metric in ("mse", "loss") else None
    if constant is None or not dense.mean("loss") < NOISE_SHARE * constant.mean("loss"):
        return None
    return Budget(metric, float(f"{share * constant.mean('loss'):.2g}"), "abs")


def resolving_confidence(spec: JobSpec) -> float:
    """At which a budget counts as one that the data can resolve. An estimate is held to the usual 95%."""
    return spec.confidence if spec.confidence > ESTIMATE else 0.95


def budget_warnings(spec: JobSpec, workload: Workload, dense: Scores) -> list[str]:
    """For budgets that are tighter than the held-out data can confirm, or so wide that they protect nothing."""
    rows, warnings = workload.splits["holdout"].units, []
    holds_a_bound = spec.confidence > ESTIMATE
    for budget in spec.budgets:
        if budget.unit == "%" and (absolute := in_place_of_noise(workload, dense, budget.metric, USUAL_SHARE)):
            warnings.append(
                f"The dense model's {budget.metric} is only rounding noise, so hardly any candidate meets {budget}. "
                f"Give an absolute budget, such as {absolute}."
            )
            continue
        tightest = tightest_budget(budget, workload.metrics[budget.metric], dense, rows, resolving_confidence(spec))
        remedy = "Give a wider budget."
        if budget.amount:  # The tightest budget falls in proportion to the rows.
            needed = float(f"{_ROOMY * rows * tightest.amount / budget.amount:.2g}")
            remedy = f"About {needed:,.0f} would do. Give more data or a wider budget."
        if budget.amount < tightest.amount:
            outcome = "no candidate is likely to pass" if holds_a_bound else "the true loss may be well over it"
            warnings.append(
                f"{rows} held-out examples cannot resolve the budget {budget}, only about {tightest}, so {outcome}. "
                + remedy
            )
        elif holds_a_bound and budget.amount < 0.9 * _ROOMY * tightest.amount:
            warnings.append(
                f"With {rows} held-out examples, the confidence bound takes up most of the budget {budget}, so less "
                f"can be pruned. {remedy}"
            )
    for limit in workload.budgets[len(spec.budgets) :] if holds_a_bound else []:
        tightest = tightest_budget(limit, workload.metrics[limit.metric], dense, rows, spec.confidence)
        if limit.amount < tightest.amount:
            warnings.append(
                f"{rows} held-out examples cannot confirm that {limit.metric} is under {tightest.amount:.0%}, so no "
                "candidate can pass. Give more data, raise max_output_error, or name the output in ignore_outputs."
            )
    constant = _constant_answer(workload) if spec.budgets and spec.labelled_budgets == spec.budgets else None
    if constant and BudgetCheck(spec.budgets, workload.metrics, dense).spent(constant) <= 1:
        warnings.append(
            f"Always giving the same answer would meet {' and '.join(spec.budget)}, so the result may be useless. "
            "Tighten the budget; where some classes are rare, add one such as loss:5%."
        )
    return warnings + _rare_answers(spec, workload, dense)


def _rare_answers(spec: JobSpec, workload: Workload, dense: Scores) -> list[str]:
    """Agreement is over all answers, so it hardly guards those that are rare, as a tagger's entities are."""
    if USUAL_ANSWER not in dense.sums or not spec.is_label_free:
        return []
    rare = 1 - dense.mean(USUAL_ANSWER)
    if rare < _NEXT_TO_NONE:
        return [
            "The dense model nearly always gives its commonest answer here, so the result may lose all others. "
            "Add inputs that have them."
        ]
    if [budget.metric for budget in spec.budgets] != [AGREEMENT] or rare > _RARE * spec.budgets[0].allowed(1.0):
        return []
    other = next(each for each in (*workload.metric_names, KL) if each in (ENTITY_AGREEMENT, MASK_AGREEMENT, KL))
    return [
        f"Only {rare:.1%} of the dense model's answers differ from its commonest one, and {spec.budget[0]} lets many "
        f"of those change. Tighten the budget, or add one on {other}."
    ]


def broken_holdout(spec: JobSpec, workload: Workload, pool: Pool[Member]) -> list[str]:
    """A warning if the user's own held-out data could confirm anything. Ask only once the ladder has been tested."""
    if not spec.holdout or spec.is_label_free or not _judged_by_labels(spec, workload):
        return []
    _, guessing = pool.run([partial(_examine, "holdout", False)])[0]
    source = workload.splits["holdout"].source
    return [f"The dense model scores near chance on {source}: {guessing}. It verifies little."] if guessing else []


def trusts_training_labels(workload: Workload, pool: Pool[Member]) -> tuple[bool, list[str]]:
    """Whether retraining should use the labels of `train`, and a warning if it has some that look wrong."""
    train = workload.splits["train"]
    if train.y is None or not workload.task.learns_from_labels:
        return False, []
    _, guessing = pool.run([partial(_examine, "calibration", False)])[0]
    warning = f"The dense model scores near chance on {train.source}: {guessing}. Its labels were not trained on."
    return not guessing, [warning] if guessing else []


def _examine(split: Split, decode: bool, replica: Replica) -> tuple[Scores, str | None]:
    """The dense model's scores and, if they are about what guessing would give, words for that."""
    predictions: list[Tensor] = []
    scores = score(replica.teacher, replica.teacher, split, decode=decode, predictions=predictions)
    if replica.workload.splits[split].y is None:
        return scores, None
    predicted = y = torch.cat(predictions)
    if len(predicted):
        y = torch.cat([batch.targets.flatten().cpu() for batch in replica.data.batches(split)])
    return scores, replica.workload.task.near_chance(scores, predicted, y)


def _judged_by_labels(spec: JobSpec, workload: Workload) -> bool:
    return workload.own_score is None or any(budget.metric != OWN_SCORE for budget in spec.budgets)


def _constant_answer(workload: Workload) -> Scores | None:
    y = workload.splits["search"].y
    return None if y is None else workload.task.observe_constant(y)


def _ranks_well(spec: JobSpec, workload: Workload, dense: Scores) -> bool:
    """A model for rare events may never predict one and still beat the base rate's loss, which a job can protect."""
    if {budget.metric for budget in spec.budgets}.isdisjoint({"loss", "perplexity", "mse", OWN_SCORE}) and spec.budgets:
        return False
    constant = _constant_answer(workload)
    return constant is not None and dense.mean("loss") < 0.98 * constant.mean("loss")
