"""A report's figures in words."""

from typing import Any

from evoprune.pruning.compression.gains import times
from evoprune.pruning.export.artifacts import ONNX
from evoprune.pruning.spec.metrics import BLEU, COSINE, KL, OUTPUT_ERROR, is_metric, metric_named
from evoprune.pruning.spec.quantities import Budget, parse_budget

Report = dict[str, Any]
_RULES = {"lamp": "LAMP", "erk": "ERK", "global": "global magnitude"}


def is_served_as_onnx(report: Report) -> bool:
    return report["spec"].get("runtime") == "onnx"  # Reports of the first release name no runtime.


def served_file(report: Report) -> str:
    """The one whose bytes the report counts."""
    return ONNX if is_served_as_onnx(report) and report["spec"]["minimize"] != "bytes" else "packed file"


def counts_another_file(report: Report) -> bool:
    """Whether model.onnx is served while the packed file's bytes were minimised."""
    return is_served_as_onnx(report) and served_file(report) != ONNX


def smaller(size_bytes: int, dense_bytes: int) -> str:
    return f"{times(dense_bytes / size_bytes)} smaller" if size_bytes < dense_bytes else "no smaller"


def over_plain_int8(latency: Report) -> str:
    found = latency.get("speedup_over_plain_int8")
    return f"{times(found['median'])} the speed of plain int8" if found else ""


def file_size(count: float) -> str:
    count = float(f"{count:.3g}")
    power = min((len(str(int(count))) - 1) // 3, 4)
    return f"{count / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def speed(latency: Report) -> str:
    median = latency["speedup"]["median"]
    if latency["faster"]:
        return f"{times(median)} faster"
    return f"{times(1 / median)} slower" if latency["slower"] else "no gain"


def milliseconds(spread: Report) -> str:
    low, median, high = (
        f"{ms:,.0f}" if (ms := spread[key]) >= 100 else f"{ms:.3g}" for key in ("low", "median", "high")
    )
    return f"{median} ms ({low}-{high})"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def rule_name(name: str) -> str:
    rule, comma, bits = name.partition(",")  # as in "lamp, 4 bits"
    return f"{_RULES.get(rule, rule)}{comma}{bits}"


def measure_for(budgets: list[str], metrics: list[str]) -> Budget:
    """The first budget, or without one a budget of nothing on the task's usual metric, in its usual unit."""
    if budgets:
        return parse_budget(budgets[0])
    metric = next((each for each in (BLEU, "perplexity") if each in metrics), metrics[0])
    if metric in (COSINE, KL, OUTPUT_ERROR):
        return Budget(metric, 0.0, "%" if metric == OUTPUT_ERROR else "abs")
    return Budget(metric, 0.0, "pt" if _is_share(metric) or metric == BLEU else "%")


def measure_of(report: Report) -> Budget:
    """Under a target only the result is decoded, so the points on the way have no BLEU."""
    scored = report["frontier"][0]["search"] if report["frontier"] else report["metrics"]["holdout"]["dense"]
    return measure_for(report["spec"]["budget"], list(scored))


def rounded(value: float, digits: int = 2) -> str:
    value = float(f"{value:.9g}")  # One loss, reached by two sums, must not round both ways.
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def amount(value: float, measure: Budget, digits: int = 2) -> str:
    number = rounded(value, digits)
    in_points = measure.unit == "pt" and (_is_share(measure.metric) or measure.metric == BLEU)
    return number + ("%" if measure.unit == "%" else f" point{'s' * (number != '1')}" if in_points else "")


def loss_or_gain(value: float | None, measure: Budget) -> str:
    """For a cell under the heading "lost"."""
    if value is None:
        return "not measurable"
    if value < 0:
        return f"none ({amount(-value, measure)} better)"
    return amount(value, measure) if value else "none"


def lost(report: Report, split: str, scores: dict[str, float | None], budget: Budget | None = None) -> float | None:
    """What these scores lose against the dense model's on that split, in the unit of that budget or the first."""
    measure = budget or measure_of(report)
    dense, pruned = report["metrics"][split]["dense"][measure.metric], scores.get(measure.metric)
    if dense is None or pruned is None:
        return None
    return measure.in_unit(dense - pruned if higher_is_better(report, measure.metric) else pruned - dense, dense)


def lost_heading(report: Report, measure: Budget) -> str:
    return f"{measure.metric} lost" if higher_is_better(report, measure.metric) else f"rise in {measure.metric}"


def higher_is_better(report: Report, name: str) -> bool:
    """The sign of a reported loss tells, also for a score of the user's own."""
    holdout = report["metrics"]["holdout"]
    if not (estimate := holdout["lost"][name]["estimate"]) or holdout["pruned"][name] is None:
        return is_metric(name) and metric_named(name).higher_is_better
    return estimate * (holdout["dense"][name] - holdout["pruned"][name]) > 0


def _is_share(metric: str) -> bool:
    return not is_metric(metric) or metric_named(metric).point == 0.01  # A further output's error is one too.


def shown_value(metric: str, value: float | None) -> str:
    return "not a number" if value is None else f"{value:.2%}" if _is_share(metric) else f"{value:.4g}"


def change(metric: str, dense: float | None, pruned: float | None) -> str:
    if dense is None or pruned is None:
        return "not measurable"
    if not is_metric(metric):
        return ""
    if metric in (COSINE, KL, OUTPUT_ERROR):
        return f"{pruned - dense:+z.2%}" if metric == OUTPUT_ERROR else f"{pruned - dense:+.3g}"
    if _is_share(metric) or metric == BLEU:
        return f"{(pruned - dense) * (100 if _is_share(metric) else 1):+z.2f} points"
    return f"{(pruned - dense) / abs(dense):+z.1%}" if dense else f"{pruned:+.3g}"
