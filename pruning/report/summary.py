"""All that is shown of a finished job."""

from dataclasses import dataclass
from typing import Any

from evoprune.pruning.export.artifacts import ONNX, PACKED
from evoprune.pruning.report.charts import charts_of
from evoprune.pruning.report.tables import Table, best_rule, served_file, tables_of
from evoprune.pruning.report.wording import (
    Report,
    amount,
    change,
    duration,
    file_size,
    headline,
    is_served_as_onnx,
    measure_of,
    rounded,
    rule_name,
    shown_value,
    speed,
    times,
)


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
    headline: str
    figures: list[Figure]
    tables: dict[str, Table]
    charts: dict[str, Any]
    warnings: list[str]
    notes: list[str]
    loading: str  # Python that loads the checkpoint, from within its folder


def summarize(report: Report) -> Summary:
    return Summary(
        name=report["spec"]["name"],
        verdict=report["verdict"],
        headline=headline(report),
        figures=_figures(report),
        tables=tables_of(report),
        charts=charts_of(report),
        warnings=report["warnings"],
        notes=[*_about_the_rule(report), *report["notes"]],
        loading=_loading(report),
    )


def _figures(report: Report) -> list[Figure]:
    dense, pruned, search = report["size"]["dense"], report["size"]["pruned"], report["search"]
    measure, holdout = measure_of(report), report["metrics"]["holdout"]
    before, after = (holdout[side][measure.metric] for side in ("dense", "pruned"))
    scored = f"was {shown_value(measure.metric, before)}"
    if None not in (interval := holdout["lost"][measure.metric]["interval"]):
        low, high = (measure.in_unit(each, before) for each in interval)
        scored += f"; loses {rounded(low)} to {amount(high, measure)} at 95%"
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
