"""The table of the dense model, plain int8 and the result."""

from evoprune.pruning.compression.gains import times
from evoprune.pruning.report.tables import Table
from evoprune.pruning.report.verdict import outcome_of
from evoprune.pruning.report.wording import (
    Report,
    counts_another_file,
    file_size,
    is_served_as_onnx,
    loss_or_gain,
    lost,
    lost_heading,
    measure_of,
    milliseconds,
    smaller,
    speed,
)

_UNKNOWN = "not measured"


def beside(report: Report) -> Table:
    latency, measure = report["latency"], measure_of(report)
    found = report.get("comparison") or {side: report["size"][side] for side in ("dense", "pruned")}
    dense_bytes = found["dense"]["bytes"]
    result_lost = loss_or_gain(lost(report, "holdout", report["metrics"]["holdout"]["pruned"]), measure)
    if outcome_of(report) == "missed" and report["spec"]["budget"]:
        result_lost += " (misses a budget)"
    rows = [
        ["dense", _time(latency["dense_ms"]), file_size(dense_bytes), ""],
        ["plain int8", *_plain_int8(report, found.get("plain_int8"), dense_bytes)],
        [
            "result",
            f"{_time(latency['pruned_ms'])} ({speed(latency)})",
            _size(found["pruned"]["bytes"], dense_bytes),
            result_lost,
        ],
    ]
    columns = ["", f"time, batch of {latency['batch_size']}", "size", f"{lost_heading(report, measure)}, held out"]
    return Table("Beside the dense model and plain int8", columns, rows, notes=_notes(report), result_row=2)


def _time(spread: Report) -> str:
    return milliseconds(spread).partition(" (")[0]


def _size(size_bytes: int, dense_bytes: int) -> str:
    return f"{file_size(size_bytes)} ({smaller(size_bytes, dense_bytes)})"


def _plain_int8(report: Report, plain: Report | None, dense_bytes: int) -> list[str]:
    if plain is None:
        return [_UNKNOWN] * 3
    time, loss, measure = "not timed", _UNKNOWN, measure_of(report)
    if plain["latency_ms"]:
        time = _time(plain["latency_ms"])
    if plain["latency_ms"] and is_served_as_onnx(report):
        factor = report["latency"]["dense_ms"]["median"] / plain["latency_ms"]["median"]
        time += f" ({times(factor)} faster)" if factor >= 1 else f" ({times(1 / factor)} slower)"
    if measure.metric in (losses := plain["lost"].get("holdout", {})):
        dense, own = report["metrics"]["holdout"]["dense"][measure.metric], losses[measure.metric]
        loss = loss_or_gain(None if own is None or dense is None else measure.in_unit(own, dense), measure)
    if missed := [each for each in plain.get("budgets", ()) if not each["held"]]:
        by_bound = all(each["used"] is not None and each["used"] <= each["allowed"] for each in missed)
        loss += " (its bound misses a budget)" if by_bound else " (misses a budget)"
    return [time, _size(plain["bytes"], dense_bytes), loss]


def _notes(report: Report) -> list[str]:
    latency, plain = report["latency"], (report.get("comparison") or {}).get("plain_int8")
    threads = f"{latency['threads']} thread{'s' * (latency['threads'] != 1)}"
    notes = [f"Timed in {latency.get('runtime', 'torch')} on {latency['hardware']}, with {threads}."]
    if is_served_as_onnx(report):
        notes.append(
            "Plain int8 is onnxruntime's own quantisation of the dense model."
            if plain
            else "onnxruntime could not quantise the dense model, as the warning says."
        )
        if counts_another_file(report):
            packed = file_size(report["size"]["pruned"]["bytes"])
            notes.append(f"These sizes are of ONNX files. The packed file, which is for torch, takes {packed}.")
        return notes
    if plain is None:
        notes.append("The release that ran this job did not compare with plain int8. Run the job again to see it.")
    else:
        notes.append(
            "Plain int8 is the dense model with its matrices rounded to a byte a weight. torch loads them as floats, "
            "so it saves bytes and no time."
        )
    if plain and plain.get("not_scored"):
        notes.append(f"It was not scored: {plain['not_scored']}.")
    exported = report["onnx"] or {}
    if "dense_int8" in exported:
        dense, int8, result = (_time(exported[each]["latency_ms"]) for each in ("dense", "dense_int8", "pruned"))
        notes.append(f"In onnxruntime the dense model takes {dense}, plain int8 {int8} and the result {result}.")
    elif plain:
        notes.append("To time it in int8 kernels, give runtime: onnx or export: onnx.")
    return notes
