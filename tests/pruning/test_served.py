"""`runtime: onnx`. The delivered files are opened here with onnxruntime itself."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from evoprune.pruning.compression.onnx_latency import OnnxLatency
from evoprune.pruning.export.base import CompressedModel
from evoprune.pruning.export.onnx import TUNED_WAYS, Onnx
from evoprune.pruning.export.onnx_graph import SELECTED
from evoprune.pruning.export.onnx_session import onnx_module
from evoprune.pruning.export.served import ServedOnnx
from evoprune.pruning.models.inspection import inspect_model
from evoprune.pruning.models.outputs import Named
from evoprune.pruning.models.recording import Layout
from evoprune.pruning.models.weights import Weight
from tests import shapes
from tests.exporting import dense_model, served
from tests.forking import fork_children
from tests.support import blobs, quick, trained


def kinds(path):
    return [node.op_type for node in onnx_module("onnx").load(path).graph.node]


def quantize(module, x, chosen, folder):
    """Those of the weights, in the graph that the folder holds. Returns them, and the ones that were found in it."""
    model, layouts = CompressedModel(dense_model(module)), inspect_model(module, [x]).layouts
    layers = [
        Weight(name, (name,), tuple(tensor.shape), tensor.numel(), tensor.numel(), layout, 0.0)
        for name, layout in layouts.items()
        for tensor in [model.state[name]]
    ]
    kind = ServedOnnx(Onnx(x, {}, TUNED_WAYS), layers, [name for name in layouts if chosen(name)], [x])
    return kind.quantized, kind.quantize(model, folder, folder)


@torch.no_grad()
def test_an_encoder_computes_one_position_after_its_last_attention_and_respects_padding(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=50, initializer_range=0.1, **sizes)
    ).eval()
    ids = torch.randint(1, 50, (3, 9))
    x = Named({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, as_keywords=True)
    Onnx(x, {}, TUNED_WAYS).write(CompressedModel(dense_model(model)), tmp_path)

    nodes = onnx_module("onnx").load(tmp_path / "model.onnx").graph.node
    assert sum(node.op_type == "MatMul" and node.name.endswith(SELECTED) for node in nodes) == 4
    assert [node.op_type for node in nodes if node.op_type in ("Attention", "Transpose")] == ["Attention"] * 2
    padded = {"input_ids": torch.randint(1, 50, (4, 13)), "attention_mask": torch.ones(4, 13, dtype=torch.long).tril(5)}
    expected = model(**padded).logits
    torch.testing.assert_close(served(tmp_path / "model.onnx", **padded)["output"], expected, rtol=1e-3, atol=1e-4)

    wanted, found = quantize(model, x, lambda name: "layer.0.intermediate" not in name, tmp_path)
    assert sorted(found) == sorted(wanted)
    assert kinds(tmp_path / "model.onnx").count("MatMulInteger") == 2 * 6 - 1 + 2
    assert (served(tmp_path / "model.onnx", **padded)["output"] - expected).norm() < 0.1 * expected.norm()


@torch.no_grad()
def test_only_the_chosen_convolutions_are_quantised_though_batch_norms_were_folded_in(tmp_path):
    data = blobs(64, 0, (1, 8, 8))
    model = trained(shapes.resnet, *data, steps=5)
    first = next(name for name, _ in model.named_parameters())
    Onnx(data[0], {}, TUNED_WAYS).write(CompressedModel(dense_model(model)), tmp_path)
    wanted, found = quantize(model, data[0], lambda name: name != first, tmp_path)

    assert sorted(found) == sorted(wanted)
    nodes = onnx_module("onnx").load(tmp_path / "model.onnx").graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    in_int8 = [node.input[1] in dequantized for node in nodes if node.op_type == "Conv"]
    assert in_int8 == [False] + [True] * (len(in_int8) - 1)
    expected = model(data[0][:7])
    assert 0 < (served(tmp_path / "model.onnx", input=data[0][:7])["output"] - expected).norm() < 0.1 * expected.norm()


def test_the_table_prices_widths_bits_and_changes_of_precision():
    weights = [Weight(name, (name,), (32, 32, 3, 3), 9216, 9216, Layout(), 1.0) for name in "ab"]
    timed = {"sizes": [[16, 32], [32]], "ms": [[2.0], [4.0]], "int8_ms": [[1.0], [1.5]], "conversion_ms": 10.0}
    cost = OnnxLatency(
        {"fixed_ms": 0.5, "layers": [{"name": name, "after_ms": 0.2, **timed} for name in "ab"]}, weights
    )
    assert cost(np.array([[1, 1, 1, 32], [1, 1, 1, 32]])) == pytest.approx(0.5 + 2 * 4.2)
    assert cost(np.array([[1, 1, 1, 8], [0.75, 1, 1, 8]])) == pytest.approx(0.5 + 1.7 + 1.25 + 0.15)
    assert cost(np.array([[1, 1, 1, 32], [1, 1, 1, 8]])) == pytest.approx(0.5 + 4.2 + 1.7 + 10)
    assert cost(np.array([[1, 1, 0, 32], [1, 1, 1, 8]])) == pytest.approx(0.5 + 1.7)


def wide():
    return nn.Sequential(nn.Linear(12, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4))


@pytest.fixture(scope="module")
def mlp():
    return trained(wide, *blobs(2000, 0), steps=40)


def test_the_report_has_the_figures_of_the_file_that_is_served(mlp, tmp_path, monkeypatch):
    fork_children(monkeypatch, first="import evoprune.pruning.export.onnx as o; o._by_export = o._by_tracing")
    (x, y), serving = blobs(600, 2), {"runtime": "onnx", "latency_batch_size": 50, "latency_threads": 1}
    result = quick(mlp, blobs(1200, 1), test=(x, y), bits=8, workers=2, search="rules", **serving)
    result.save(tmp_path)
    report, path = result.report, tmp_path / "model.onnx"

    assert (report["verdict"], report["latency"]["batch_size"]) == ("verified", 50)
    assert report["latency"]["runtime"].startswith("onnxruntime")
    # Activations are quantised batch by batch, so only these very batches give the same loss.
    logits = torch.cat([served(path, input=batch)["output"] for batch in x.split(50)])
    assert report["metrics"]["test"]["pruned"]["loss"] == pytest.approx(
        float(nn.functional.cross_entropy(logits, y)), 1e-5
    )
    assert report["size"]["pruned"]["bytes"] == report["comparison"]["pruned"]["bytes"] == path.stat().st_size
    assert kinds(path).count("MatMulInteger") == len(report["comparison"]["pruned"]["int8_layers"]) == 3
    assert report["size"]["pruned"]["macs"] < report["size"]["dense"]["macs"] / 4
    assert report["comparison"]["plain_int8"]["budgets"][0]["held"]
    assert "Beside the dense model and plain int8" in (tmp_path / "report.html").read_text()


def test_where_nothing_pruned_holds_plain_int8_is_served(mlp, tmp_path, older_exporter):
    result = quick(mlp, blobs(1200, 1), "accuracy:1pt", runtime="onnx", bounds=(0.99, 0.999), search="rules")
    result.save(tmp_path)
    compared = result.report["comparison"]
    assert (result.report["verdict"], result.report["search"]["rates_from"]) == ("verified", "plain-int8")
    assert compared["pruned"]["bytes"] == compared["plain_int8"]["bytes"] == (tmp_path / "model.onnx").stat().st_size
    assert result.report["budgets"][0]["held"]


class Outlier(nn.Module):
    """Its second layer's input has a huge constant, beside which int8 resolves nothing. Nothing can be narrowed."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(12, 512), nn.Linear(513, 4)

    def forward(self, x):
        hidden = self.first(x).relu().roll(1, 1).cumsum(1) / 100
        return self.second(torch.cat([hidden, hidden[:, :1] * 0 + self.first.bias.numel() * 1e4], 1))


def test_a_layer_that_int8_breaks_stays_float(tmp_path):
    def build():
        model = Outlier()
        model.second.weight.data[:, -1] = 0
        model.second.weight.register_hook(lambda gradient: gradient.index_fill(1, torch.tensor(512), 0))
        return model

    model = Outlier().eval()
    model.load_state_dict(trained(build, *blobs(2000, 0)).state_dict())
    report = quick(model, blobs(1200, 1), runtime="onnx").report

    assert "second.weight" not in report["comparison"]["pruned"]["int8_layers"]
    assert not report["comparison"]["plain_int8"]["budgets"][0]["held"]
    assert report["budgets"][0]["held"]


def test_int8_alone_can_be_asked_for_and_an_unchanged_model_is_the_graph_that_was_timed(mlp, tmp_path, older_exporter):
    rates = {f"{layer}.weight#bits": 0.75 for layer in (0, 2, 4)}
    report = quick(mlp, blobs(400, 1), runtime="onnx", bits=8, rates=rates).report
    assert report["size"]["pruned"]["macs"] == report["size"]["dense"]["macs"]
    assert len(report["comparison"]["pruned"]["int8_layers"]) == 3

    result = quick(mlp, blobs(400, 1), runtime="onnx", target="1s")
    result.save(tmp_path)
    assert result.report["verdict"] == "unchanged"
    graph = onnx_module("onnx").load(tmp_path / "model.onnx").graph
    assert not graph.value_info  # as only a tuned graph has
    assert "MatMulInteger" not in kinds(tmp_path / "model.onnx")
