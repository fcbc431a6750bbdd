"""packed.safetensors, the plain model/ folder, load.py, and the user's folder that they are copied into."""

import hashlib
import json
import runpy
import shutil
import threading
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from evoprune import JobError, SpecError
from evoprune.pruning.export import artifacts, coding, packing, weight_files
from evoprune.pruning.export.base import CompressedModel
from evoprune.pruning.export.coding import Grid
from evoprune.pruning.export.weight_files import ModelFolder, Packed, PlainInt8Weights, dense_bytes, packed_bytes
from evoprune.pruning.job import inputs
from evoprune.pruning.models import parallel, standalone
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.models.standalone import load_pruned, read_state
from evoprune.pruning.models.tensors import as_bytes
from evoprune.pruning.runtime.timing import using_threads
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
    def save_wrongly(tensors, path, metadata):
        save_file(tensors | {"0.bias": torch.zeros(48)}, path, metadata)

    monkeypatch.setattr(weight_files, "save_file", save_wrongly)
    with pytest.raises(JobError, match="did not read back"):
        kind.write(CompressedModel(dense_model(mlp)), tmp_path)


def mixed(coded):
    """Tensors of every kind that the formats treat differently."""
    torch.manual_seed(0)
    holder, grids = nn.Module(), {}
    for index, density in enumerate([0, 0.002, 0.1, 0.45, 0.5, 1]):
        kept, steps = torch.rand(50, 50) < density, torch.rand(50) + 0.1
        if index % 2:
            kept[3], kept[:, 7] = False, False
        holder.register_buffer(f"half{index}", torch.randn(50, 50).where(kept, 0).bfloat16())
        holder.register_buffer(f"rows{index}", torch.randint(-7, 8, (50, 50)) * kept * steps[:, None])
        holder.register_buffer(f"columns{index}", torch.randint(-7, 8, (50, 50)) * kept * steps)
        grids |= {f"rows{index}": Grid(steps, False), f"columns{index}": Grid(steps, True)}
    for name, tensor in {"größe": torch.tensor(3), "empty": torch.ones(0, 4), "mask": kept}.items():
        holder.register_buffer(name, tensor)
    return CompressedModel(dense_model(holder), grids=grids if coded else None)


def as_if_large(monkeypatch, threads):
    for module in (standalone, coding, packing):
        monkeypatch.setattr(module, "CHUNK", 256)
    monkeypatch.setattr(standalone, "_WORTH_THREADS_BYTES", 0)
    monkeypatch.setattr(standalone, "_CRC_BYTES", 1000)
    for module in (parallel, coding, weight_files):
        monkeypatch.setattr(module, "cores", lambda: threads)


def written_bytes(model, folder):
    Packed().write(model, folder)
    assert packed_bytes(model) == (folder / artifacts.PACKED).stat().st_size
    assert_same_state(Packed().load(model.dense, folder), model.dense.build())
    return (folder / artifacts.PACKED).read_bytes()


@pytest.mark.parametrize("coded", [False, True])
def test_a_file_depends_on_neither_threads_nor_chunks(tmp_path, monkeypatch, coded):
    model = mixed(coded)
    expected = written_bytes(model, tmp_path)
    as_if_large(monkeypatch, threads=3)
    assert written_bytes(model, tmp_path) == expected


def test_a_file_in_pieces_is_the_same_stream_to_a_reader_that_knows_none(tmp_path, monkeypatch):
    def inflated():
        data = load_file(tmp_path / artifacts.PACKED)["#"].numpy().tobytes()
        assert zlib.crc32(data[4:]) == int.from_bytes(data[:4], "little")
        line, _, sections = zlib.decompress(data[4:], wbits=-15).partition(b"\n")
        return json.loads(line), sections

    model = mixed(coded=True)
    Packed().write(model, tmp_path)
    whole = inflated()
    monkeypatch.setattr(coding, "_PIECES_FROM", 0)
    as_if_large(monkeypatch, threads=1)
    expected = written_bytes(model, tmp_path)
    as_if_large(monkeypatch, threads=3)
    assert written_bytes(model, tmp_path) == expected
    header, sections = inflated()
    assert header.pop("pieces") and (header, sections) == whole


@pytest.mark.parametrize(("kind", "name"), FORMATS)
def test_a_model_of_another_dtype_or_layout_loads_too(mlp, tmp_path, kind, name):
    model = CompressedModel(dense_model(mlp), {"0.weight": mlp[0].weight.detach().relu()})
    kind.write(model, tmp_path)
    other = models.mlp()
    other[0].weight.data, other[2] = torch.ones(12, 48).T, other[2].double()
    assert_same_state(load_pruned(other, tmp_path / name).float(), model.build())


def test_plain_int8_rounds_each_row_to_its_own_step(mlp, tmp_path, monkeypatch):
    as_if_large(monkeypatch, threads=3)
    dense, weight = dense_model(mlp), mlp[0].weight.detach()
    PlainInt8Weights().write(CompressedModel(dense), tmp_path)
    loaded, steps = PlainInt8Weights().load(dense, tmp_path), weight.abs().amax(1, keepdim=True) / 127
    assert loaded[0].weight.equal((weight / steps).round() * steps) and loaded[0].bias.equal(mlp[0].bias)


def test_threads_keep_the_order_and_the_callers_modes_and_leave_torch_as_it_was(monkeypatch):
    def seen(item):
        return item, torch.is_grad_enabled(), torch.get_num_threads(), threading.current_thread() is caller

    monkeypatch.setattr(parallel, "cores", lambda: 3)
    caller = threading.current_thread()
    with using_threads(2), torch.no_grad():
        assert parallel.in_threads(seen, range(9)) == [(item, False, 1, False) for item in range(9)]
        assert parallel.in_threads(seen, range(2), size_bytes=100) == [(item, False, 2, True) for item in range(2)]


def test_a_folder_has_the_hash_of_its_files_hashes(tmp_path):
    files = {"a": bytes(1 << 20), "b": b"small", "c": bytes(1 << 21)}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    listing = [(name, hashlib.sha256(data).hexdigest()) for name, data in files.items()]
    assert inputs._hash_path(tmp_path, "model") == hashlib.sha256(json.dumps(listing).encode()).hexdigest()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_weight_that_is_not_finite_is_found(dtype, value):
    layer = nn.Linear(100, 100, dtype=dtype)
    layer.weight.data[57, 3] = value
    with pytest.raises(SpecError, match="NaN or infinite"):
        dense_model(layer)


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
