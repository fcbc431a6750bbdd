"""What assets/charts.js draws. The dashboard makes the same from a running job's events."""

from typing import TYPE_CHECKING, Any

from evoprune.pruning.compression.gains import GAINS, size_scale
from evoprune.pruning.report.points import best_rule, result_point, size_of
from evoprune.pruning.report.verdict import outcome_of
from evoprune.pruning.report.wording import Report, lost, measure_for, measure_of, rule_name
from evoprune.pruning.spec.quantities import Budget

if TYPE_CHECKING:
    from evoprune.pruning.spec.job import JobSpec

_UNITS = {"pt": " (points)", "%": " (%)", "abs": ""}
_MOST_CLASSES = 20


def axes_of(
    spec: "JobSpec", groups: list[str], dense_cost: float, dense: dict[str, float], metrics: list[str]
) -> Report:
    """`dense` has the model's `parameters`, `nonzero` and `macs`."""
    measure = measure_for(spec.budget, metrics)
    return _axes(spec.minimized, measure, bool(spec.budget), groups, dense_cost, dense)


def _axes(
    minimized: str, measure: Budget, budgeted: bool, groups: list[str], dense_cost: float, dense: dict[str, float]
) -> Report:
    whole, fixed = size_scale(minimized, dense_cost, dense)
    return {
        "groups": groups,
        "size": {"title": GAINS[minimized], "whole": whole, "fixed": fixed},
        "loss": {"title": loss_title(measure), "budget": measure.amount if budgeted else None},
    }


def loss_title(measure: Budget) -> str:
    lost = "rise in loss" if measure.metric == "loss" else f"loss in {measure.metric}"
    return f"{lost}{_UNITS[measure.unit]}"


def charts_of(report: Report) -> dict[str, Any]:
    spec, rule, names = report["spec"], best_rule(report), [each["name"] for each in report["groups"]]
    dense_cost, dense = report["search"]["dense_cost"], report["size"]["dense"]
    beaten = rule is not None and report["search"]["rates_from"] != rule["name"]
    return {
        "plan": _axes(spec["minimize"], measure_of(report), bool(spec["budget"]), names, dense_cost, dense),
        "history": report["search"]["history"],
        "rates": [each["rate"] for each in report["groups"]],
        "rule": {"name": rule_name(rule["name"]), "rates": list(rule["rates"].values())} if rule and beaten else None,
        "points": _points(report, rule if beaten else None),
        "classes": _classes(report),
    }


def _points(report: Report, rule: Report | None) -> list[dict[str, Any]]:
    result = filter(None, [result_point(report)])
    is_missed = outcome_of(report) == "missed"
    sources = [
        *(("search", each, "search", each["search"]) for each in report["frontier"]),
        *(("holdout", each, "holdout", each["holdout"]) for each in report["ladder"]),
        *(("rule", each, "holdout", each["holdout"]) for each in filter(None, [rule])),
        *(("result", each, "holdout", report["metrics"]["holdout"]["pruned"]) for each in result),
    ]
    return [
        {
            "kind": kind,
            "cost": point["cost"],
            "loss": loss,
            "misses": is_missed if kind == "result" else kind == "holdout" and point.get("within_budget") is False,
            "size": size_of(report, point),
        }
        for kind, point, split, scores in sources
        if (loss := lost(report, split, scores)) is not None
    ]


def _classes(report: Report) -> list[dict[str, Any]]:
    """Those whose recall changed most, in points, the greatest loss first."""
    rows = [
        {"name": each["name"], "change": 100 * (each["pruned"]["recall"] - each["dense"]["recall"])}
        for each in report["classes"]
    ]
    return sorted(sorted(rows, key=lambda row: -abs(row["change"]))[:_MOST_CLASSES], key=lambda row: row["change"])
