"""Whether each budget held, and by how much."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evoprune.pruning.report.wording import Report, amount, higher_is_better, lost
from evoprune.pruning.spec.metrics import is_metric
from evoprune.pruning.spec.quantities import Budget, parse_budget

if TYPE_CHECKING:
    from evoprune.pruning.verification.held_out import Miss

_PLACES = {"search": "On the search data, which must agree at this confidence,", "torch": "In torch, which must agree,"}
_MOST_DIGITS = 6


@dataclass(frozen=True)
class BudgetLine:
    budget: str
    held: bool
    words: str
    share: float | None  # that the deciding figure takes of it: 0 for a gain, None where it is no number


def budget_lines(report: Report) -> list[BudgetLine]:
    """Those of the spec, and then those of further outputs."""
    given = [parse_budget(each) for each in report["spec"]["budget"]]
    rows = report["budgets"] if "budgets" in report else [_from_the_scores(report, each) for each in given]
    lines = []
    for place, row in enumerate(rows):
        if place < len(given):
            budget = given[place]
            one = Budget(budget.metric, 1, budget.unit).allowed(report["metrics"]["holdout"]["dense"][budget.metric])
        else:
            budget, one = as_shown(Budget(row["metric"], row["allowed"], "abs")), 0.01
        lines.append(_line(report, row, budget, one or 1.0))
    return lines


def as_shown(budget: Budget) -> Budget:
    """The limit on a further output's error is a share, and is shown in percent as `max_output_error` gives it."""
    return budget if is_metric(budget.metric) else Budget(budget.metric, 100 * budget.amount, "%")


def missed_warning(misses: Iterable["Miss"], confidence: float) -> str:
    """For rates that the user gave."""
    causes = []
    for miss in misses:
        budget = as_shown(miss.budget)
        over = budget.in_unit(miss.use.bound, miss.dense) if budget == miss.budget else 100 * miss.use.bound
        figure = _apart(over, budget) if math.isfinite(over) else "not a number"
        deciding = f"the bound at {100 * confidence:g}% confidence" if confidence > 0.5 else "the loss"
        place = {"holdout": "the held-out data", "torch": "the held-out data in torch", "search": "the search data"}
        causes.append(f"the budget {budget} (on {place[miss.on]}, {deciding} is {figure})")
    return f"These rates miss {' and '.join(causes)}. They were built all the same."


def _from_the_scores(report: Report, budget: Budget) -> Report:
    """Reports of the first release have no `budgets`."""
    metrics = report["metrics"]
    loss = metrics["holdout"]["lost"][budget.metric]
    allowed = budget.allowed(metrics["holdout"]["dense"][budget.metric])
    bound = loss.get("bound") if (report["spec"]["confidence"] or 0.5) > 0.5 else None
    deciding = loss["estimate"] if bound is None else bound
    held = report["verdict"] != "measured" or (deciding is not None and deciding <= allowed)
    row = {"allowed": allowed, "used": loss["estimate"], "bound": bound, "held": held}
    on_search = lost(report, "search", metrics["search"]["pruned"], budget) or 0.0
    if report["verdict"] == "measured" and held and bound is None and on_search > budget.amount:
        used = metrics["search"]["lost"][budget.metric]["estimate"]
        there = budget.allowed(metrics["search"]["dense"][budget.metric])
        row["missed_elsewhere"] = {"on": "search", "allowed": there, "used": used, "bound": None}
    return row


def _line(report: Report, row: Report, budget: Budget, one: float) -> BudgetLine:
    """`one` is the budget's unit in the metric's own."""
    allowed = f"The budget allows {amount(budget.amount, budget, _MOST_DIGITS)}"
    if report["verdict"] == "unchanged":
        return BudgetLine(str(budget), True, f"The weights are the input's, so nothing is lost. {allowed}.", 0.0)
    words = f"It {_loss(report, row, budget, one)}."
    if elsewhere := row.get("missed_elsewhere"):
        if budget.amount and elsewhere["allowed"]:  # A share is of the dense model's score there.
            one = elsewhere["allowed"] / budget.amount
        words += f" {_PLACES[elsewhere['on']]} it {_loss(report, elsewhere, budget, one)}."
    share, held = _share(elsewhere or row), row["held"] and not elsewhere
    if share:
        taker = "the loss" if (elsewhere or row)["bound"] is None else "the bound"
        allowed += f", and {taker} {_taken(share, held)} that"
    return BudgetLine(str(budget), held, f"{words} {allowed}.", share)


def _taken(share: float, held: bool) -> str:
    if share >= 10:
        return f"is {share:,.0f} times"
    return f"takes {share:.0%} of" if held or share >= 1.01 else "takes just over 100% of"


def _share(row: Report) -> float | None:
    deciding = row["used"] if row["bound"] is None else row["bound"]
    if deciding is None or (deciding > 0 and not row["allowed"]):
        return None
    return deciding / row["allowed"] if deciding > 0 else 0.0


def _loss(report: Report, row: Report, budget: Budget, one: float) -> str:
    if row["used"] is None:
        return f"has no {budget.metric} that is a number"
    used = _apart(row["used"] / one, budget)
    if higher_is_better(report, budget.metric):
        words = f"loses {used} of {budget.metric}" if row["used"] > 0 else f"loses no {budget.metric}"
    else:
        words = f"raises {budget.metric} by {used}" if row["used"] > 0 else f"does not raise {budget.metric}"
    if row["bound"] is None:
        return words
    confidence = f"{100 * report['spec']['confidence']:g}% confidence"
    if row["bound"] <= 0:
        return f"{words}, with {confidence}"
    return f"{words}, with a bound of {_apart(row['bound'] / one, budget)} at {confidence}"


def _apart(value: float, budget: Budget) -> str:
    """With enough digits to tell it from the budget."""
    for digits in range(2, _MOST_DIGITS):
        shown = amount(value, budget, digits)
        if shown != amount(budget.amount, budget, digits):
            return shown
    return amount(value, budget, _MOST_DIGITS)
