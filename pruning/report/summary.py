"""All that is shown of a finished job."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from evoprune.pruning.compression.gains import times
from evoprune.pruning.export.artifacts import ARTIFACTS, ONNX, PACKED
from evoprune.pruning.report.beside import beside
from evoprune.pruning.report.budgets import BudgetLine, budget_lines
from evoprune.pruning.report.charts import charts_of
from evoprune.pruning.report.files import described_files
from evoprune.pruning.report.glossary import glossary_of
from evoprune.pruning.report.points import best_rule, result_point, size_of
from evoprune.pruning.report.tables import Table, tables_of
from evoprune.pruning.report.verdict import JobOutcome, counts_prunable_layers, headline, outcome_of
from evoprune.pruning.report.wording import (
    Report,
    amount,
    change,
    duration,
    file_size,
    is_served_as_onnx,
    measure_of,
    rounded,
    rule_name,
    served_file,
    shown_value,
    speed,
)
from evoprune.pruning.spec.quantities import Budget


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    detail: str


@dataclass(frozen=True)
class Summary:
    """Text for people, whose wording may change. report.json has the figures for programs."""

    name: str
    verdict: str
    outcome: JobOutcome
    headline: str
    budgets: list[BudgetLine]
    beside: Table  # the dense model, plain int8 and the result
    figures: list[Figure]
    tables: dict[str, Table]
    charts: dict[str, Any]
    warnings: list[str]
    notes: list[str]
    loading: str  # Python that loads the checkpoint, from within its folder
    files: dict[str, str]  # what each artifact is
    glossary: dict[str, str]  # of the terms that the rest uses


def summarize(report: Report, artifacts: Iterable[str] = ARTIFACTS) -> Summary:
    summary = Summary(
        name=report["spec"]["name"],
        verdict=report["verdict"],
        outcome=outcome_of(report),
        headline=headline(report),
        budgets=budget_lines(report),
        beside=beside(report),
        figures=_figures(report),
        tables=tables_of(report),
        charts=charts_of(report),
        warnings=list(dict.fromkeys(report["warnings"])),
        notes=[*_about_the_target(report), *_about_the_rule(report), *report["notes"]],
        loading=_loading(report),
        files=described_files(report, artifacts),
        glossary={},
    )
    return replace(summary, glossary=glossary_of(_words(summary)))


def _words(summary: Summary) -> str:
    """All that its pages say, with the charts' own labels."""
    words = [summary.headline, *summary.notes, *summary.warnings, *(each.words for each in summary.budgets)]
    for table in (summary.beside, *summary.tables.values()):
        words += [table.title, *table.columns, *table.notes]
        if table.title not in ("Groups", "Classes", "Skipped layers"):  # Their rows hold the user's names.
            words += [cell for row in table.rows for cell in row]
    if summary.charts["history"]:
        words.append("member, generation, fitness")
    return "\n".join(words)


def _figures(report: Report) -> list[Figure]:
    dense, pruned, search = report["size"]["dense"], report["size"]["pruned"], report["search"]
    measure, holdout = measure_of(report), report["metrics"]["holdout"]
    before, after = (holdout[side][measure.metric] for side in ("dense", "pruned"))
    scored = f"was {shown_value(measure.metric, before)}"
    if None not in (interval := holdout["lost"][measure.metric]["interval"]):
        low, high = (measure.in_unit(each, before) for each in interval)
        scored += f"; at 95%, {_interval(low, high, measure)}"
    figures = [
        Figure("non-zero weights", f"{pruned['nonzero']:,}", f"of {dense['parameters']:,}"),
        Figure(f"held-out {measure.metric}", shown_value(measure.metric, after), scored),
        Figure(served_file(report), file_size(pruned["bytes"]), f"{times(dense['bytes'] / pruned['bytes'])} smaller"),
    ]
    if dense["macs"] != pruned["macs"] or is_served_as_onnx(report):
        figures.append(Figure("latency", speed(report["latency"]), f"at a batch of {report['latency']['batch_size']}"))
    candidates = f"{search['evaluations']:,} candidate{'s' * (search['evaluations'] != 1)} scored"
    return [
        *figures[: 1 if report["verdict"] == "unchanged" else None],
        Figure("time", duration(report["seconds"]), candidates),
    ]


def _interval(low: float, high: float, measure: Budget) -> str:
    """Of the loss."""
    if low == high == 0:
        return "no worse"
    if low >= 0:
        return f"{rounded(low)} to {amount(high, measure)} worse"
    if high <= 0:
        return f"{rounded(abs(high))} to {amount(-low, measure)} better"
    return f"between {amount(-low, measure)} better and {amount(high, measure)} worse"


def _about_the_target(report: Report) -> list[str]:
    point = result_point(report)
    if not (report["spec"]["target"] and point):
        return []
    notes = ["The job had a target and no budget, so nothing limited its loss. Give a budget to have one held."]
    prunable, whole = report["search"]["dense_cost"] / max(point["cost"], 1e-9), size_of(report, point)
    if counts_prunable_layers(report) and times(prunable) != times(whole):
        notes.append(
            f"The target counts only the layers that can be pruned, which shrank {times(prunable)}. With the rest, "
            f"such as biases, the whole model shrank {times(whole)}."
        )
    return notes


def _about_the_rule(report: Report) -> list[str]:
    if (rule := best_rule(report)) is None:
        in_rounds = report["rounds"] or report.get("recovery")
        cause = "its rounds would all have to be trained too" if in_rounds else "that would have taken too long"
        absent = report["baselines"] and report["verdict"] != "unchanged"
        absent = absent and report["search"]["rates_from"] != "plain-int8"
        return [f"The best fixed rule was not built beside the result, since {cause}."] if absent else []
    name, metric = rule_name(rule["name"]), measure_of(report).metric
    if report["search"]["rates_from"] == rule["name"]:
        beaten = "" if report["spec"]["search"] == "rules" else ", which the search did not beat"
        return [f"The rates are those of the best fixed rule ({name}){beaten}."]
    changed = change(metric, report["metrics"]["holdout"]["dense"][metric], rule["holdout"][metric])
    return [f"At the same cost, the best fixed rule ({name}) gives {metric} {changed} on the held-out data."]


def _loading(report: Report) -> str:
    spec, kind = report["spec"], report.get("transformers_class")
    embeds_text = spec["task"] == "embedding" and bool(spec["window"])
    if is_served_as_onnx(report):
        session = f'session = onnxruntime.InferenceSession("{ONNX}")'
        return f"import onnxruntime\n\n{session}\noutputs = session.run(None, inputs)  # numpy arrays by their names"
    loader, load = "from load import load_pruned", f'model = load_pruned(model, "{PACKED}").eval()'
    size = report["size"]
    narrow = (
        report.get("opens_narrow", spec["uniform_widths"])
        or size["pruned"]["parameters"] == size["dense"]["parameters"]
    )
    if embeds_text:
        opening = "from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer"
        dense = f"{loader}\n{opening}(...)  # your dense model\n{load}"
        return f'{opening}("model")' if kind and narrow else dense
    if kind and narrow:
        return f'from transformers import {kind}\n\nmodel = {kind}.from_pretrained("model")'
    # Where blocks were removed, the config in model/ may have fewer layers than load.py needs to find.
    if not kind or any(each["unit"] == "block" and not each["kept"] for each in report["groups"]):
        return f"{loader}\n\nmodel = ...  # your dense model, as you always build it\n{load}"
    build = f'model = {kind}(AutoConfig.from_pretrained("model"))'
    return f"{loader}\nfrom transformers import AutoConfig, {kind}\n\n{build}\n{load}"
