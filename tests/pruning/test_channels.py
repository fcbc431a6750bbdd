"""Removing channels from users' own networks."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from evoprune import JobSpec, SpecError
from evoprune.pruning.export.load import load_pruned
from evoprune.pruning.job import files
from evoprune.pruning.job.check import check_job
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.models.groups import Group
from evoprune.pruning.runtime.replica import isolated
from evoprune.pruning.search.choices import ChoiceSpace
from tests import models, shapes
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
    goal = {} if "budget" in options else {"target": "2x"}
    return quick(model, data or blobs(600, 1, IMAGES), **goal | {"structure": "channels"} | options)


def found(model, **options):
    spec = JobSpec(model="live", data="live", target="2x", structure="channels", **options)
    with isolated():
        checked = check_job(Inputs(spec, model, {"data": blobs(100, 1, IMAGES)}), gpu=False)
    return {each.name: each.units for each in checked.workload.structure.plan.sets}, checked.skipped


def macs(model):
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, *IMAGES))
    return counter.get_total_flops() / 2


@pytest.mark.parametrize(
    ("name", "sets"),
    [
        ("resnet", {"0.0.weight": 8, "1.first.0.weight": 12, "2.first.0.weight": 12, "2.second.0.weight": 16}),
        ("mobilenet", {"0.0.weight": 8, "1.expand.0.weight": 24, "1.gate.0.weight": 6}),
        ("DenseNet", {f"layers.{index}.2.weight": 6 for index in range(3)}),
        ("grouped", {"0.weight": 8, "5.weight": 8}),
        ("Gated", {"qkv.weight": 4, "up.weight": 20}),
        ("Awkward", {"encoder.linear1.weight": 16, "last.weight": 16}),
    ],
)
def test_what_is_coupled_is_found_from_the_model(name, sets):
    assert found(getattr(shapes, name)())[0] == sets


def test_what_cannot_be_followed_is_listed_with_its_reason():
    skipped = found(shapes.Awkward())[1]
    assert "fixed size in forward" in skipped["fixed.weight"]
    assert "sort" in skipped["sorted.weight"]
    assert "recurrent" in skipped["before.weight"] and "recurrent" in skipped["rnn.weight_hh_l0"]
    assert "MultiheadAttention" in skipped["encoder.self_attn.in_proj_weight"]
    assert "outputs of the model" in skipped["out.weight (outputs)"]
    assert "LayerNorm" in found(shapes.Gated())[1]["embed.weight"]
    with pytest.raises(SpecError, match="No channel can be removed.*outputs of the model"):
        found(nn.Sequential(nn.Flatten(), nn.Linear(64, 4)))


def test_half_precision_hides_no_wrong_cut():
    model = cut(
        trained(shapes.Heads, *blobs(500, 0, IMAGES), steps=30).bfloat16(), bounds=[0.25, 0.25], target="20%"
    ).model
    assert (model.h, model.mix.in_features) == (3, 24)


def test_a_branch_that_few_rows_take_follows_the_cut():
    model = cut(trained(shapes.RareBranch, *blobs(500, 0, IMAGES), steps=30)).model
    assert model.rare.in_features == model.first.out_features == 8


def test_scripted_modules_are_left_whole():
    with pytest.raises(SpecError, match="give the model unscripted"):
        found(torch.jit.script(shapes.wide()))


def test_include_names_producers_and_exclude_protects_a_tensor():
    assert set(found(shapes.resnet(), include="*.first.*")[0]) == {"1.first.0.weight", "2.first.0.weight"}
    sets, skipped = found(shapes.resnet(), exclude="1.second.*")
    assert set(sets) == {"2.first.0.weight", "2.second.0.weight"}
    assert "matches exclude" in skipped["0.0.weight"]


def test_a_fresh_process_without_evoprune_loads_the_model_that_was_scored(tmp_path):
    names, held, expected = ["resnet", "mobilenet", "DenseNet", "grouped", "Gated", "wide"], blobs(200, 2, IMAGES), {}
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
    (tmp_path / "load.py").write_bytes((tmp_path / "resnet/load.py").read_bytes())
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
    ]
    with pytest.raises(ValueError, match="Build that model"):
        load_pruned(shapes.resnet(), tmp_path / "packed.safetensors")


@pytest.mark.parametrize("ending", ["bias", "batch norm"])
def test_copies_and_constants_go_for_nothing_however_large_their_weights(ending):
    first, second = nn.Linear(12, 16), nn.Linear(16, 4, bias=ending == "bias")
    with torch.no_grad():
        first.weight[8:14], first.bias[8:14] = 30 * first.weight[:6], 30 * first.bias[:6]
        first.weight[14:], first.bias[14:] = 0, 5
        second.weight[:, 8:14] /= 10
    model = nn.Sequential(first, nn.ReLU(), second, *[nn.BatchNorm1d(4)] * (ending != "bias")).eval()
    x = torch.randn(4000, 12)
    y = model(x).detach()
    errors = {each: (cut(model, (x, y), method=each).model(x) - y).std() / y.std() for each in ("auto", "magnitude")}
    assert errors["auto"] < 0.01 < 0.2 < errors["magnitude"]


def test_widths_are_multiples_of_round_to():
    model, data = trained(functools.partial(models.mlp, 100), *blobs(1000, 0)), blobs(600, 1)
    assert [each["kept"] % 5 for each in cut(model, data, target="4x", round_to=5).report["groups"]] == [0, 0]
    first, second = (each["kept"] for each in cut(model, data, target="4x").report["groups"])
    assert (first % 8, second % 2) == (0, 0)


def test_a_slower_result_is_flagged(mlp, data, monkeypatch):
    monkeypatch.setattr(files, "in_turns", lambda *_: {"dense": [1.0, 1.1, 0.9], "pruned": [1.5, 1.4, 1.6]})
    report = cut(mlp, data).report
    assert (report["latency"]["slower"], report["latency"]["faster"]) == (True, False)
    assert report["latency"]["pruned_ms"] == pytest.approx({"low": 1.45, "median": 1.5, "high": 1.55})
    assert any("slower than the dense" in each for each in report["warnings"])


def test_latency_is_searched_against_a_table_that_the_report_keeps():
    options = {"minimize": "latency", "latency_batch_size": 32, "latency_threads": 1, "budget": "accuracy:20pt"}
    report = cut(network("mobilenet"), workers=None, **options).report
    latency = report["latency"]
    layers = {each["name"]: each for each in latency["table"]["layers"]}
    assert (latency["batch_size"], latency["threads"], bool(latency["hardware"])) == (32, 1, True)
    assert layers["1.depthwise.0.weight"]["sizes"] == [list(range(2, 25, 2)), [1]]
    assert np.array(layers["1.expand.0.weight"]["ms"]).shape == (12, 7)
    assert min(each["cost"] for each in report["frontier"]) < report["search"]["dense_cost"]


def test_the_search_beats_uniform_widths_and_either_cost_can_be_minimised():
    searched, uniform = (cut(network("resnet"), target="4x", search=each, generations=10) for each in ("ncs", "rules"))
    assert (searched.report["baselines"][0]["name"], uniform.report["search"]["rates_from"]) == ("uniform", "uniform")
    assert searched.report["frontier"][0]["divergence"] < uniform.report["frontier"][0]["divergence"]
    assert macs(searched.model) <= macs(network("resnet")) / 4
    size = cut(network("resnet"), target="4x", minimize="weights").report["size"]["prunable"]
    assert size["parameters"] / 5 < size["nonzero"] <= size["parameters"] / 4


def test_rounds_of_retraining_narrow_further_and_the_result_reloads(tmp_path):
    held, train = blobs(400, 2, IMAGES), blobs(1000, 0, IMAGES)
    result = cut(network("resnet"), budget="accuracy:3pt", holdout=held, train=train, rounds=3, epochs=1)
    costs = [each["cost"] for each in result.report["rounds"] if each["status"] == "recovered"]
    assert len(costs) > 1 and costs == sorted(costs, reverse=True)
    model = load_pruned(shapes.resnet(), result.save(tmp_path) / "packed.safetensors").eval()
    assert accuracy(model, *held) == result.report["metrics"]["holdout"]["pruned"]["accuracy"]
    assert [each["kept"] for each in result.report["groups"]][:2] == [
        model[0][0].out_channels,
        len(model[1].first[1].bias),
    ]


def test_zeros_and_dtypes_stay(mlp, data):
    sparse = quick(mlp, data, target="3x").model.half()
    model = cut(sparse, data, target="1.3x", distill_steps=5).model
    assert model[2].weight.dtype == torch.half and model[2].weight.numel() < sparse[2].weight.numel()
    assert sum(map(torch.count_nonzero, model.parameters())) < sum(map(torch.count_nonzero, sparse.parameters()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="on GPUs, workers cannot outnumber the devices")
def test_one_seed_gives_the_same_weights_however_many_processes_run():
    one, two = (cut(network("mobilenet"), workers=each, distill_steps=5).model.state_dict() for each in (1, 2))
    torch.testing.assert_close(one, two, rtol=0, atol=0)


@given(st.lists(st.tuples(st.integers(2, 30), st.floats(-3, 0)), min_size=1, max_size=5), st.floats(0, 1))
def test_a_candidate_is_within_its_cost_and_no_group_could_take_a_step_more(groups, share):
    sizes, point = zip(*groups, strict=True)
    options = [[(width,) for width in range(1, size + 1)] for size in sizes]
    named = [Group(str(index), (index,)) for index in range(len(sizes))]
    space = ChoiceSpace(named, options, sizes, lambda keeps: float(np.square(keeps).sum()), (0, 0.999), "macs")
    cost = space.least_cost + share * (space.most_cost - space.least_cost)
    candidate = space.candidate_at(np.array(point), cost)
    assert cost - 2 * max(sizes) <= candidate.cost <= cost + 1e-6
    assert space.candidate(space.point(candidate.rates)) == candidate


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"structure": "chanels"}, "Did you mean 'channels'"),
        ({"structure": "4:2"}, "keep some and not all"),
        ({"minimize": "latency"}, "structure: channels"),
        ({"round_to": 8}, "applies to structure: channels"),
        ({"structure": "channels", "method": "wanda"}, "auto or magnitude"),
        ({"export": "tflite"}, "onnx"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(fields, words):
    with pytest.raises(SpecError, match=words):
        JobSpec(model="m.py:f", data="d", target="2x", **fields)


def test_a_packed_file_of_unchanged_shapes_keeps_the_first_format(mlp, data, tmp_path):
    formats = []
    for structure in ("weights", "channels"):
        raw = Path(cut(mlp, data, structure=structure).save(tmp_path / structure), "packed.safetensors").read_bytes()
        header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
        formats.append(json.loads(header["__metadata__"]["evoprune"])["format"])
    assert formats == [1, 2]
