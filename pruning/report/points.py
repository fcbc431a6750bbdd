"""The checkpoints that a report lists: which is which, and how small each is."""

from evoprune.pruning.compression.gains import size_scale
from evoprune.pruning.report.wording import Report


def best_rule(report: Report) -> Report | None:
    """If it was built at the result's size."""
    return next((each for each in report["baselines"] if "holdout" in each), None)


def size_of(report: Report, point: Report) -> float:
    """How many times less than the whole dense model it costs."""
    if (minimized := report["spec"]["minimize"]) == "weights":
        return point["compression"]
    whole, fixed = size_scale(minimized, report["search"]["dense_cost"], report["size"]["dense"])
    return whole / (fixed + point["cost"])


def is_same(first: Report, second: Report) -> bool:
    """Two checkpoints of one size differ in their scores, as when only one was retrained."""
    return all(first[key] == second[key] for key in ("nonzero", "search"))


def result_point(report: Report) -> Report | None:
    """The point of the frontier that was exported."""
    fitting = [each for each in report["frontier"] if each["nonzero"] == report["size"]["pruned"]["nonzero"]]
    passed = [each for each in fitting if any(t.get("within_budget") and is_same(t, each) for t in report["ladder"])]
    return next(iter(passed or fitting), None) if report["verdict"] != "unchanged" else None
