"""Jobs that remove channels from users' own networks. test_tracing.py has the couplings by themselves."""

import functools
import math
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from evoprune import JobSpec, SpecError
from evoprune.pruning.models.standalone import load_pruned
from tests import models, shapes
from tests.forking import fork_children
from tests.parts import prepare
from tests.support import accuracy, blobs, quick, trained

IMAGES = (1, 8, 8)
RELOAD = """
import runpy, sys, torch
from safetensors.torch import load_file, save_file
sys.modules["evoprune"] = None
load, outputs = runpy.run_path("load.py")["load_pruned"], {}
for name in sys.argv[2:]:
    for file in ("packed.safetensors", "model/model.safetensors"):
        model = load(runpy.run_path(sys.argv[1])[name](), f"{name}/{file}").eval()
        outputs[f"{name}/{file}"] = model(load_file("x.safetensors")["x"]).detach()
save_file(outputs, "outputs.safetensors")
"""


@functools.cache
def network(name):
    return trained(getattr(shapes, name), *blobs(1000, 0, IMAGES), steps=40)


def cut(model, data=None, **options):
    goal = {} if "budget" in options else {"target": "2x", "search": "rules"}
    return quick(model, data or blobs(600, 1, IMAGES), **goal | {"structure": "channels"} | options)


def macs(model):
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, *IMAGES))
    return counter.get_total_flops() / 2


def test_a_fresh_process_without_evoprune_loads_the_model_that_was_scored(tmp_path):
    names, held, expected = ["mobilenet", "grouped", "Gated", "wide"], blobs(200, 2, IMAGES), {}
    for name in names:
        result = cut(network(name), holdout=held, target="1.5x", distill_steps=5)
        report, size = result.report, result.report["size"]
        result.save(tmp_path / name)
        expected[name] = report["metrics"]["holdout"]["pruned"]["loss"]
        assert report["metrics"]["search"]["pruned"] in [pytest.approx(each["search"]) for each in report["frontier"]]
        assert size["pruned"]["parameters"] == sum(each.numel() for each in result.model.parameters())
        assert size["dense"]["bytes"] > 4 * size["dense"]["parameters"]
        assert size["pruned"]["macs"] < 0.8 * size["dense"]["macs"]
        assert name == "Gated" or size["pruned"]["macs"] == macs(result.model)
        assert accuracy(result.model, *held) > accuracy(network(name), *held) - 0.15, name
    save_file({"x": held[0]}, tmp_path / "x.safetensors")
    (tmp_path / "load.py").write_bytes((tmp_path / "wide/load.py").read_bytes())
    subprocess.run([sys.executable, "-I", "-c", RELOAD, shapes.__file__, *names], cwd=tmp_path, check=True)
    outputs = load_file(tmp_path / "outputs.safetensors")
    assert len(outputs) == 2 * len(names)
    for key, each in outputs.items():
        assert float(nn.functional.cross_entropy(each, held[1])) == pytest.approx(expected[key.split("/")[0]], rel=1e-4)


def test_attributes_follow_the_shapes_and_another_model_is_refused(tmp_path):
    result = cut(network("Gated"), bounds=[0.5, 0.5])
    model = load_pruned(shapes.Gated(), result.save(tmp_path) / "packed.safetensors")
    assert (model.h, model.d, model.depth, model.qkv.out_features, model.down.in_features) == (2, 4, 4, 24, 10)
    assert [(each["unit"], each["size"], each["kept"]) for each in result.report["groups"]] == [
        ("heads", 4, 2),
        ("channels", 20, 10),
        ("channels", 16, 8),
    ]
    with pytest.raises(ValueError, match="Build that model"):
        load_pruned(shapes.resnet(), tmp_path / "packed.safetensors")


@pytest.mark.parametrize("ending", ["bias", "batch norm"])
def test_copies_and_constants_go_for_nothing_however_large_their_weights(start, ending):
    first, second = nn.Linear(12, 16), nn.Linear(16, 4, bias=ending == "bias")
    with torch.no_grad():
        first.weight[8:14], first.bias[8:14] = 30 * first.weight[:6], 30 * first.bias[:6]
        first.weight[14:], first.bias[14:] = 0, 5
        second.weight[:, 8:14] /= 10
    model = nn.Sequential(first, nn.ReLU(), second, *[nn.BatchNorm1d(4)] * (ending != "bias")).eval()
    x = torch.randn(4000, 12)
    y = model(x).detach()
    jobs = {method: start(model, (x, y), structure="channels", method=method) for method in ("auto", "magnitude")}
    errors = {method: (job.refitted(0.5)(x) - y).std() / y.std() for method, job in jobs.items()}
    assert errors["auto"] < 0.01 < 0.2 < errors["magnitude"]


def test_widths_are_multiples_of_round_to(data):
    def steps(**options):
        decisions = prepare(models.mlp(100), data, structure="channels", **options).compression.decisions
        return [math.gcd(*decision.options[:-1]) for decision in decisions]

    assert (steps(round_to=5), steps()) == ([5, 5], [8, 2])


def test_a_slower_result_is_flagged(mlp, data):
    class SlowWhenNarrow(nn.Sequential):
        def forward(self, x):
            if self[2].weight.shape != (24, 48):
                time.sleep(0.005)
            return super().forward(x)

    report = cut(SlowWhenNarrow(*mlp), data).report
    latency = report["latency"]
    assert (latency["slower"], latency["faster"]) == (True, False)
    assert 5 <= latency["pruned_ms"]["low"] <= latency["pruned_ms"]["median"] <= latency["pruned_ms"]["high"]
    assert any("slower than the dense" in each for each in report["warnings"])


def test_a_result_with_an_auxiliary_head_can_be_trained_further(tmp_path):
    x, y = blobs(500, 0, IMAGES)
    model = trained(lambda: shapes.Auxiliary().eval(), x, y, steps=30)
    result = cut(model, bounds=[0.5, 0.5])
    assert not any("neither eval nor training" in each for each in result.report["warnings"])
    for narrow in (result.model, load_pruned(shapes.Auxiliary(), result.save(tmp_path) / "packed.safetensors")):
        assert narrow.aux[0][0].in_channels == narrow.first[0].out_channels == 4
        outputs = narrow.train().requires_grad_()(x)
        sum(nn.functional.cross_entropy(each, y) for each in outputs).backward()
        assert all(each.grad.any() for each in narrow.parameters())


def test_a_model_with_no_channel_to_spare_is_refused_with_the_reasons():
    with pytest.raises(SpecError, match="nothing to prune under structure: channels.*outputs of the model"):
        cut(nn.Sequential(nn.Flatten(), nn.Linear(64, 4)))


def test_latency_is_searched_against_a_table_that_the_report_keeps():
    options = {
        "minimize": "latency",
        "latency_batch_size": 32,
        "latency_threads": 1,
        "budget": "accuracy:20pt",
        "search": "rules",
    }
    report = cut(network("mobilenet"), **options).report
    latency = report["latency"]
    layers = {each["name"]: each for each in latency["table"]["layers"]}
    assert (latency["batch_size"], latency["threads"], bool(latency["hardware"])) == (32, 1, True)
    assert layers["1.depthwise.0.weight"]["sizes"] == [list(range(2, 25, 2)), [1]]
    assert np.array(layers["1.expand.0.weight"]["ms"]).shape == (12, 7)
    assert min(each["cost"] for each in report["frontier"]) < report["search"]["dense_cost"]


def test_the_search_beats_the_rules_and_either_cost_can_be_minimised():
    searched, uniform = (cut(network("resnet"), target="4x", search=each, generations=10) for each in ("ncs", "rules"))
    assert {each["name"] for each in searched.report["baselines"]} == {"uniform", "global-importance"}
    assert uniform.report["search"]["rates_from"] == uniform.report["baselines"][0]["name"]
    assert searched.report["frontier"][0]["divergence"] < uniform.report["frontier"][0]["divergence"]
    assert macs(searched.model) <= macs(network("resnet")) / 4
    size = cut(network("resnet"), target="4x", minimize="weights", method="magnitude").report["size"]["prunable"]
    assert size["parameters"] / 5 < size["nonzero"] <= size["parameters"] / 4


def test_rounds_of_retraining_narrow_further_and_the_result_reloads(tmp_path):
    held, train = blobs(400, 2, IMAGES), blobs(1000, 0, IMAGES)
    result = cut(network("resnet"), target="5x", holdout=held, train=train, rounds=2, epochs=1)
    costs = [each["cost"] for each in result.report["rounds"] if each["status"] == "recovered"]
    assert len(costs) > 1 and costs == sorted(costs, reverse=True)
    model = load_pruned(shapes.resnet(), result.save(tmp_path) / "packed.safetensors").eval()
    assert accuracy(model, *held) == result.report["metrics"]["holdout"]["pruned"]["accuracy"]
    assert [each["kept"] for each in result.report["groups"]][:2] == [
        model[0][0].out_channels,
        len(model[1].first[1].bias),
    ]


def test_zeros_and_dtypes_stay(start, mlp, data):
    sparse = start(mlp, data).refitted(0.67).half()
    model = cut(sparse, data, target="1.3x", distill_steps=5).model
    assert model[2].weight.dtype == torch.half and model[2].weight.numel() < sparse[2].weight.numel()
    assert sum(map(torch.count_nonzero, model.parameters())) < sum(map(torch.count_nonzero, sparse.parameters()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="on GPUs, workers cannot outnumber the devices")
def test_one_seed_gives_the_same_weights_however_many_processes_run(monkeypatch):
    fork_children(monkeypatch)
    options = {"search": "ncs", "distill_steps": 5, "train": blobs(150, 0, IMAGES), "rounds": 2, "epochs": 0.5}
    one, two = (
        cut(network("resnet"), blobs(200, 1, IMAGES), workers=each, **options).model.state_dict() for each in (1, 2)
    )
    torch.testing.assert_close(one, two, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"structure": "chanels"}, "Did you mean 'channels'"),
        ({"structure": "4:2"}, "keep some and not all"),
        ({"minimize": "latency", "structure": "weights"}, "structure: channels"),
        ({"round_to": 8}, "applies to structure: channels"),
        ({"structure": "channels", "method": "wanda"}, "auto or magnitude"),
        ({"export": "tflite"}, "onnx"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(fields, words):
    with pytest.raises(SpecError, match=words):
        JobSpec(model="m.py:f", data="d", target="2x", **fields)
