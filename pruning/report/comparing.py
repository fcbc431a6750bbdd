"""Several jobs' results in one table and one chart."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from evoprune.pruning.compression.gains import GAINS, times
from evoprune.pruning.report.charts import loss_title
from evoprune.pruning.report.tables import Table
from evoprune.pruning.report.verdict import outcome_of
from evoprune.pruning.report.wording import (
    Report,
    counts_another_file,
    file_size,
    loss_or_gain,
    lost,
    lost_heading,
    measure_for,
    measure_of,
    served_file,
    speed,
)
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.quantities import Budget, parse_budget

MOST_JOBS = 20


@dataclass(frozen=True)
class Comparison:
    """Rows and points are in the order of the jobs, and numbered from 1."""

    table: Table
    chart: dict[str, Any]
    notes: list[str]


def check_count(count: int) -> None:
    if not 2 <= count <= MOST_JOBS:
        advice = "Name another." if count < 2 else "Name fewer."
        raise SpecError(f"A comparison takes 2 to {MOST_JOBS} different jobs, not {count}. {advice}")


def compare_reports(reports: dict[str, Report]) -> Comparison:
    """Each is under its job's id, or its path."""
    check_count(len(reports))
    jobs = list(reports.values())
    measure = _shared_measure(jobs)
    return Comparison(_table(jobs, measure), _chart(reports, measure), _notes(jobs, measure))


def _shared_measure(jobs: list[Report]) -> Budget | None:
    """The first job's own, or else the first that all were scored by."""
    scored = [each["metrics"]["holdout"]["pruned"] for each in jobs]
    measures = [*map(measure_of, jobs), *(measure_for([], [name]) for name in scored[0])]
    return next((each for each in measures if all(each.metric in scores for scores in scored)), None)


def _held_out_loss(report: Report, measure: Budget) -> float | None:
    return lost(report, "holdout", report["metrics"]["holdout"]["pruned"], measure)


def _factor(report: Report, minimized: str) -> float:
    dense, pruned = report["size"]["dense"], report["size"]["pruned"]
    factors = {
        "weights": report["size"]["compression"],
        "macs": dense["macs"] / max(pruned["macs"], 1),
        "latency": report["latency"]["speedup"]["median"],
        "bytes": dense["bytes"] / pruned["bytes"],
    }
    return factors[minimized]


def _table(jobs: list[Report], measure: Budget | None) -> Table:
    shows_macs = any(_factor(each, "macs") > 1 for each in jobs)
    factors = ["weights", "macs"] if shows_macs else ["weights"]
    rows = []
    for number, report in enumerate(jobs, 1):
        spec, own = report["spec"], measure or measure_of(report)
        goal = " and ".join(spec["budget"]) or (f"target {spec['target']}" if spec["target"] else "given rates")
        loss = loss_or_gain(_held_out_loss(report, own), own) + ("" if measure else f" ({own.metric})")
        gains = [times(_factor(report, each)) for each in factors]
        size = f"{file_size(report['size']['pruned']['bytes'])} ({times(_factor(report, 'bytes'))})"
        rows.append(
            [f"{number}. {spec['name']}", outcome_of(report), goal, loss, *gains, speed(report["latency"]), size]
        )
    heading = lost_heading(jobs[0], measure) if measure else "lost"
    columns = ["job", "outcome", "goal", f"{heading}, held out", *(GAINS[each] for each in factors), "speed", "size"]
    return Table("Comparison", columns, rows)


def _chart(reports: dict[str, Report], measure: Budget | None) -> dict[str, Any]:
    """Along what all of them minimised, or else along the file's size. A point with no loss is not drawn."""
    jobs = list(reports.values())
    minimized, *others = {each["spec"]["minimize"] for each in jobs}
    if others or (minimized == "macs" and all(_factor(each, "macs") <= 1 for each in jobs)):
        minimized = "bytes"
    is_shared = all(measure in [*map(parse_budget, each["spec"]["budget"])] for each in jobs)
    points = [
        {
            "number": number,
            "source": source,
            "name": report["spec"]["name"],
            "outcome": outcome_of(report),
            "size": _factor(report, minimized),
            "loss": _held_out_loss(report, measure) if measure else None,
        }
        for number, (source, report) in enumerate(reports.items(), 1)
    ]
    return {
        "size": {"title": "faster, as measured" if minimized == "latency" else GAINS[minimized]},
        "loss": {
            "title": loss_title(measure) if measure else "",
            "budget": measure.amount if measure and is_shared else None,
        },
        "points": points,
    }


def _model(report: Report) -> object:
    """A file counts by its content, since the same one has other names on a server and in a folder."""
    inputs, spec = report["inputs"], report["spec"]
    named = str(spec["model"]).rpartition(":")[2] if "model" in inputs and ":" in str(spec["model"]) else ""
    source = (inputs["model"], named) if "model" in inputs else spec["model"]
    return source, inputs.get("weights"), report["size"]["dense"]["parameters"]


def _data(report: Report) -> object:
    return report["inputs"].get("holdout") or report["inputs"].get("data")


def _held_out_rows(report: Report) -> object:
    seed = None if "holdout" in report["inputs"] else report["spec"]["seed"]
    return seed, report["metrics"]["holdout"]["examples"]


def _timing(report: Report) -> object:
    latency = report["latency"]
    runtime = latency.get("runtime", "torch").split()[0]
    return runtime, latency["hardware"], latency["batch_size"], latency["threads"]


def _notes(jobs: list[Report], measure: Budget | None) -> list[str]:
    notes = []
    revisions = {each.get("revision") for each in jobs} - {None}
    if groups := _groups(jobs, _model) or (len(revisions) > 1 and _groups(jobs, lambda each: each.get("revision"))):
        notes.append(f"The jobs differ in their model ({groups}). Each figure is against its job's own dense model.")
    if groups := _groups(jobs, _data):
        notes.append(f"The jobs differ in their data ({groups}), so their losses are not on the same examples.")
    elif groups := _groups(jobs, _held_out_rows):
        notes.append(f"The jobs held out different examples of the same data ({groups}), so small gaps may be chance.")
    if groups := _groups(jobs, lambda each: measure_of(each).metric):
        shown = f"All are shown by {measure.metric}." if measure else "They share none, so the chart has no points."
        notes.append(f"The jobs differ in their metric ({groups}). {shown}")
    if groups := _groups(jobs, _timing):
        notes.append(f"The jobs were timed in different runtimes, machines, batches or threads ({groups}).")
    if groups := _groups(jobs, served_file):
        notes.append(f"Some sizes are of the packed file and some of model.onnx ({groups}).")
    if packed := [str(number) for number, each in enumerate(jobs, 1) if counts_another_file(each)]:
        notes.append(f"The size of {', '.join(packed)} is the packed file's. The model.onnx that is served is larger.")
    return notes


def _groups(jobs: list[Report], key: Callable[[Report], object]) -> str:
    """As in "1, 3 against 2". It is empty if all are alike."""
    alike = defaultdict(list)
    for number, report in enumerate(jobs, 1):
        alike[repr(key(report))].append(str(number))
    return " against ".join(", ".join(each) for each in alike.values()) if len(alike) > 1 else ""
