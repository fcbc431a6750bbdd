"""The closing table."""

from typing import Any

from rich import box
from rich.table import Column, Table

from pruning.metrics.catalog import BLEU, METRICS
from service.cli.terminal import console, text

_SPLITS = {"search": "search half", "holdout": "held-out half", "test": "test"}
_MOST_GROUPS = 20
Report = dict[str, Any]


def print_summary(report: Report) -> None:
    screen = console()
    screen.print(text(headline(report), "bold"))
    screen.print(_before_and_after(report))
    if report["rounds"]:
        screen.print(_rounds(report))
    if report["verdict"] != "unchanged":
        screen.print(_groups(report))
    for note in [*_rule(report), *report["notes"]]:
        screen.print(text(note))


def headline(report: Report) -> str:
    name, holdout, metric = report["spec"]["name"], report["metrics"]["holdout"], _main_metric(report)
    if report["verdict"] == "unchanged":
        return f"{name}: unchanged. Nothing could be pruned within {' and '.join(report['spec']['budget'])}."
    change = _change(metric, holdout["dense"][metric], holdout["pruned"][metric])
    return (
        f"{name}: {report['size']['compression']:.1f}x fewer weights, {metric} {change} "
        f"on {holdout['examples']:,} held-out examples ({report['verdict']})."
    )


def _main_metric(report: Report) -> str:
    budgets = report["spec"]["budget"]
    return budgets[0].partition(":")[0] if budgets else next(iter(report["frontier"][0]["search"]))


def _is_share(metric: str) -> bool:
    return METRICS[metric].point == 0.01


def shown_value(metric: str, value: float | None) -> str:
    return "not a number" if value is None else f"{value:.2%}" if _is_share(metric) else f"{value:.4g}"


def _change(metric: str, dense: float | None, pruned: float | None) -> str:
    if dense is None or pruned is None:
        return "not measurable"
    if _is_share(metric) or metric == BLEU:
        return f"{(pruned - dense) * (100 if _is_share(metric) else 1):+.2f} points"
    return f"{(pruned - dense) / abs(dense):+.1%}" if dense else f"{pruned:+.3g}"


def _table(first: str, *others: str) -> Table:
    return Table(
        Column(first, overflow="fold"), *(Column(each, justify="right") for each in others), box=box.SIMPLE_HEAD
    )


def _before_and_after(report: Report) -> Table:
    table = _table("", "dense", "pruned", "change")
    dense, pruned = report["size"]["dense"], report["size"]["pruned"]
    for key, label, word in (
        ("nonzero", "non-zero parameters", "fewer"),
        ("bytes", "file bytes (pruned: packed)", "smaller"),
    ):
        table.add_row(label, f"{dense[key]:,}", f"{pruned[key]:,}", f"{dense[key] / pruned[key]:.1f}x {word}")
    latencies = (f"{ms:,.0f} ms" if (ms := side["latency_ms"]) >= 100 else f"{ms:.3g} ms" for side in (dense, pruned))
    table.add_row(f"latency, batch of {report['spec']['latency_batch_size']}", *latencies, "")
    for metric in dict.fromkeys([_main_metric(report), *(each.partition(":")[0] for each in report["spec"]["budget"])]):
        for split, label in _SPLITS.items():
            if scores := report["metrics"].get(split):
                values = scores["dense"][metric], scores["pruned"][metric]
                table.add_row(
                    f"{metric}, {label}", *(shown_value(metric, each) for each in values), _change(metric, *values)
                )
    return table


def _rounds(report: Report) -> Table:
    metric = _main_metric(report)
    table, dense = _table("round", "fewer weights", f"{metric}, search half", ""), report["metrics"]["search"]["dense"]
    for each in report["rounds"]:
        outcome = "returned" if each["returned"] else each["status"]
        change = _change(metric, dense[metric], each["search"][metric])
        table.add_row(str(each["round"]), f"{each['compression']:.1f}x", change, outcome)
    return table


def _groups(report: Report) -> Table:
    table = _table("group", "size", "kept", "rate")
    largest = {group["name"] for group in sorted(report["groups"], key=lambda group: -group["size"])[:_MOST_GROUPS]}
    for group in report["groups"]:
        if group["name"] in largest:
            table.add_row(text(group["name"]), f"{group['size']:,}", f"{group['nonzero']:,}", f"{group['rate']:.1%}")
    if smaller := len(report["groups"]) - len(largest):
        table.add_row(f"{smaller} smaller groups: see report.json")
    for skipped in report["skipped"][:_MOST_GROUPS]:
        table.add_row(text(f"{skipped['name']}: {skipped['reason']}", "dim"), "", "", "skipped")
    return table


def _rule(report: Report) -> list[str]:
    best, metric = report["baselines"][0], _main_metric(report)
    if "holdout" not in best:
        return []
    if report["search"]["rates_from"] == best["name"]:
        beaten = "" if report["spec"]["search"] == "rules" else ", which the search did not beat"
        return [f"The rates are those of the best fixed rule ({best['name']}){beaten}."]
    change = _change(metric, report["metrics"]["holdout"]["dense"][metric], best["holdout"][metric])
    return [f"At the same size, the best fixed rule ({best['name']}) gives {metric} {change} on the held-out half."]
