"""The closing table."""

from collections import defaultdict
from typing import Any

from rich import box
from rich.table import Column, Table

from pruning.errors import listing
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
    if report["onnx"]:
        screen.print(_onnx(report))
    if report["verdict"] != "unchanged":
        screen.print(_groups(report))
    for line in _skipped(report):
        screen.print(text(line, "dim"))
    for note in [*_rule(report), *report["notes"]]:
        screen.print(text(note))


def headline(report: Report) -> str:
    name, holdout, metric = report["spec"]["name"], report["metrics"]["holdout"], _main_metric(report)
    if report["verdict"] == "unchanged":
        return f"{name}: unchanged. Nothing could be pruned within {' and '.join(report['spec']['budget'])}."
    change = _change(metric, holdout["dense"][metric], holdout["pruned"][metric])
    return (
        f"{name}: {_gain(report)}, {metric} {change} "
        f"on {holdout['examples']:,} held-out examples ({report['verdict']})."
    )


def _gain(report: Report) -> str:
    size, gains = report["size"], []
    if report["spec"]["structure"] == "channels":
        gains.append(f"{size['dense']['macs'] / max(size['pruned']['macs'], 1):.1f}x fewer MACs")
    gains.append(f"{size['compression']:.1f}x fewer weights")
    return ", ".join(gains + [_speed(report["latency"])] * report["latency"]["faster"])


def _speed(latency: Report) -> str:
    median = latency["speedup"]["median"]
    return (
        f"{median:.1f}x faster"
        if latency["faster"]
        else f"{1 / median:.1f}x slower"
        if latency["slower"]
        else "no gain"
    )


def _milliseconds(spread: Report) -> str:
    low, median, high = (
        f"{ms:,.0f}" if (ms := spread[key]) >= 100 else f"{ms:.3g}" for key in ("low", "median", "high")
    )
    return f"{median} ms ({low}-{high})"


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
        *[("macs", "MACs per example", "fewer")] * (dense["macs"] != pruned["macs"]),
        ("bytes", "file bytes (pruned: packed)", "smaller"),
    ):
        table.add_row(label, f"{dense[key]:,}", f"{pruned[key]:,}", f"{dense[key] / pruned[key]:.1f}x {word}")
    latency = report["latency"]
    times = (_milliseconds(latency[key]) for key in ("dense_ms", "pruned_ms"))
    table.add_row(f"latency, batch of {latency['batch_size']}", *times, _speed(latency))
    for metric in dict.fromkeys([_main_metric(report), *(each.partition(":")[0] for each in report["spec"]["budget"])]):
        for split, label in _SPLITS.items():
            if scores := report["metrics"].get(split):
                values = scores["dense"][metric], scores["pruned"][metric]
                table.add_row(
                    f"{metric}, {label}", *(shown_value(metric, each) for each in values), _change(metric, *values)
                )
    return table


def _onnx(report: Report) -> Table:
    onnx, names = report["onnx"], ("dense", "dense_int8", "pruned", "pruned_int8")
    rows = {name.replace("_", ", "): onnx[name] for name in names if name in onnx}
    scored = [name for row in rows.values() for name in row["metrics"]["holdout"]]
    metric = _main_metric(report) if _main_metric(report) in scored or not scored else scored[0]
    table = _table(onnx["runtime"], "bytes", "latency", f"{metric}, held out")
    for name, row in rows.items():
        value = shown_value(metric, row["metrics"]["holdout"][metric])
        table.add_row(name, f"{row['bytes']:,}", _milliseconds(row["latency_ms"]), value)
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
            size = f"{group['size']:,} {group['unit']}".removesuffix(" weights")
            table.add_row(text(group["name"]), size, f"{group['kept']:,}", f"{group['rate']:.1%}")
    if smaller := len(report["groups"]) - len(largest):
        table.add_row(f"{smaller} smaller groups: see report.json")
    return table


def _skipped(report: Report) -> list[str]:
    names = defaultdict(list)
    for each in report["skipped"]:
        names[each["reason"]].append(each["name"])
    lines = [f"Skipped {listing(each)}: {reason}." for reason, each in names.items()]
    return lines[:_MOST_GROUPS] + ["More are skipped: see report.json."] * (len(lines) > _MOST_GROUPS)


def _rule(report: Report) -> list[str]:
    best, metric = report["baselines"][0], _main_metric(report)
    if "holdout" not in best:
        return []
    if report["search"]["rates_from"] == best["name"]:
        beaten = "" if report["spec"]["search"] == "rules" else ", which the search did not beat"
        return [f"The rates are those of the best fixed rule ({best['name']}){beaten}."]
    change = _change(metric, report["metrics"]["holdout"]["dense"][metric], best["holdout"][metric])
    return [f"At the same cost, the best fixed rule ({best['name']}) gives {metric} {change} on the held-out half."]
