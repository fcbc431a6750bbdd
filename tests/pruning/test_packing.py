"""packed.safetensors, the plain model/ folder, load.py, and the user's folder that they are copied into."""

import json
import runpy
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from evoprune import JobError, SpecError
from evoprune.pruning.export import artifacts
from evoprune.pruning.export.base import CompressedModel
from evoprune.pruning.export.weight_files import ModelFolder, Packed, dense_bytes
from evoprune.pruning.models import standalone
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.models.standalone import load_pruned, read_state
from evoprune.pruning.models.tensors import as_bytes
from evoprune.service.out_folder import claim_folder, copy_artifacts
from tests import models
from tests.exporting import assert_same_state, dense_model

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool]
FORMATS = [(Packed(), artifacts.PACKED), (ModelFolder(Pretrained()), artifacts.MODEL)]


def packed(folder, **tensors):
    holder = nn.Module()
    for name, tensor in tensors.items():
        holder.register_buffer(name, tensor)
    Packed().write(CompressedModel(dense_model(holder)), folder)
    return folder / artifacts.PACKED


def format_of(path):
    with safe_open(path, framework="pt") as file:
        return json.loads(file.metadata()["evoprune"])["format"]


def narrowed(mlp):
    """Without the first eight neurons."""
    changed = {"0.weight": mlp[0].weight[8:], "0.bias": mlp[0].bias[8:], "2.weight": mlp[2].weight[:, 8:]}
    changed = {name: tensor.detach() for name, tensor in changed.items()}
    return CompressedModel(dense_model(mlp), changed, {"0.out_features": 40, "2.in_features": 40})


@given(
    st.lists(st.integers(0, 40), max_size=3),
    st.sampled_from([0, 0.001, 0.05, 0.3, 0.6, 1]),
    st.sampled_from(DTYPES),
    st.booleans(),
)
def test_any_tensor_comes_back_bit_for_bit(tmp_path_factory, shape, density, dtype, negative_zeros):
    values, mask = 9 * torch.randn(shape), torch.rand(shape) < density
    tensor = (values * mask if negative_zeros else values.where(mask, 0)).to(dtype)
    state = read_state(packed(tmp_path_factory.mktemp("packed"), a=tensor, b=tensor))
    assert (state["a"].dtype, state["a"].shape) == (dtype, tensor.shape)
    assert torch.equal(as_bytes(state["a"]), as_bytes(tensor))
    assert state["b"] is state["a"] or not tensor.numel()


@pytest.mark.parametrize(
    ("dtype", "density"),
    [(torch.float32, 0.9), (torch.float32, 0.5), (torch.float32, 0.05), (torch.float32, 0.002), (torch.float16, 0.1)],
)
def test_the_file_is_little_more_than_its_non_zero_values(tmp_path, dtype, density):
    tensor = torch.randn(2000, 1000).where(torch.rand(2000, 1000) < density, 0).to(dtype)
    assert packed(tmp_path, a=tensor).stat().st_size <= 1.35 * int(tensor.count_nonzero()) * dtype.itemsize


@pytest.mark.parametrize(("low_bits", "code"), [(-1, [0b00010010, 0b1000]), (1, [0b00101001, 0b10])])
def test_format_1_stays_readable(tmp_path, low_bits, code):
    """Written by hand from docs/outputs.md: the places 1, 4 and 11, whose gaps are 1, 2 and 6."""
    header = {"format": 1, "packed": {"w": [low_bits, 3, 4]}, "tied": {}}
    tensors = {"w": torch.tensor([7.0, 8, 9]), "w#": torch.tensor(code, dtype=torch.uint8)}
    save_file(tensors, tmp_path / "packed", {"evoprune": json.dumps(header)})
    assert read_state(tmp_path / "packed")["w"].tolist() == [[0, 7, 0, 0], [8, 0, 0, 0], [0, 0, 0, 9]]


def test_format_2_stays_readable(tmp_path):
    header = {"format": 2, "packed": {}, "tied": {}, "resized": {"weight": [3, 2]}, "attributes": {"out_features": 1}}
    save_file({"weight": torch.tensor([[7.0, 8]])}, tmp_path / "packed", {"evoprune": json.dumps(header)})
    layer = load_pruned(nn.Linear(2, 3, bias=False), tmp_path / "packed")
    assert (layer.out_features, layer(torch.ones(2)).tolist()) == (1, [15])


def test_a_newer_format_is_refused(tmp_path):
    save_file({"w": torch.ones(1)}, tmp_path / "packed", {"evoprune": '{"format": 99}'})
    with pytest.raises(ValueError, match="format 99"):
        read_state(tmp_path / "packed")


def test_the_oldest_format_that_holds_the_model_is_written(mlp, tmp_path):
    for model, expected in ((CompressedModel(dense_model(mlp)), 1), (narrowed(mlp), 2)):
        Packed().write(model, tmp_path)
        assert format_of(tmp_path / artifacts.PACKED) == expected


@pytest.mark.parametrize(("kind", "name"), FORMATS)
def test_a_narrowed_model_loads_as_the_dense_one_with_those_neurons_silenced(mlp, data, tmp_path, kind, name):
    model = narrowed(mlp)
    kind.write(model, tmp_path)
    with torch.no_grad():
        mlp[2].weight[:, :8] = 0
    for loaded in (model.build(), kind.load(model.dense, tmp_path), load_pruned(models.mlp(), tmp_path / name)):
        assert (loaded[0].out_features, loaded[2].in_features) == (40, 40)
        torch.testing.assert_close(loaded(data[0]), mlp(data[0]))
    with pytest.raises(ValueError, match=r"whose 0.weight was \[48, 12\]"):
        load_pruned(models.mlp(hidden=7), tmp_path / name)


@pytest.mark.parametrize(("kind", "name"), FORMATS)
def test_a_change_to_a_tied_weight_reaches_both_keys(tmp_path, kind, name):
    model = CompressedModel(dense_model(models.TiedLm()), {"decoder.weight": torch.eye(40, 24)})
    kind.write(model, tmp_path)
    loaded = kind.load(model.dense, tmp_path)
    assert loaded.encoder.weight is loaded.decoder.weight and not loaded.training
    assert loaded.encoder.weight.equal(torch.eye(40, 24))


def test_the_plain_folder_loads_strictly_and_its_dense_size_counts_tied_weights_once(tmp_path):
    model = CompressedModel(dense_model(models.TiedLm()))
    ModelFolder(Pretrained()).write(model, tmp_path)
    models.TiedLm().load_state_dict(load_file(tmp_path / artifacts.MODEL))
    assert dense_bytes(model.dense, tmp_path) == (tmp_path / artifacts.MODEL).stat().st_size - 40 * 24 * 4


def test_the_delivered_loader_imports_nothing_of_evoprune(mlp, tmp_path):
    Packed().write(CompressedModel(dense_model(mlp)), tmp_path)
    loader = tmp_path / artifacts.LOADER
    assert not [line for line in loader.read_text().splitlines() if "import" in line and "evoprune" in line]
    assert_same_state(runpy.run_path(loader)["load_pruned"](models.mlp(), tmp_path / artifacts.PACKED), mlp)


@pytest.mark.parametrize(("kind", "name"), FORMATS)
def test_a_file_that_does_not_read_back_fails_the_job(mlp, tmp_path, monkeypatch, kind, name):
    monkeypatch.setattr(standalone, "read_state", lambda path: read_state(path) | {"0.bias": torch.zeros(48)})
    with pytest.raises(JobError, match="did not read back"):
        kind.write(CompressedModel(dense_model(mlp)), tmp_path)


@pytest.fixture
def finished(tmp_path):
    (tmp_path / "job/model").mkdir(parents=True)
    for name in (*artifacts.ARTIFACTS, "model/config.json", "model.onnx", "model.onnx.data"):
        (tmp_path / "job" / name).write_text('{"fingerprint": "mine"}')
    return tmp_path / "job"


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_a_folder_may_be_overwritten_only_by_the_job_that_filled_it(finished, tmp_path):
    copy_artifacts(finished, tmp_path / "out")
    assert files_in(tmp_path / "out") == files_in(finished)
    claim_folder(tmp_path / "out", "mine")
    with pytest.raises(SpecError, match="not from this job"):
        claim_folder(tmp_path / "out", "another")


def test_files_of_an_earlier_run_that_this_one_did_not_deliver_are_removed(finished, tmp_path):
    copy_artifacts(finished, tmp_path / "out")
    (tmp_path / "out/notes.txt").touch()
    for name in ("model.onnx", "model.onnx.data"):
        (finished / name).unlink()
    copy_artifacts(finished, tmp_path / "out")
    assert files_in(tmp_path / "out") == sorted([*artifacts.ARTIFACTS, "model/config.json", "notes.txt"])


def test_a_full_disk_leaves_nothing_half_written(finished, tmp_path, monkeypatch):
    def copy_until_full(source, target, copy=shutil.copyfile):
        copy(source, target)
        if source.name == artifacts.PACKED:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", copy_until_full)
    with pytest.raises(JobError, match="No space left"):
        copy_artifacts(finished, tmp_path / "out")
    assert files_in(tmp_path / "out") == []
