"""How a job came out, in a word and in a line."""

from typing import Literal

from evoprune.pruning.compression.gains import times
from evoprune.pruning.export.artifacts import ONNX
from evoprune.pruning.report.points import result_point
from evoprune.pruning.report.wording import (
    Report,
    amount,
    counts_another_file,
    higher_is_better,
    is_served_as_onnx,
    lost,
    measure_of,
    over_plain_int8,
    smaller,
    speed,
)
from evoprune.pruning.spec.metrics import AGREEMENT, COSINE, KL, OUTPUT_ERROR, RECALL, depth, family
from evoprune.pruning.spec.quantities import parse_target

JobOutcome = Literal["held", "missed", "unchanged", "measured"]
_TARGET_ROUNDING = 1.02  # Whole channels and a coded file's size land a little to either side of a share.
_LIKENESS = {
    AGREEMENT: "{:.1%} of the answers unchanged",
    COSINE: "a mean cosine of {:.3f}",
    KL: "a KL divergence of {:.2g}",
    OUTPUT_ERROR: "an output error of {:.1%}",
}
_UNITS = {"ranking": "queries", "question-answering": "passages"}  # what a row of the scores is


def outcome_of(report: Report) -> JobOutcome:
    """The report's `verdict`, with a miss told apart from a result that had nothing to hold."""
    if report["verdict"] != "measured":
        return "held" if report["verdict"] == "verified" else "unchanged"
    return "missed" if report["spec"]["budget"] or _misses_its_target(report) else "measured"


def _misses_its_target(report: Report) -> bool:
    if not report["spec"]["target"]:
        return False
    target, pruned, point = parse_target(report["spec"]["target"]), report["size"]["pruned"], result_point(report)
    if target.milliseconds:
        return pruned["latency_ms"] > target.milliseconds
    if target.size_bytes:
        return pruned["bytes"] > target.size_bytes
    return point is not None and point["cost"] > _TARGET_ROUNDING * target.cost(report["search"]["dense_cost"]) + 1


def counts_prunable_layers(report: Report) -> bool:
    """Whether its target is a share of those alone. Every figure of a result is of the whole model."""
    spec = report["spec"]
    return bool(spec["target"] and parse_target(spec["target"]).share) and spec["minimize"] in ("weights", "macs")


def headline(report: Report) -> str:
    outcome, budgets, target = outcome_of(report), report["spec"]["budget"], report["spec"]["target"]
    if outcome == "unchanged" and target:
        return f"Unchanged: the dense model already takes under {target}"
    if outcome == "unchanged":
        return f"Unchanged: nothing could be pruned within {' and '.join(budgets)}"
    if target:
        scope = " on the prunable layers" if counts_prunable_layers(report) else ""
        return f"{'Missed' if outcome == 'missed' else 'Met'} the target of {target}{scope}: {_gain_and_loss(report)}"
    if outcome == "missed":
        return f"Missed {'a' if len(budgets) > 1 else 'the'} budget: {_gain_and_loss(report)}"
    return _gain_and_loss(report)


def _gain_and_loss(report: Report) -> str:
    measure, holdout = measure_of(report), report["metrics"]["holdout"]
    loss, higher = lost(report, "holdout", holdout["pruned"]), higher_is_better(report, measure.metric)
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
        packed = f"{times(size['dense']['bytes'] / size['pruned']['bytes'])} smaller"
        if not counts_another_file(report):
            return packed
        served = smaller(*(report["comparison"][side]["bytes"] for side in ("pruned", "dense")))
        return f"{packed} when packed ({ONNX} is {served})"
    if is_served_as_onnx(report) and size["compression"] < 1.1 and not report["latency"]["faster"]:
        return f"{times(size['dense']['bytes'] / size['pruned']['bytes'])} smaller, but no faster,"
    if is_served_as_onnx(report) and report["latency"]["faster"]:
        beside = over_plain_int8(report["latency"])
        return f"{speed(report['latency'])} in onnxruntime{f' ({beside})' if beside else ''}"
    if size["dense"]["macs"] != size["pruned"]["macs"]:
        gains.append(f"{times(size['dense']['macs'] / max(size['pruned']['macs'], 1))} fewer MACs")
    if report["spec"]["minimize"] == "macs" and size["pruned"]["nonzero_macs"] < 0.99 * size["pruned"]["macs"]:
        gains.append(f"{times(size['dense']['macs'] / max(size['pruned']['nonzero_macs'], 1))} fewer non-zero MACs")
    gains.append(f"{times(size['compression'])} fewer weights")
    if report["latency"]["faster"]:
        gains.append(speed(report["latency"]))
    return ", ".join(gains)
