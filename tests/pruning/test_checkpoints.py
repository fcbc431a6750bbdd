import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from evoprune import SpecError
from tests import models
from tests.exporting import assert_same_state, dense_model
from tests.support import MODELS


def load(path=None, model=f"{MODELS}:mlp", **more):
    return dense_model(model, weights=path, **more)


def assert_loaded(dense, model):
    assert_same_state(dense.build(), model)


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "model.", "model._orig_mod.module.", "net.", "a.0.module."]
)
def test_wrapper_prefixes_are_removed_and_reported(mlp, tmp_path, prefix):
    torch.save({prefix + key: value for key, value in mlp.state_dict().items()}, tmp_path / "w.pt")
    dense = load(tmp_path / "w.pt")
    assert_loaded(dense, mlp)
    assert dense.checkpoint["renamed"] == {prefix + key: key for key in mlp.state_dict() if prefix}


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_a_real_child_named_module_keeps_its_name(tmp_path, prefix):
    def build():
        return nn.ModuleDict({"module": nn.Linear(3, 3)})

    saved = build()
    save_file({prefix + key: value for key, value in saved.state_dict().items()}, tmp_path / "w")
    assert_loaded(load(tmp_path / "w", build()), saved)


def test_a_wrapper_around_an_inner_module_is_removed(tmp_path):
    saved = nn.ModuleDict({"features": nn.DataParallel(nn.Linear(3, 3)), "head": nn.Linear(3, 2)})
    torch.save(saved.state_dict(), tmp_path / "w")
    dense = load(tmp_path / "w", nn.ModuleDict({"features": nn.Linear(3, 3), "head": nn.Linear(3, 2)}))
    assert torch.equal(dense.state["features.weight"], saved["features"].module.weight.cpu())


def test_weights_are_found_in_a_training_checkpoint(mlp, tmp_path):
    extras = {"args": argparse.Namespace(lr=1), "best": np.float64(0.9), "loss": torch.tensor(0.1)}
    torch.save({"state_dict": mlp.state_dict(), **extras}, tmp_path / "w.pt")
    assert_loaded(load(tmp_path / "w.pt"), mlp)
    torch.save({"model": mlp.state_dict(), "ema": mlp.state_dict()}, tmp_path / "w.pt")
    with pytest.raises(SpecError, match="several sets .* model, ema"):
        load(tmp_path / "w.pt")


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def test_one_prefix_that_fits_is_taken_and_several_are_listed(mlp, tmp_path):
    state, path = mlp.state_dict(), tmp_path / "w.pt"
    others = under("critic.", models.mlp(hidden=5).state_dict()) | {"loss.weight": torch.ones(4)}
    torch.save(under("student.", state) | others, path)
    assert_loaded(load(path), mlp)
    for prefix, listed in (("student.", r"student\.\*, ema\.\*"), ("", r"the top level, ema\.\*")):
        torch.save(under(prefix, state) | under("ema.", state), path)
        with pytest.raises(SpecError, match=f"several sets that fit the model: {listed}"):
            load(path)


def test_a_set_does_not_win_for_having_plainer_keys(tmp_path):
    model, path = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), tmp_path / "w.pt"
    state = model.state_dict()
    older = {key: value for key, value in state.items() if "num_batches" not in key}
    for own, listed in ((under("net.", state), r"run/model/net\.\*"), (older, "run/model")):
        torch.save({"run": {"model": own, "ema": state}}, path)
        with pytest.raises(SpecError, match=rf"fit the model: {listed}, run/ema.*checkpoint\['run'\]\['model'\]"):
            load(path, model)


@pytest.mark.parametrize("prefix", ["", "backbone."])
def test_the_model_may_be_the_one_with_a_wrapper(mlp, tmp_path, prefix):
    torch.save(under(prefix, mlp.state_dict()), tmp_path / "w.pt")
    assert_loaded(load(tmp_path / "w.pt", nn.ModuleDict({"net": models.mlp()})), nn.ModuleDict({"net": mlp}))


class Renamed(nn.Linear):
    """Its second version called the bias `offset`, and its first had none."""

    _version = 3

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") == 2:
            state[f"{prefix}bias"] = state.pop(f"{prefix}offset")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("prefix", ["", "net."])
def test_what_torch_loads_strictly_is_loaded(tmp_path, prefix):
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 4)), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
    state = old.state_dict(prefix=prefix)
    del state[f"{prefix}1.num_batches_tracked"]
    state[f"{prefix}2.offset"] = state.pop(f"{prefix}2.bias")
    state._metadata |= {f"{prefix}1": {"version": 1}, f"{prefix}2": {"version": 2}}
    torch.save(state, tmp_path / "w.pt")
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)), nn.BatchNorm1d(4), Renamed(4, 2))
    x = torch.randn(5, 3)
    torch.testing.assert_close(load(tmp_path / "w.pt", new).build()(x), old(x))


def test_a_model_that_loads_leniently_still_needs_all_its_weights(tmp_path):
    class Lenient(nn.Linear):
        def load_state_dict(self, state):
            return super().load_state_dict(state, strict=False)

    torch.save({"bias": torch.ones(2)}, tmp_path / "w.pt")
    with pytest.raises(SpecError, match="Missing: weight"):
        load(tmp_path / "w.pt", Lenient(3, 2))


def test_a_tied_weight_may_be_stored_once_but_not_with_two_values(tmp_path):
    save_model(saved := models.TiedLm(), tmp_path / "w")
    assert_loaded(load(tmp_path / "w", models.TiedLm()), saved)
    torch.save(saved.state_dict() | {"decoder.weight": torch.ones(40, 24)}, tmp_path / "w.pt")
    with pytest.raises(SpecError, match="Tied .* encoder.weight and decoder.weight"):
        load(tmp_path / "w.pt", models.TiedLm())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("2.bias"), r"Missing: 2\.bias"),
        (lambda state: state.update(extra=torch.ones(1)), "Surplus: extra"),
        (lambda state: state.update({"4.bias": torch.ones(7)}), r"4\.bias is \[7\] but the model needs \[4\]"),
        (lambda state: state["0.weight"].fill_(torch.nan), r"0\.weight hold NaN"),
    ],
)
def test_weights_that_do_not_fit_are_named(mlp, tmp_path, change, message):
    change(state := mlp.state_dict())
    save_file(state, tmp_path / "w")
    with pytest.raises(SpecError, match=message):
        load(tmp_path / "w")


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("length", [3, 40, 3000, -5])
def test_a_cut_off_file_is_named(mlp, tmp_path, save, length):
    save(mlp.state_dict(), path := tmp_path / "weights.bin")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(SpecError, match="weights.bin' is cut off"):
        load(path)


def test_nothing_in_a_checkpoint_is_run(mlp, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in (mlp, {"state_dict": mlp.state_dict(), "trap": Trap()}):
        torch.save(content, tmp_path / "w.pt")
        with pytest.raises(SpecError, match=r"never loaded.*state_dict\(\)"):
            load(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_a_model_comes_from_a_module_with_its_arguments():
    assert load(model="tests.models:mlp", model_args={"hidden": 5}).state["0.weight"].shape == (5, 12)


def test_the_builtin_mlp_reads_its_sizes_from_the_checkpoint(mlp, job, data):
    assert torch.equal(load(job["weights"], model="builtin:mlp").build()(data[0]), mlp(data[0]))


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("def build(): ...", "biuld", "Did you mean 'build'"),
        ("def build(): return 3", "build", "returned a int"),
        ("def build(width): ...", "build", "Check model_args"),
        ("import torch\nimport no_such_package", "build", r"no_such_package.*net\.py, line 2"),
        ("def build(:", "build", "SyntaxError"),
    ],
)
def test_a_faulty_model_file_is_explained(tmp_path, source, name, message):
    (tmp_path / "net.py").write_text(source)
    with pytest.raises(SpecError, match=message):
        load(model=f"{tmp_path}/net.py:{name}")


def test_a_users_file_may_have_the_name_of_one_of_our_packages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pruning.py").write_text(MODELS.read_text())
    assert "0.weight" in load(model="pruning.py:mlp").state
