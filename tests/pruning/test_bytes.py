"""The entropy-coded packed file, and jobs that minimise its size."""

import runpy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from scipy.stats import entropy

from evoprune import SpecError
from evoprune.pruning.export.coding import Grid, encode
from evoprune.pruning.models.standalone import read_state
from evoprune.pruning.models.tensors import as_bytes
from tests import models, shapes
from tests.exporting import assert_same_state
from tests.support import accuracy, blobs, quick, trained


def written(tensors, grids, folder):
    save_file({"#": encode(tensors, grids, {})}, path := folder / "packed.safetensors", {"evoprune": '{"format":4}'})
    return path


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(0, 1000),
    st.sampled_from([(7, 5), (1, 900), (40, 3, 3, 3), (300, 2), (0, 4), (5, 0)]),
    st.sampled_from([0.0, 0.003, 0.2, 0.7, 1.0]),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]),
    st.booleans(),
)
def test_every_tensor_comes_back_bit_for_bit(tmp_path_factory, seed, shape, density, dtype, transposed):
    torch.manual_seed(seed)
    transposed &= len(shape) == 2
    kept, steps = torch.rand(shape) < density, torch.rand(shape[transposed]) + 0.01
    along = steps if transposed else steps.view(-1, *[1] * (len(shape) - 1))
    tensors = {
        "quantised": ((torch.randint(-127, 128, shape) * kept) * along).to(dtype),
        "off its grid": torch.randn(shape).to(dtype) * kept,  # with negative zeros
        "bias\n": torch.tensor([torch.nan, -0.0, torch.inf, 1.5], dtype=dtype),
        "count": torch.tensor(seed),
        "mask": kept,
        "ids": torch.arange(6).view(1, 6),
    }
    grids = dict.fromkeys(("quantised", "off its grid"), Grid(steps, transposed))
    found = read_state(written(tensors, grids, tmp_path_factory.mktemp("coded")))
    assert list(found) == list(tensors)
    for name, tensor in tensors.items():
        assert (found[name].shape, found[name].dtype) == (tensor.shape, tensor.dtype)
        assert as_bytes(found[name]).equal(as_bytes(tensor))


@pytest.mark.parametrize("density", [0.02, 0.2, 1.0])
def test_a_file_comes_close_to_the_entropy_of_its_codes(density, tmp_path):
    torch.manual_seed(0)
    codes = (2.5 * torch.randn(300, 1000)).round().clamp(-7, 7) * (torch.rand(300, 1000) < density) + 0.0
    least_bytes = codes.numel() * entropy(np.unique(codes, return_counts=True)[1], base=2) / 8
    path = written({"w": codes / 4}, {"w": Grid(torch.full((300,), 0.25), False)}, tmp_path)
    assert least_bytes < path.stat().st_size < 1.04 * least_bytes + 300


def test_a_damaged_file_is_refused(tmp_path):
    path = written({"w": torch.randn(20, 20)}, {}, tmp_path)
    data = bytearray(path.read_bytes())
    data[-200] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        read_state(path)


@pytest.fixture(scope="module")
def mlp():
    return trained(models.mlp, *blobs(2000, 0))


def saved(result, folder):
    result.save(folder)
    return folder / "packed.safetensors", runpy.run_path(str(folder / "load.py"))["load_pruned"]


def test_the_smallest_file_within_a_budget_is_what_the_report_says(mlp, tmp_path):
    result = quick(mlp, blobs(3000, 1), minimize="bytes", distill_steps=30, test=blobs(1000, 2))
    (path, load_pruned), report = saved(result, tmp_path), result.report
    loaded = load_pruned(models.mlp(), path)

    assert_same_state(loaded, result.model)
    assert report["verdict"] == "verified"
    assert report["metrics"]["test"]["pruned"]["accuracy"] == pytest.approx(accuracy(loaded, *blobs(1000, 2)))
    compared = report["comparison"]
    assert path.stat().st_size == report["size"]["pruned"]["bytes"] == compared["pruned"]["bytes"]
    assert path.stat().st_size == min(each["cost"] for each in report["ladder"] if each["within_budget"])
    assert 2 * path.stat().st_size < compared["plain_int8"]["bytes"] < compared["dense"]["bytes"]
    assert compared["pruned"]["lost"]["holdout"]["accuracy"] == report["budgets"][0]["used"]
    for group in (each for each in report["groups"] if each["unit"] == "bits"):
        assert max(len(row.unique()) for row in loaded.get_parameter(group["weights"][0])) < 2 ** group["kept"]

    point = report["frontier"][0]
    again = quick(mlp, blobs(3000, 1), minimize="bytes", distill_steps=30, rates=point["rates"], trunk=point["trunk"])
    assert again.report["size"]["pruned"]["bytes"] == point["cost"]


@pytest.mark.parametrize(
    "options",
    [{}, {"distill_steps": None, "effort": "quick"}, {"epochs": 1, "train": blobs(1000, 3)}],
    ids=["refitted", "in rounds", "retrained"],
)
def test_a_target_in_bytes_is_met_by_the_real_file(mlp, options, tmp_path):
    path, _ = saved(quick(mlp, blobs(600, 1), target="1.2kB", generations=1, **options), tmp_path)
    assert 1000 < path.stat().st_size <= 1200


def test_a_size_is_refused_if_out_of_reach_and_costs_nothing_if_it_is_met_already(mlp):
    with pytest.raises(SpecError, match=r"smallest possible file still takes \d+ bytes"):
        quick(mlp, blobs(200, 1), target="100B")
    assert_same_state(quick(mlp, blobs(200, 1), target="1MB").model, mlp)


def test_a_narrowed_network_with_batch_norms_loads_from_its_coded_file(tmp_path):
    data = blobs(400, 0, (1, 8, 8))
    result = quick(
        trained(shapes.resnet, *data, steps=20), data, target="8x", structure="channels", bits=5, minimize="bytes"
    )
    path, load_pruned = saved(result, tmp_path)
    assert result.report["size"]["pruned"]["parameters"] < result.report["size"]["dense"]["parameters"]
    assert_same_state(load_pruned(shapes.resnet(), path), result.model)


def test_depthwise_layers_lose_channels_and_weights_and_an_excluded_norm_stays_exact():
    data = blobs(200, 0, (1, 8, 8))
    model = trained(shapes.mobilenet, *data, steps=20)
    norm = next(name for name, each in model.named_modules() if isinstance(each, torch.nn.BatchNorm2d))
    options = {
        "structure": "channels,weights",
        "search": "rules",
        "bounds": (0.2, 0.99),
        "bits": 6,
        "exclude": f"{norm}.*",
    }
    result = quick(model, data, target="5x", **options)
    assert result.report["size"]["pruned"]["parameters"] < result.report["size"]["dense"]["parameters"]
    assert_same_state(result.model.get_submodule(norm), model.get_submodule(norm))
