"""A report's tables, as text."""

from collections import defaultdict
from dataclasses import dataclass, field

from evoprune.pruning.compression.gains import GAINS, times
from evoprune.pruning.report.points import best_rule, is_same, result_point, size_of
from evoprune.pruning.report.verdict import outcome_of
from evoprune.pruning.report.wording import (
    Report,
    change,
    measure_of,
    milliseconds,
    rule_name,
    served_file,
    shown_value,
    speed,
)
from evoprune.pruning.spec.errors import listing
from evoprune.pruning.spec.metrics import BLEU, COSINE, RECALL, family, is_metric, metric_named

_SPLITS = {"holdout": "held out", "search": "search data", "test": "test", "other_text": "general text"}


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    numbers: bool = True  # whether the columns after the first hold figures
    notes: list[str] = field(default_factory=list)  # to stand below it
    result_row: int | None = None  # which a page marks, and scrolls into view


def tables_of(report: Report) -> dict[str, Table]:
    """Those that have rows."""
    makers = (comparison, recovery, frontier, rounds, onnx, groups, classes, skipped)
    return {make.__name__: table for make in makers if (table := make(report)).rows}


def comparison(report: Report) -> Table:
    dense, pruned, rule = report["size"]["dense"], report["size"]["pruned"], best_rule(report)
    if rule and report["spec"]["minimize"] == "bytes":
        rule = rule | {"bytes": round(rule["cost"])}
    if rule and report["spec"]["minimize"] == "macs" and dense["macs"] != pruned["macs"]:
        rule = rule | {"macs": round(dense["macs"] / size_of(report, rule))}
    sizes = {"nonzero": "non-zero parameters", "macs": "MACs per example", "bytes": f"bytes of {served_file(report)}"}
    rows = []
    for key, label in sizes.items():
        if key != "macs" or dense[key] != pruned[key]:
            gain = f"{times(dense[key] / pruned[key])} {'smaller' if key == 'bytes' else 'fewer'}"
            beside = f"{rule[key]:,}" if rule and key in rule else ""
            rows.append(
                [label, f"{dense[key]:,}", beside, f"{pruned[key]:,}", gain if dense[key] > pruned[key] else "no gain"]
            )
    latency, scored = report["latency"], report["metrics"]["holdout"]["dense"]
    before, after = (milliseconds(latency[key]) for key in ("dense_ms", "pruned_ms"))
    rows.append([f"latency, batch of {latency['batch_size']}", before, "", after, speed(latency)])
    budgeted = [each.partition(":")[0] for each in report["spec"]["budget"]]
    also_shown = [name for name in scored if family(name) in (BLEU, COSINE, RECALL) or not is_metric(name)]
    if _is_label_free(report):  # What that costs by any labels that the job was given
        also_shown += [name for each in report["metrics"].values() for name in _labelled(each["dense"])[:1]]
    for metric in dict.fromkeys([measure_of(report).metric, *budgeted, *also_shown]):
        for split, label in _SPLITS.items():
            if metric in report["metrics"].get(split, {}).get("dense", ()) and (
                is_metric(metric) or split == "holdout"
            ):
                values = [report["metrics"][split][side][metric] for side in ("dense", "pruned")]
                before, after = (shown_value(metric, each) for each in values)
                beside = shown_value(metric, rule[split][metric]) if rule and metric in rule.get(split, ()) else ""
                rows.append([f"{metric}, {label}", before, beside, after, change(metric, *values)])
    columns = ["", "dense", f"best rule ({rule_name(rule['name'])})" if rule else "", "result", "change"]
    if not rule:
        columns, *rows = (row[:2] + row[3:] for row in (columns, *rows))
    return Table("Before and after", columns, rows)


def _is_label_free(report: Report) -> bool:
    return metric_named(measure_of(report).metric).label_free


def _labelled(scores: Report) -> list[str]:
    return [name for name in scores if is_metric(name) and not metric_named(name).label_free]


def recovery(report: Report) -> Table:
    """Reports of the first release have none."""
    found, metric, rows = report.get("recovery"), measure_of(report).metric, []
    if found:
        dense = report["metrics"]["search"]["dense"][metric]
        distilled = f"distilled, {found['steps']:,} steps in {found['rounds']} round{'s' * (found['rounds'] > 1)}"
        for label, side in (("only cut and refitted", found["before"]), (distilled, found["after"])):
            figures = shown_value(metric, side[metric]), change(metric, dense, side[metric])
            rows.append([label, *figures, shown_value("loss", side["divergence"])])
    return Table("Recovery", ["the result's shape", f"{metric}, search data", "change", "divergence"], rows)


def frontier(report: Report) -> Table:
    """A row for each point of the report's frontier, in its order."""
    metric, dense = measure_of(report).metric, {key: each["dense"] for key, each in report["metrics"].items()}
    rows, result, is_missed = [], result_point(report), outcome_of(report) == "missed"
    for number, point in enumerate(report["frontier"]):
        trial: Report = next((each for each in report["ladder"] if is_same(each, point)), {})
        holdout, status = trial.get("holdout"), _outcome(report, trial)
        if point is result:
            holdout = report["metrics"]["holdout"]["pruned"]
            status = "the result (misses)" if is_missed else "the result"
        on_search = change(metric, dense["search"][metric], point["search"].get(metric))
        held_out = change(metric, dense["holdout"][metric], holdout.get(metric)) if holdout else ""
        rows.append([str(number), times(size_of(report, point)), on_search, held_out, status])
    columns = ["point", GAINS[report["spec"]["minimize"]], f"{metric}, search data", "held out", ""]
    result_row = next((number for number, point in enumerate(report["frontier"]) if point is result), None)
    return Table("Frontier", columns, rows, notes=_how_points_are_judged(report), result_row=result_row)


def _how_points_are_judged(report: Report) -> list[str]:
    if not report["spec"]["budget"]:
        return []
    if (confidence := report["spec"]["confidence"] or 0.5) == 0.5:
        return ["A budget must hold on both the search data and the held-out data."]
    return [
        f"A point is judged by the bound on its held-out loss at {100 * confidence:g}% confidence, so it can miss a "
        "budget that the loss itself is within."
    ]


def _outcome(report: Report, trial: Report) -> str:
    """Among several budgets a miss names its own, since the row shows only the first."""
    if "within_budget" not in trial or trial["within_budget"]:
        return "within budget" if "within_budget" in trial else "not tested"
    missed = trial.get("missed")  # Reports of the first release name none.
    if missed and len(report["budgets"]) > 1:
        return f"misses {' and '.join(missed)}"
    return "misses the budget" if len(report["spec"]["budget"]) == 1 else "misses a budget"


def rounds(report: Report) -> Table:
    metric, dense = measure_of(report).metric, report["metrics"]["search"]["dense"]
    rows = [
        [
            str(each["round"]),
            times(each["compression"]),
            change(metric, dense[metric], each["search"][metric]),
            "returned" if each["returned"] else each["status"],
        ]
        for each in report["rounds"]
    ]
    return Table("Rounds", ["round", "fewer weights", f"{metric}, search data", ""], rows)


def onnx(report: Report) -> Table:
    found, metric = report["onnx"] or {}, measure_of(report).metric
    models = {name: found[name] for name in ("dense", "dense_int8", "pruned", "pruned_int8") if name in found}
    scored = [name for each in models.values() for name in each["metrics"]["holdout"]]
    metric = metric if metric in scored or not scored else scored[0]
    rows = [
        [
            name.replace("_", ", ") + ("" if each.get("delivered", True) else " (over budget: withheld)"),
            f"{each['bytes']:,}",
            milliseconds(each["latency_ms"]),
            shown_value(metric, each["metrics"]["holdout"].get(metric)),
        ]
        for name, each in models.items()
    ]
    return Table("ONNX", [found.get("runtime", ""), "bytes", "latency", f"{metric}, held out"], rows)


def groups(report: Report) -> Table:
    rows = []
    for each in report["groups"]:
        size, kept = f"{each['size']:,} {each['unit']}".removesuffix(" weights"), f"{each['kept']:,}"
        if each["unit"] == "bits":
            size, kept = "float", f"{kept} bits" if each["rate"] else "float"
        if each["kept"] or each["unit"] != "bits":
            rows.append([each["name"], size, kept, f"{each['rate']:.1%}" if each["kept"] else "removed"])
    notes = []
    if any(each["unit"] == "bits" for each in report["groups"]):
        notes.append("NAME#bits is the precision of those weights. Its rate is the share of their 32 bits saved.")
    columns = ["group", "size", "kept", "rate"]
    return Table("Groups", columns, rows if report["verdict"] != "unchanged" else [], notes=notes)


def classes(report: Report) -> Table:
    """The class that lost most comes first."""
    rows = []
    for each in sorted(report["classes"], key=lambda each: each["pruned"]["recall"] - each["dense"]["recall"]):
        recalls = each["dense"]["recall"], each["pruned"]["recall"]
        figures = *(f"{recall:.1%}" for recall in recalls), change("accuracy", *recalls)
        rows.append([each["name"], f"{each['examples']:,}", *figures])
    return Table(
        "Classes",
        ["class", "examples", "dense recall", "result", "change"],
        rows if report["verdict"] != "unchanged" else [],
    )


def skipped(report: Report) -> Table:
    alike = defaultdict(list)
    for each in report["skipped"]:
        alike[each["reason"]].append(each)
    rows = []
    for reason, layers in alike.items():
        rows.append([listing([each["name"] for each in layers], 12), reason])
        if "time_share" in layers[0]:
            dense, pruned = (sum(each[key] for each in layers) for key in ("time_share", "result_time_share"))
            rows[-1].append(f"{dense:.0%} of the dense model's time, {pruned:.0%} of the result's")
    columns = ["layers", "why", "time"][: len(rows[0]) if rows else 2]
    return Table("Skipped layers", columns, rows, numbers=False)
