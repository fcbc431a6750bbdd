"""The latency table of `runtime: onnx`: each layer timed in onnxruntime at its possible widths, in float and in int8.

A layer is timed as a graph of its own, by onnxruntime's profiler. That tells its kernel from the conversions around it,
which vanish between like layers. docs/quantization.md has the table.
"""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from evoprune.pruning.compression.composition import Compression
from evoprune.pruning.compression.cost import VALUES
from evoprune.pruning.compression.member import Member
from evoprune.pruning.export.artifacts import ONNX
from evoprune.pruning.export.base import CompressedModel
from evoprune.pruning.export.onnx_graph import SELECTED, fold_constants
from evoprune.pruning.export.onnx_session import OnnxModel, onnx_module, open_session
from evoprune.pruning.export.served import layers_by_node
from evoprune.pruning.models.inspection import inspect_model
from evoprune.pruning.models.outputs import arguments_for
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.timing import latency_batch, sizes_to_time

_PASSES = 5  # The least time of all counts, since noise only adds.
_MACS_PER_TABLE, _FEWEST_CELLS, _MOST_CELLS = 6e10, 9, 36
_CONVERSIONS = {"ReorderInput", "ReorderOutput", "Transpose", "QuantizeLinear", "DequantizeLinear"}
_LAYER_KERNELS = ("Conv", "Gemm", "LSTM", "GRU", "QuantizeMatMul", "MatMulInteger")  # parts of their names
_CALL_MS = 0.01  # about what a call of an empty graph takes
_FIXED_SHARE = 0.1  # of the time between the layers: what does not shrink with them


def time_in_onnx(float_folder: Path, int8_folder: Path, member: Member) -> dict[str, Any]:
    """The folders hold the dense model's tuned graph. They are the same where nothing is quantised."""
    workload, x = member.workload, latency_batch(member.data)
    timer = _Timer(member.worker.scratch, workload.plan.latency_threads)
    inspection, sizes = inspect_model(member.teacher.model, [x]), _possible_sizes(member.compression)
    weights = {each.name: each for each in member.compression.layers if inspection.macs.get(each.name)}
    selected, layers, outputs = _behind_a_selection(float_folder, member), list[dict[str, Any]](), []
    for weight in (weights[name] for name in inspection.layouts if name in weights):
        vectors = len(x) if weight.name in selected else round(len(x) * inspection.macs[weight.name] / weight.size)
        layers.append(
            {"name": weight.name} | timer.table(_Call.of(weight, max(vectors, 1), len(x)), sizes[weight.name])
        )
        outputs.append(vectors * weight.size / weight.inputs)
        member.worker.heartbeat()

    model = OnnxModel(int8_folder / ONNX, workload.dense, threads=1)
    kernels = timer.profile(str(int8_folder / ONNX), model.feeds(*arguments_for(model, x)))
    marks = (*_LAYER_KERNELS, "MatMul") if int8_folder == float_folder else _LAYER_KERNELS
    between_ms = sum(ms for kind, ms in kernels.items() if not any(mark in kind for mark in marks))
    # Normalisation, pooling and attention shrink with the outputs of the layers that feed them.
    for layer, count in zip(layers, outputs, strict=True):
        layer["after_ms"] = (1 - _FIXED_SHARE) * between_ms * count / sum(outputs)
    own_ms = sum(layer["ms" if int8_folder == float_folder else "int8_ms"][-1][-1] for layer in layers)
    # Layers that cannot change are priced by their work. The whole call less its parts would be mostly noise.
    own_macs = sum(inspection.macs[name] for name in weights)
    others_ms = own_ms * (sum(inspection.macs.values()) - own_macs) / max(own_macs, 1)
    fixed_ms = _CALL_MS + _FIXED_SHARE * between_ms + others_ms
    return {"runtime": "onnx", "layers": layers, "fixed_ms": fixed_ms}


def _behind_a_selection(folder: Path, member: Member) -> set[str]:
    graph = onnx_module("onnx").load(folder / ONNX).graph
    fold_constants(graph)
    found = layers_by_node(graph, CompressedModel(member.workload.dense), member.compression.layers)
    return {name for node, name in found.items() if node.endswith(SELECTED)}


def _possible_sizes(compression: Compression) -> dict[str, list[list[int]]]:
    """Of each layer's first two axes: with one decision changed, or all at their least."""
    dense = [each.dense_option for each in compression.decisions]
    recipes = [dense, [1 if each.is_switch else each.options[0] for each in compression.decisions]]
    for index, decision in enumerate(compression.decisions):
        if not (decision.is_switch or decision.is_precision or isinstance(decision.options, range)):
            recipes += [[*dense[:index], option, *dense[index + 1 :]] for option in decision.options]
    shares = np.stack([compression.remaining(tuple(each))[:, :VALUES] for each in recipes])
    return {
        weight.name: [sorted({max(round(e * weight.shape[axis]), 1) for e in shares[:, row, axis]}) for axis in (0, 1)]
        for row, weight in enumerate(compression.layers)
    }


@dataclass(frozen=True)
class _Call:
    """What a layer's time depends on. A stride changes little beside the number of outputs, and is left out."""

    shape: tuple[int, ...]
    transposed: bool
    groups: int
    rows: int
    positions: int  # of a convolution's output, for each row

    @classmethod
    def of(cls, weight: Weight, vectors: int, batch_size: int) -> "_Call":
        if len(weight.shape) > 2:
            return cls(weight.shape, False, weight.layout.blocks, batch_size, max(vectors // batch_size, 1))
        return cls(weight.shape, weight.layout.transposed, 1, vectors, 1)


class _Timer:
    def __init__(self, scratch: Path, threads: int) -> None:
        self._scratch, self._threads = scratch, threads
        self._known: dict[str, dict[str, Any]] = {}  # Like layers are timed once.

    def table(self, call: _Call, possible: list[list[int]]) -> dict[str, Any]:
        cells = np.clip(
            _MACS_PER_TABLE / (call.rows * call.positions * math.prod(call.shape)), _FEWEST_CELLS, _MOST_CELLS
        )
        points = max(3, round(cells ** (1 / max(1, sum(len(each) > 1 for each in possible)))))
        first, second = (sizes_to_time(each, min(points, 12)) for each in possible)
        if (key := repr([call, first, second])) not in self._known:
            # Float and int8 take turns, so that they meet the same noise.
            ms = np.array([[self._time(call, each, int8) for int8 in (False, True)] for each in product(first, second)])
            kernels = ms[..., 0].T.reshape(2, len(first), len(second)).tolist()
            self._known[key] = {"sizes": [first, second], "ms": kernels[0], "int8_ms": kernels[1]}
            if len(call.shape) > 2:
                self._known[key]["conversion_ms"] = float(ms[-1, :, 1].sum())
        return self._known[key]

    def profile(self, graph: str | bytes, feeds: dict[str, Any]) -> dict[str, float]:
        """Milliseconds by the kind of kernel."""
        session = open_session(graph, self._threads, profile_prefix=self._scratch / "profile")
        for _ in range(_PASSES):
            session.run(None, feeds)
        path, by_node = Path(session.end_profiling()), defaultdict[tuple[str, str], float](lambda: math.inf)
        for event in json.loads(path.read_text(encoding="utf-8")):
            if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                key = event["args"]["op_name"], event["name"]
                by_node[key] = min(by_node[key], event["dur"] / 1000)
        path.unlink()
        kernels = defaultdict[str, float](float)
        for (kind, _), ms in by_node.items():
            kernels[kind] += ms
        return kernels

    def _time(self, call: _Call, sizes: tuple[int, int], int8: bool) -> tuple[float, float]:
        """Of the kernel, and of the conversions before and after it."""
        nodes, constants, shape = (_convolution if len(call.shape) > 2 else _product)(call, sizes, int8)
        onnx = onnx_module("onnx")
        ends = [
            [onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s)] for n, s in (("x", shape), ("y", None))
        ]
        tensors = [onnx.numpy_helper.from_array(each, name) for name, each in constants.items()]
        opsets = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("com.microsoft", 1)]
        model = onnx.helper.make_model(
            onnx.helper.make_graph(nodes, "layer", *ends, tensors), opset_imports=opsets, ir_version=9
        )
        kernels = self.profile(model.SerializeToString(), {"x": np.ones(shape, np.float32)})
        conversions = sum(ms for kind, ms in kernels.items() if kind in _CONVERSIONS)
        return sum(kernels.values()) - conversions, conversions


Graph = tuple[list[Any], dict[str, Any], list[int]]  # its nodes, its constants, and the shape of its input


def _product(call: _Call, sizes: tuple[int, int], int8: bool) -> Graph:
    node, (inputs, outputs) = onnx_module("onnx").helper.make_node, sizes if call.transposed else sizes[::-1]
    if not int8:
        return [node("MatMul", ["x", "w"], ["y"])], {"w": np.ones((inputs, outputs), np.float32)}, [call.rows, inputs]
    constants = {"w": np.ones((inputs, outputs), np.int8), "steps": np.ones(outputs, np.float32)}
    return (
        [node("DynamicQuantizeMatMul", ["x", *constants], ["y"], domain="com.microsoft")],
        constants,
        [call.rows, inputs],
    )


def _convolution(call: _Call, sizes: tuple[int, int], int8: bool) -> Graph:
    node, kernel = onnx_module("onnx").helper.make_node, call.shape[2:]
    groups = sizes[0] if call.groups == call.shape[0] else math.gcd(call.groups, sizes[0])
    shape = [call.rows, sizes[1] * groups, *[max(round(call.positions ** (1 / len(kernel))), 1)] * len(kernel)]
    settings = {"group": groups, "pads": [each // 2 for each in kernel] + [(each - 1) // 2 for each in kernel]}
    if not int8:
        return [node("Conv", ["x", "w"], ["y"], **settings)], {"w": np.ones((*sizes, *kernel), np.float32)}, shape
    grid = {"step": np.array(1, np.float32), "zero": np.array(0, np.uint8)}
    weight = {
        "w": np.ones((*sizes, *kernel), np.int8),
        "steps": np.ones(sizes[0], np.float32),
        "zeros": np.zeros(sizes[0], np.int8),
    }
    nodes = [
        node("QuantizeLinear", ["x", *grid], ["codes"]),
        node("QLinearConv", ["codes", *grid, *weight, *grid], ["sums"], **settings),
        node("DequantizeLinear", ["sums", *grid], ["y"]),
    ]
    return nodes, grid | weight, shape
