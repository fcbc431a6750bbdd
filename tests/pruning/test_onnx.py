import json
import os

import pytest
import torch
from torch import nn

from evoprune import SpecError
from evoprune.pruning.export.onnx.graph import write_onnx
from evoprune.pruning.export.onnx.runtime import onnx_module
from tests import hub, models, shapes, texts
from tests.support import blobs, chains, quick, trained


def session(path):
    runtime = onnx_module("onnxruntime")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    return runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])


def test_a_narrow_cnn_takes_any_batch_and_is_compared_with_int8(tmp_path):
    model, (x, y) = trained(shapes.resnet, *blobs(1000, 0, (1, 8, 8)), steps=40), blobs(600, 1, (1, 8, 8))
    result = quick(model, (x, y), target="2x", structure="channels", export="onnx", test=blobs(100, 2, (1, 8, 8)))
    onnx, metrics = result.report["onnx"], result.report["metrics"]
    exported = session(result.save(tmp_path) / "model.onnx")
    for rows in (1, 7):
        (found,) = exported.run(None, {"input": x[:rows].numpy()})
        torch.testing.assert_close(torch.from_numpy(found), result.model(x[:rows]), rtol=1e-4, atol=1e-4)
    for side in ("dense", "pruned"):
        assert onnx[side]["metrics"]["test"] == pytest.approx(metrics["test"][side], abs=1e-4)
        int8 = onnx[f"{side}_int8"]
        assert int8["metrics"]["holdout"]["accuracy"] == pytest.approx(metrics["holdout"][side]["accuracy"], abs=0.05)
        assert int8["latency_ms"]["low"] <= int8["latency_ms"]["median"] <= int8["latency_ms"]["high"]
    assert onnx["pruned"]["bytes"] == (tmp_path / "model.onnx").stat().st_size < onnx["dense"]["bytes"]
    assert onnx["pruned_int8"]["bytes"] == (tmp_path / "model.int8.onnx").stat().st_size
    assert shapes.__file__.encode() not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("family", ["recurrent", "llama"])
def test_a_language_model_takes_any_length(family, tmp_path):
    if family == "recurrent":
        result = quick(trained(models.TiedLm, *chains(1000, 0), steps=60), chains(200, 1), target="2x", export="onnx")
    else:
        folder = hub.saved(hub.language_model(family), tmp_path / "model")
        text = texts.write(tmp_path / "text", texts.sentences(200, seed=1))
        result = quick(folder, text, target="20%", structure="channels", window=16, export="onnx")
    exported, ids = session(result.save(tmp_path / "out") / "model.onnx"), torch.randint(10, (3, 23))
    (found,) = exported.run(None, {exported.get_inputs()[0].name: ids.numpy()})
    expected = result.model(ids)
    torch.testing.assert_close(torch.from_numpy(found), getattr(expected, "logits", expected), rtol=1e-3, atol=1e-3)
    assert result.report["onnx"].keys() >= {"dense_int8", "pruned_int8"}


def test_a_length_at_which_the_graph_would_be_wrong_is_fixed(tmp_path):
    model = nn.Sequential(
        nn.Conv1d(3, 4, 1), nn.AdaptiveAvgPool1d(4), nn.Conv1d(4, 2, 1), nn.AdaptiveMaxPool1d(1)
    ).eval()
    with torch.no_grad():
        write_onnx(model, torch.randn(4, 3, 16), tmp_path / "model.onnx")
        exported, x = session(tmp_path / "model.onnx"), torch.randn(3, 3, 32)
        if exported.get_inputs()[0].shape[2] != 16:
            torch.testing.assert_close(torch.from_numpy(exported.run(None, {"input": x.numpy()})[0]), model(x))
    assert exported.run(None, {"input": x[..., :16].numpy()})[0].shape == (3, 2, 1)


class ThroughText(nn.Sequential):
    def forward(self, x):
        return super().forward(torch.tensor(json.loads(json.dumps(x.tolist()))))


def test_a_model_that_cannot_be_exported_is_refused_before_the_search(mlp, data):
    with pytest.raises(SpecError, match="cannot be written as ONNX"):
        quick(ThroughText(*mlp), data, export="onnx")
