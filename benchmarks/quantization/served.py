"""Jobs under `runtime: onnx`, beside the peers. Every file is timed and scored here, without evoprune's code."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from benchmarks.jobs import run_in_process
from benchmarks.pretrained import labelled_batches
from benchmarks.records import Record
from benchmarks.speed.subjects import Subject
from evoprune.pruning.spec.job import JobSpec

# Each library's own switch for its telemetry, which is read at the import.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1", "CI": "true"}

Feeds = dict[str, Any]
Batches = list[tuple[Feeds, Any]]  # with their labels
Runner = Callable[[Feeds], Any]
_THREADS, _SECONDS, _CALIBRATION_BATCHES, _ALLOWED = 2, 15, 10, 0.01


@dataclass(frozen=True)
class Data:
    calibration: list[Feeds]
    valid: Batches
    test: Batches
    timed: Feeds

    @classmethod
    def of(cls, subject: Subject) -> "Data":
        train, valid, test = (_batches(subject.fields[name]) for name in ("train", "data", "test"))
        x = subject.batch.numpy()
        timed = {"input": x} if subject.images else {"input_ids": x, "attention_mask": np.ones_like(x)}
        return cls([feeds for feeds, _ in train[:: len(train) // _CALIBRATION_BATCHES]], valid, test, timed)


def _batches(path: str) -> Batches:
    if path.endswith(".tsv"):  # These are padded, as a user's would be.
        names = "input_ids", "attention_mask"
        return [({name: x[name].numpy() for name in names}, y.numpy()) for x, y in labelled_batches(Path(path))]
    x, y = (np.load(path)[key] for key in "xy")
    return [({"input": x[start : start + 64]}, y[start : start + 64]) for start in range(0, len(x), 64)]


def run_served(subject: Subject, changes: dict[str, Any], folder: Path) -> Record:
    """Leaves the job's files in `folder`."""
    goal = {"budget": subject.budget, "runtime": "onnx", "latency_batch_size": len(subject.batch)}
    folder.mkdir(parents=True)
    report = run_in_process(JobSpec(**subject.fields | goal | changes), folder)
    return {"minutes": report["seconds"] / 60, "kept": {each["name"]: each["kept"] for each in report["groups"]}}


def compare_served(subject: Subject, folders: dict[str, Path]) -> Record:
    """By name: each runner's `ms`, its `speedup` over plain int8 with the quartiles, its `bytes` and `test_loss`."""
    data = Data.of(subject)
    with tempfile.TemporaryDirectory() as scratch:
        dense, int8, by_nncf = (Path(scratch, name) for name in ("float.onnx", "int8.onnx", "nncf.xml"))
        _export(subject, data, dense)
        _plain_int8(dense, int8, data, static=bool(subject.images))
        files = {"float": dense, "plain int8": int8} | {name: each / "model.onnx" for name, each in folders.items()}
        runners = {name: in_onnxruntime(path) for name, path in files.items()}
        runners["NNCF in OpenVINO"] = _nncf(dense, by_nncf, data, is_transformer=not subject.images)
        sizes = {name: path.stat().st_size for name, path in files.items()}
        sizes["NNCF in OpenVINO"] = by_nncf.stat().st_size + by_nncf.with_suffix(".bin").stat().st_size
    timings = in_turns(runners, data.timed)
    accuracies = {name: _accuracy(runner, data.test) for name, runner in runners.items()}
    best = min(("float", "plain int8"), key=lambda name: statistics.median(timings[name]))
    return {
        name: {
            "ms": statistics.median(timings[name]),
            "speedup": np.quantile(np.divide(timings[best], timings[name]), [0.25, 0.5, 0.75]).tolist(),
            "bytes": sizes[name],
            "test_loss": 100 * (accuracies["float"] - accuracies[name]),
        }
        for name in runners
    }


def _export(subject: Subject, data: Data, path: Path) -> None:
    tensors = {name: torch.from_numpy(each) for name, each in data.timed.items()}
    args, kwargs = (tuple(tensors.values()), {}) if subject.images else ((), tensors)
    axes = dict.fromkeys(range(1 if subject.images else 2), torch.export.Dim.AUTO)
    options: dict[str, Any] = {"input_names": list(tensors), "dynamic_shapes": [axes] * len(tensors), "verbose": False}
    torch.onnx.export(subject.dense().eval(), args, path, kwargs=kwargs, external_data=False, **options)


def _plain_int8(source: Path, path: Path, data: Data, static: bool) -> None:
    """As onnxruntime's guide advises: static for a convolutional model, dynamic for a transformer."""
    from onnxruntime import quantization

    if not static:
        return dynamic_int8(source, path)
    reader = SimpleNamespace(get_next=partial(next, iter(data.calibration), None))
    unsigned = quantization.QuantType.QUInt8
    return quantization.quantize_static(_graph(source), path, reader, per_channel=True, activation_type=unsigned)


def dynamic_int8(source: Path, path: Path) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(_graph(source), path, per_channel=True)


def _graph(path: Path) -> Any:
    import onnx

    graph = onnx.load(path)
    del graph.graph.value_info[:]  # The quantiser transposes weights, and then trips over their recorded shapes.
    return graph


def in_onnxruntime(path: Path) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow the next one timed.
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    # A job's graph takes all that the tokenizer gives, though DistilBERT does not read the token types.
    return lambda feeds: session.run(None, {n: feeds[n] if n in feeds else 0 * feeds["input_ids"] for n in names})[0]


def _nncf(source: Path, path: Path, data: Data, is_transformer: bool) -> Runner:
    """It tunes on all of `data`, where a job holds half of that out."""
    import nncf
    import openvino

    def validate(model: Any, batches: Any) -> float:
        return _accuracy(lambda feeds: model(feeds)[0], list(batches))

    model = nncf.quantize_with_accuracy_control(
        openvino.Core().read_model(source),
        nncf.Dataset(data.calibration),
        nncf.Dataset(data.valid, lambda batch: batch[0]),
        validate,
        max_drop=_ALLOWED,
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
    )
    openvino.save_model(model, path)
    compiled = openvino.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": _THREADS})
    return lambda feeds: compiled(feeds)[0]


def _accuracy(runner: Runner, batches: Batches) -> float:
    return sum(int((runner(x).argmax(1) == y).sum()) for x, y in batches) / sum(len(y) for _, y in batches)


def in_turns(runners: dict[str, Runner], feeds: Feeds) -> dict[str, list[float]]:
    """The first turn only warms up. A pause lets the last runner's threads fall asleep."""
    timings, started = {name: list[float]() for name in runners}, time.perf_counter()
    while time.perf_counter() - started < _SECONDS:
        for name, runner in runners.items():
            time.sleep(0.005)
            runner(feeds)
            began = time.perf_counter()
            runner(feeds)
            timings[name].append(1000 * (time.perf_counter() - began))
    return {name: each[1:] for name, each in timings.items()}
