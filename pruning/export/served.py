"""The model.onnx of `runtime: onnx`: the tuned graph, with int8 kernels for the layers that the recipe quantises."""

import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evoprune.pruning.export.artifacts import ONNX
from evoprune.pruning.export.base import CompressedModel, Format
from evoprune.pruning.export.onnx import Onnx, remove_graph, save_graph
from evoprune.pruning.export.onnx_graph import Constants, attribute, fold_constants, forget_shapes, set_nodes
from evoprune.pruning.export.onnx_int8 import quantize_dynamic, quantize_static, quantizing
from evoprune.pruning.export.onnx_session import OnnxModel, onnx_module
from evoprune.pruning.models.loading import DenseModel
from evoprune.pruning.models.outputs import ModelInput, forward_all
from evoprune.pruning.models.weights import Weight, layer_of

# Between two int8 convolutions these run in int8 too, or the activations would be converted back and forth.
_BETWEEN_CONVOLUTIONS = {"Relu", "Clip", "Add", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool"}
_PARALLEL = 0.99999  # the cosine between a row of the graph's weight and its origin in the model


@dataclass(frozen=True)
class ServedOnnx(Format):
    """Convolutions get calibrated activations. Matrix products find their range in each batch, as outliers need."""

    exporter: Onnx
    layers: list[Weight]
    quantized: Collection[str] = ()  # of the layers
    calibration: Collection[ModelInput] = ()

    def write(self, model: CompressedModel, folder: Path) -> None:
        self.exporter.write(model, folder)
        self.quantize(model, folder, folder)

    def quantize(self, model: CompressedModel, source: Path, folder: Path) -> list[str]:
        """The float graph in `source` with those layers in int8. Returns the ones that were found in it."""
        if not self.quantized:
            return []
        with quantizing(source, folder / ONNX), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            proto = onnx_module("onnx").load(source / ONNX)
            fold_constants(proto.graph)
            for index, node in enumerate(proto.graph.node):
                node.name = f"node{index}"  # The quantiser selects by names, which need not be there or differ.
            found = layers_by_node(proto.graph, model, self.layers)
            chosen = {node: name for node, name in found.items() if name in self.quantized}
            kinds = {node.name: node.op_type for node in proto.graph.node}
            _quantize_embeddings(proto.graph, chosen)
            if convolutions := {name for name in chosen if kinds[name] == "Conv"}:
                nodes = _with_what_lies_between(proto.graph, convolutions)
                float_model = self.load(model.dense, source)
                quantize_static(
                    proto, Path(scratch, "static.onnx"), float_model, self.calibration, nodes_to_quantize=nodes
                )
                proto = onnx_module("onnx").load(Path(scratch, "static.onnx"))
            if any(kinds[name] in ("MatMul", "Gemm", "LSTM") for name in chosen):
                # The quantiser turns each Gemm into a MatMul, which it names after it.
                spared = [name + ending for name in kinds.keys() - chosen.keys() for ending in ("", "_MatMul")]
                quantize_dynamic(proto, Path(scratch, "dynamic.onnx"), ["MatMul", "LSTM"], nodes_to_exclude=spared)
                proto = onnx_module("onnx").load(Path(scratch, "dynamic.onnx"))
            forget_shapes(proto.graph)  # The quantiser has inferred them again.
            remove_graph(folder / ONNX)
            save_graph(proto, folder / ONNX)
            forward_all(self.load(model.dense, folder), self.exporter.sample, self.exporter.others)
        # An LSTM's node holds the weights of its state too, and of both directions.
        recurrent = {layer_of(name) for node, name in chosen.items() if kinds[node] == "LSTM"}
        return [each.name for each in self.layers if each.name in chosen.values() or layer_of(each.name) in recurrent]

    def load(self, dense: DenseModel, folder: Path, threads: int = 1) -> OnnxModel:
        return self.exporter.load(dense, folder, threads)


def layers_by_node(graph: Any, model: CompressedModel, layers: list[Weight]) -> dict[str, str]:
    """For each node that applies one of these weights, that weight's name.

    Exporters rename, transpose and split weights, and scale their rows by a BatchNorm, but a row keeps its direction.
    """
    constants, found = Constants(graph), {}
    tensors = {weight.name: (model.state[weight.name], weight.layout.transposed) for weight in layers}
    matrices = {
        name: (each.T if flip else each.flatten(1)).float() for name, (each, flip) in tensors.items() if each.numel()
    }
    norms = {name: each.norm(dim=1).clamp(min=1e-30) for name, each in matrices.items()}
    for node in graph.node:
        rows = _rows_of(node, constants)
        if rows is None or not rows.any():
            continue
        row = rows[rows.norm(dim=1).argmax()]
        alike = [name for name, each in matrices.items() if each.shape[1] == len(row)]
        for name in sorted(alike, key=lambda name: len(matrices[name]) != len(rows)):
            if ((matrices[name] @ row).abs() / norms[name]).max() > _PARALLEL * row.norm():
                found[node.name] = name
                break
    return found


def _rows_of(node: Any, constants: Constants) -> Tensor | None:
    """Its weight as [outputs, inputs], if it has one. Of an LSTM, the weight of its input."""
    if node.op_type not in ("Conv", "MatMul", "Gemm", "LSTM", "Gather"):
        return None
    name = node.input[0 if node.op_type == "Gather" else 1]
    if name not in constants or constants.rank(name) < 2 or (array := constants[name]).dtype != np.float32:
        return None
    weight = torch.tensor(array)
    if node.op_type in ("Conv", "LSTM"):
        return weight.flatten(1) if node.op_type == "Conv" else weight[0]
    if weight.dim() != 2 or (node.op_type == "Gather" and attribute(node, "axis", 0)):
        return None
    return weight if node.op_type == "Gather" or attribute(node, "transB", 0) else weight.T


def _with_what_lies_between(graph: Any, convolutions: set[str]) -> list[str]:
    constants, in_int8, nodes = Constants(graph), set[str](), []
    for node in graph.node:
        inputs = [name for name in node.input if name and name not in constants]
        if node.name in convolutions or (node.op_type in _BETWEEN_CONVOLUTIONS and inputs and in_int8 >= set(inputs)):
            in_int8.update(node.output[:1], inputs)
            nodes.append(node.name)
    return nodes


def _quantize_embeddings(graph: Any, chosen: Collection[str]) -> None:
    """With a step for each row. onnxruntime's quantiser would give the whole table one."""
    onnx, constants, nodes = onnx_module("onnx"), Constants(graph), []
    for node in graph.node:
        if node.op_type != "Gather" or node.name not in chosen:
            nodes.append(node)
            continue
        (name, ids), (output,), table = node.input, node.output, constants[node.input[0]]
        steps = np.maximum(np.abs(table).max(1, keepdims=True), np.float32(1e-30)) / 127
        codes = constants.add(f"{name}/codes", (table / steps).round().astype(np.int8))
        nodes += [
            onnx.helper.make_node("Gather", [codes, ids], [f"{output}/codes"]),
            onnx.helper.make_node("Gather", [constants.add(f"{name}/steps", steps), ids], [f"{output}/steps"]),
            onnx.helper.make_node("Cast", [f"{output}/codes"], [f"{output}/float"], to=onnx.TensorProto.FLOAT),
            onnx.helper.make_node("Mul", [f"{output}/float", f"{output}/steps"], [output]),
        ]
    set_nodes(graph, nodes)
