"""Grids, rounding in training, and what the search does with bits."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

from evoprune import JobSpec, SpecError
from evoprune.pruning.compression.quantization import grids
from evoprune.pruning.compression.quantization.activations import InputRounding
from evoprune.pruning.export.onnx_session import onnx_module, open_session
from evoprune.pruning.search.allocation import fixed_rules
from evoprune.pruning.spec.quantities import parse_target
from tests import models
from tests.support import blobs, quick, trained


def spec(**fields):
    return JobSpec(
        **{"model": "m.py:f", "data": "d.npz"} | ({} if "target" in fields else {"budget": "accuracy:1pt"}) | fields
    )


@pytest.mark.parametrize(
    ("fields", "structures", "minimized", "options"),
    [
        ({}, ["weights"], "weights", ()),
        ({"minimize": "bytes"}, ["weights"], "bytes", (2, 3, 4, 5, 6, 7, 8, 32)),
        ({"target": "200 kB"}, ["weights"], "bytes", (2, 3, 4, 5, 6, 7, 8, 32)),
        ({"bits": "INT4"}, ["weights"], "bytes", (4,)),
        ({"minimize": "bytes", "bits": "float"}, ["weights"], "bytes", ()),
        ({"minimize": "latency"}, ["blocks", "channels"], "latency", ()),
        ({"runtime": "ONNX Runtime"}, ["blocks", "channels"], "latency", (8, 32)),
        ({"runtime": "onnx", "target": "5ms", "bits": 32}, ["blocks", "channels"], "latency", ()),
        ({"runtime": "onnx", "target": "4MB"}, ["weights"], "bytes", (2, 3, 4, 5, 6, 7, 8, 32)),
        ({"structure": "channels", "bits": "8 bits"}, ["channels"], "macs", (8,)),
    ],
)
def test_the_aim_and_the_runtime_settle_the_rest(fields, structures, minimized, options):
    found = spec(**fields)
    assert (found.structures, found.minimized, found.bit_options) == (structures, minimized, options)


@pytest.mark.parametrize(("text", "size"), [("200kB", 200_000), ("1.1 MB", 1_100_000), ("2KiB", 2048), ("900b", 900)])
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_target(text).size_bytes == size


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"bits": 16}, "Give 2 to 8, auto"),
        ({"bits": True}, "no number of bits"),
        ({"bits": "auto", "minimize": "latency"}, "runtime: onnx"),
        ({"target": "4MB", "minimize": "latency"}, "is on bytes"),
        ({"target": "0kB"}, "a size, as in 200kB"),
        ({"runtime": "tensorrt"}, "'torch' or 'onnx'"),
    ],
)
def test_settings_that_cannot_work_name_the_way_out(fields, words):
    with pytest.raises(SpecError, match=words):
        spec(**fields)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(2, 8), st.sampled_from([0.1, 0.6, 1.0]), st.integers(1, 2))
def test_compensated_rounding_keeps_the_grid_and_the_zeros_and_never_does_worse(seed, bits, density, blocks):
    torch.manual_seed(seed)
    weight = torch.randn(blocks, 5, 140) * (torch.rand(blocks, 5, 140) < density)
    x = torch.randn(blocks, 400, 140) @ torch.randn(blocks, 140, 140)
    largest = grids.largest_code(bits)
    steps = grids.best_steps(weight, largest)
    plain, rounded = grids.nearest(weight, steps, largest), grids.compensated(weight, steps, largest, x.mT @ x)

    codes = rounded / steps
    assert codes.equal(codes.round())
    assert codes.abs().max() <= largest
    assert not rounded[weight == 0].any()
    assert (x @ (rounded - weight).mT).norm() <= 1.001 * (x @ (plain - weight).mT).norm()


def test_the_errors_of_two_weights_on_one_input_cancel():
    weight, x = torch.tensor([[[0.45, 0.45, 3.0]]]), torch.tensor([[1.0, 1.0, 0.0], [0.0, 0.0, 1.0]])
    assert grids.compensated(weight, torch.ones(1, 1, 1), 3, (x.T @ x)[None]).tolist() == [[[1, 0, 3]]]


@pytest.fixture(scope="module")
def mlp():
    return trained(models.mlp, *blobs(2000, 0))


def test_distilling_onto_the_grid_beats_rounding_afterwards(mlp, start):
    jobs = [start(mlp, blobs(2000, 1), bits=2, distill_steps=steps) for steps in (0, 150)]
    rounded, distilled = (job.checkpoint(0.3) for job in jobs)
    assert distilled.validation.divergence < 0.6 * rounded.validation.divergence
    for name in (weight.name for weight in jobs[1].compression.weights):
        assert max(len(row.unique()) for row in load_file(distilled.path)[name]) <= 3


def test_scaling_a_recipe_keeps_its_bits_until_pruning_alone_cannot_meet_the_cost(mlp, start):
    job = start(mlp, blobs(400, 1), minimize="bytes")
    space, top = job.space, job.space.with_bits(job.space.high, 4)
    rule = fixed_rules(space, job.source, {"": top})["uniform"]

    def bits_at(cost):
        recipe = space.recipe_at(rule(cost), cost)
        assert recipe.cost <= cost + 1e-3
        return set(np.array(recipe.options)[space.precisions].tolist())

    assert bits_at(0.8 * space.cost(top)) == bits_at(0.6 * space.cost(top)) == {4}
    assert bits_at(space.most_cost) == {32}
    assert min(bits_at(space.cost(space.with_bits(top, 8)))) > 4


def test_the_search_sees_the_inputs_that_onnxruntime_computes_with(start):
    layer, x = nn.Sequential(nn.Linear(12, 4)).eval(), blobs(50, 0)[0]
    job = start(trained(lambda: layer, *blobs(400, 0)), blobs(400, 1), runtime="onnx", bits=8, structure="weights")
    quantization, seen = job.compression.quantization, []
    InputRounding(layer, quantization).follow(quantization.stated((8,)))
    layer[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    layer(x)

    onnx = onnx_module("onnx")
    text = """<ir_version: 9, opset_import: ["" : 18]> rounding (float[N, M] x) => (float[N, M] y) {
        codes, step, zero = DynamicQuantizeLinear(x)
        y = DequantizeLinear(codes, step, zero)
    }"""
    (expected,) = open_session(onnx.parser.parse_model(text).SerializeToString(), 1).run(None, {"x": x.numpy()})
    torch.testing.assert_close(seen[0], torch.from_numpy(expected))


def test_a_factor_in_bytes_is_held_to_the_real_file(mlp, data):
    size = quick(mlp, data, minimize="bytes", target="7x", search="rules", distill_steps=0).report["size"]
    assert 7 <= size["dense"]["bytes"] / size["pruned"]["bytes"] < 8
