"""A report's figures in words."""

from typing import Any

from evoprune.pruning.spec.metrics import (
    AGREEMENT,
    BLEU,
    COSINE,
    KL,
    OUTPUT_ERROR,
    RECALL,
    depth,
    family,
    is_metric,
    metric_named,
)
from evoprune.pruning.spec.quantities import Budget, parse_budget

Report = dict[str, Any]
GAINS = {
    "weights": "fewer weights",
    "macs": "fewer MACs",
    "latency": "faster by the latency table",
    "bytes": "smaller file",
}
_RULES = {"lamp": "LAMP", "erk": "ERK", "global": "global magnitude"}
_LIKENESS = {
    AGREEMENT: "{:.1%} of the answers unchanged",
    COSINE: "a mean cosine of {:.3f}",
    KL: "a KL divergence of {:.2g}",
    OUTPUT_ERROR: "an output error of {:.1%}",
}
_UNITS = {"ranking": "queries", "question-answering": "passages"}  # what a row of the scores is


def headline(report: Report) -> str:
    if report["verdict"] == "unchanged" and report["spec"]["target"]:
        return f"Unchanged: the dense model already takes under {report['spec']['target']}"
    if report["verdict"] == "unchanged":
        return f"Unchanged: nothing could be pruned within {' and '.join(report['spec']['budget'])}"
    measure, holdout = measure_of(report), report["metrics"]["holdout"]
    loss, higher = lost(report, "holdout", holdout["pruned"]), _higher_is_better(report, measure.metric)
    if loss is None:
        price = f"with {measure.metric} not measurable"
    elif measure.metric in _LIKENESS or family(measure.metric) == RECALL:
        shown = [measure.metric, *(name for name in holdout["pruned"] if report["spec"]["task"] == "embedding")]
        price = f"with {' and '.join(_likeness(name, holdout['pruned'][name]) for name in [*dict.fromkeys(shown)][:2])}"
    elif loss <= 0:
        price = f"with no loss of {measure.metric}" if higher else f"with no rise in {measure.metric}"
    else:
        price = f"for {amount(loss, measure)} {'of' if higher else 'more'} {measure.metric}"
    return (
        f"{gain(report)} {price} on {holdout['examples']:,} held-out {_UNITS.get(report['spec']['task'], 'examples')}"
    )


def _likeness(metric: str, value: float) -> str:
    if family(metric) == RECALL:
        return f"{value:.0%} of the top {depth(metric)} kept"
    return _LIKENESS.get(metric, f"{metric} at {{:.3g}}").format(value)


def gain(report: Report) -> str:
    size, gains = report["size"], []
    if report["spec"]["minimize"] == "bytes":
        return f"{times(size['dense']['bytes'] / size['pruned']['bytes'])} smaller"
    if is_served_as_onnx(report) and size["compression"] < 1.1 and not report["latency"]["faster"]:
        return f"{times(size['dense']['bytes'] / size['pruned']['bytes'])} smaller, but no faster,"
    if is_served_as_onnx(report) and report["latency"]["faster"]:
        beside = over_plain_int8(report["latency"])
        return f"{speed(report['latency'])} in onnxruntime{f' ({beside})' if beside else ''}"
    if size["dense"]["macs"] != size["pruned"]["macs"]:
        gains.append(f"{times(size['dense']['macs'] / max(size['pruned']['macs'], 1))} fewer MACs")
    gains.append(f"{times(size['compression'])} fewer weights")
    if report["latency"]["faster"]:
        gains.append(speed(report["latency"]))
    return ", ".join(gains)


def is_served_as_onnx(report: Report) -> bool:
    return report["spec"].get("runtime") == "onnx"  # Reports of the first release name no runtime.


def over_plain_int8(latency: Report) -> str:
    found = latency.get("speedup_over_plain_int8")
    return f"{times(found['median'])} the speed of plain int8" if found else ""


def file_size(count: float) -> str:
    count = float(f"{count:.3g}")
    power = min((len(str(int(count))) - 1) // 3, 4)
    return f"{count / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def times(factor: float) -> str:
    return f"{factor:,.{2 if factor < 2 else 1 if factor < 1000 else 0}f}x"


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
    return _RULES.get(name, name)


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


def rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}"


def amount(value: float, measure: Budget) -> str:
    number = rounded(value)
    in_points = measure.unit == "pt" and (_is_share(measure.metric) or measure.metric == BLEU)
    return number + ("%" if measure.unit == "%" else f" point{'s' * (number != '1')}" if in_points else "")


def lost(report: Report, split: str, scores: dict[str, float | None], budget: Budget | None = None) -> float | None:
    """What these scores lose against the dense model's on that split, in the unit of that budget or the first."""
    measure = budget or measure_of(report)
    dense, pruned = report["metrics"][split]["dense"][measure.metric], scores.get(measure.metric)
    if dense is None or pruned is None:
        return None
    return measure.in_unit(dense - pruned if _higher_is_better(report, measure.metric) else pruned - dense, dense)


def _higher_is_better(report: Report, name: str) -> bool:
    """The sign of a reported loss tells, also for a score of the user's own."""
    holdout = report["metrics"]["holdout"]
    if not (estimate := holdout["lost"][name]["estimate"]) or holdout["pruned"][name] is None:
        return is_metric(name) and metric_named(name).higher_is_better
    return estimate * (holdout["dense"][name] - holdout["pruned"][name]) > 0


def _is_share(metric: str) -> bool:
    return not is_metric(metric) or metric_named(metric).point == 0.01  # A further output's error is one too.


def shown_value(metric: str, value: float | None) -> str:
    return "not a number" if value is None else f"{value:.2%}" if _is_share(metric) else f"{value:.4g}"


def shown_loss(metric: str, value: float | None) -> str:
    if value is not None and is_metric(metric) and _is_share(metric) and metric != OUTPUT_ERROR:
        return f"{100 * value:.2f} points"
    return shown_value(metric, value)


def change(metric: str, dense: float | None, pruned: float | None) -> str:
    if dense is None or pruned is None:
        return "not measurable"
    if not is_metric(metric):
        return ""
    if metric in (COSINE, KL, OUTPUT_ERROR):
        return f"{pruned - dense:+.2%}" if metric == OUTPUT_ERROR else f"{pruned - dense:+.3g}"
    if _is_share(metric) or metric == BLEU:
        return f"{(pruned - dense) * (100 if _is_share(metric) else 1):+.2f} points"
    return f"{(pruned - dense) / abs(dense):+.1%}" if dense else f"{pruned:+.3g}"
