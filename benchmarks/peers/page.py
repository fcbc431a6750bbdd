"""The figures as Markdown tables and a chart."""

import re
import statistics
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.jobs import spread
from benchmarks.peers.optimisers import GREEDY, OURS, RULE, geometric_mean
from benchmarks.records import markdown_table

Results = dict[str, Any]  # by workload, and `scaling`
CHART, CLASSIC = "peers.svg", "classic NCS"


def _compressions(found: Results) -> dict[str, list[float]]:
    rows = {name: [each] for name, each in found["fixed"].items()} | {CLASSIC: found["classic at equal loss"]}
    return rows | {name: [s["compression"][name] for s in found["searches"]] for name in _searches(found)}


def _searches(found: Results) -> list[str]:
    return sorted(found["searches"][0]["compression"], key=lambda name: name == OURS)


def _gain(found: Results, over: list[str]) -> list[float]:
    return [s["compression"][OURS] / max(s["compression"][name] for name in over) for s in found["searches"]]


def _peers(workloads: Results) -> str:
    columns = [_compressions(found) for found in workloads.values()]
    rows = [[name, *(spread(column[name], "{:.1f}x") for column in columns)] for name in columns[0]]
    return markdown_table(["method", *workloads], rows)


def _earnings(workloads: Results) -> str:
    def over_the_rule(name: str) -> list[list[float]]:
        return [[s["divergence"][name] for s in found["searches"]] for found in workloads.values()]

    optimisers = [name for name in _searches(next(iter(workloads.values()))) if name not in (OURS, RULE)]
    rows = {
        "our compression over the best rule's": [_gain(found, [RULE]) for found in workloads.values()],
        "over the better of TPE and CMA-ES": [_gain(found, optimisers) for found in workloads.values()],
    } | {f"divergence: {name}": over_the_rule(name) for name in (OURS, GREEDY, *optimisers)}
    cells = [
        [name, *(spread(each, "{:.2f}") for each in row), f"{geometric_mean([v for each in row for v in each]):.2f}"]
        for name, row in rows.items()
    ]
    return markdown_table(["", *workloads, "geometric mean"], cells)


def _speed(workloads: Results) -> str:
    columns = []
    for found in workloads.values():
        classic, pairs = found["classic"], found["speed"]
        throughputs = [two["per_second"] / one["per_second"] for one, two in pairs]
        seconds, cost = (statistics.median(each[key] for each in classic) for key in ("seconds", "cost"))
        matched = [min((at for at, own in j["held"] if own <= cost), default=float("inf")) for j in found["jobs"]]
        columns.append(
            {
                "classic, seconds": spread([each["seconds"] for each in classic], "{:.0f}"),
                "our whole job is shorter by": spread([seconds / j["seconds"] for j in found["jobs"]], "{:.1f}x"),
                "we hold as small a result sooner by": spread([seconds / each for each in matched], "{:.0f}x"),
                "search throughput, two processes over one": spread(throughputs, "{:.2f}x"),
                "outside passes and refits, one process": spread([one["outside"] for one, _ in pairs], "{:.0%}"),
                "the same on two, with their waiting": spread([two["outside"] for _, two in pairs], "{:.0%}"),
            }
        )
    return markdown_table(["", *workloads], [[name, *(column[name] for column in columns)] for name in columns[0]])


def _scaling(sizes: Results) -> str:
    base, keys = sizes["base"], ("seconds", "search_seconds", "peak_bytes")
    rows = [
        [name, *(f"{each[key] / base[key]:.2f}x" for key in keys)] for name, each in sizes.items() if each is not base
    ]
    return markdown_table(["", "whole job's time", "search's time", "peak memory of a process"], rows)


def _draw(workloads: Results, path: Path) -> None:
    figure = Figure(figsize=(2.2 + 2.1 * len(workloads), 3.3), layout="constrained")
    for axes, (name, found) in zip(
        figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], workloads.items(), strict=True
    ):
        rows = _compressions(found)
        for place, (method, values) in enumerate(rows.items()):
            colour = "#2459d6" if method == OURS else "#93b1f2" if "our refit" in method else "#a3adbc"
            median = statistics.median(values)
            reach = [[median - min(values)], [max(values) - median]] if len(values) > 1 else None
            axes.barh(place, median, color=colour, xerr=reach, error_kw={"linewidth": 1})
            axes.annotate(
                f"{median:.1f}x", (max(values), place), (3, 0), textcoords="offset points", va="center", size=8
            )
        axes.set(ylim=(len(rows) - 0.4, -0.6), xticks=[], xlim=(0, 1.3 * max(map(max, rows.values()))))
        axes.set_yticks(range(len(rows)), list(rows), size=9)
        axes.set_title(name, size=10, loc="left")
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.hashsalt": "evoprune", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def write_page(results: Results, page: Path) -> None:
    """Each table goes between the page's `<!-- NAME -->` and `<!-- end -->`, or is added to the page."""
    workloads = {name: each for name, each in results.items() if name != "scaling"}
    tables = {make.__name__[1:]: make(workloads) for make in (_peers, _earnings, _speed)}
    text = page.read_text() if page.exists() else f"![Compression at equal test loss]({CHART})\n"
    for name, table in (tables | {"scaling": _scaling(results["scaling"])}).items():
        block = f"<!-- {name} -->\n{table}\n<!-- end -->"
        text, found = re.subn(rf"<!-- {name} -->.*?<!-- end -->", block, text, flags=re.DOTALL)
        text += "" if found else f"\n{block}\n"
    page.write_text(text)
    _draw(workloads, page.with_name(CHART))
