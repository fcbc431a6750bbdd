"""Layers under weight_norm and spectral_norm are pruned as plain ones, and their files fit the wrapped model."""

import runpy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations

from evoprune.pruning.export.base import CompressedModel
from evoprune.pruning.export.coding import Grid
from evoprune.pruning.export.weight_files import ModelFolder, Packed, is_hugging_face_folder, load_file_into
from evoprune.pruning.models.standalone import read_header
from tests.exporting import dense_model, loaded
from tests.support import quick, trained

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
WRAPPERS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "older weight_norm": nn.utils.weight_norm,
    "older spectral_norm": nn.utils.spectral_norm,
}


def wrapped(wrap):
    return nn.Sequential(wrap(nn.Linear(12, 32)), nn.ReLU(), wrap(nn.Linear(32, 4)))


@pytest.mark.parametrize("structure", ["weights", "channels"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_the_result_loads_into_the_wrapped_class(name, structure, data, tmp_path):
    build, x = partial(wrapped, WRAPPERS[name]), data[0]
    model = trained(build, *data, steps=20)
    before = model(x)
    result = quick(model, data, target="50%", search="rules", method="magnitude", structure=structure)
    assert torch.equal(model(x), before)

    load_pruned = runpy.run_path(result.save(tmp_path) / "load.py")["load_pruned"]
    opened = [load_pruned(build(), tmp_path / file) for file in ("packed.safetensors", "model/model.safetensors")]
    if structure == "weights":
        opened.append(build())
        opened[-1].load_state_dict(load_file(tmp_path / "model/model.safetensors"))
    for again in opened:
        torch.testing.assert_close(again.eval()(x), result.model(x))
        assert sum(layer.weight.count_nonzero() for layer in again[::2]) == (12 + 4) * 32 // 2
        assert again.train()(x).isfinite().all()


class TwoPaths(nn.Module):
    """Its layers are both attributes and parts of a Sequential, as in the usual code for a TCN."""

    def __init__(self, wrap):
        super().__init__()
        self.first, relu, self.last = wrapped(wrap)
        self.net = nn.Sequential(self.first, relu, self.last)

    def forward(self, x):
        return self.net(x)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("older weight_norm", {"structure": "channels"}),
        ("weight_norm", {"bits": 8, "minimize": "weights"}),
        ("spectral_norm", {"structure": "channels"}),
        ("older spectral_norm", {}),
    ],
)
def test_a_layer_with_two_paths_is_pruned(name, options, data, tmp_path):
    build, x = partial(TwoPaths, WRAPPERS[name]), data[0]
    result = quick(trained(build, *data, steps=20), data, target="50%", search="rules", method="magnitude", **options)
    load_pruned = runpy.run_path(result.save(tmp_path) / "load.py")["load_pruned"]
    for file in ("packed.safetensors", "model/model.safetensors"):
        again = load_pruned(build(), tmp_path / file).eval()
        torch.testing.assert_close(again(x), result.model(x))
        assert sum(layer.weight.count_nonzero() for layer in again.net[::2]) <= (12 + 4) * 32 // 2


@pytest.mark.parametrize("dim", [0, 1, None])
def test_slices_of_zeros_stay_zeros_and_the_weight_stays_coded(dim, tmp_path):
    dense = dense_model(parametrizations.weight_norm(nn.Linear(6, 5), dim=dim))
    weight = torch.randint(1, 8, (5, 6)) * 0.25
    weight[2] = weight[:, 3] = 0
    Packed().write(
        CompressedModel(dense, {"weight": weight}, grids={"weight": Grid(torch.full([5], 0.25), False)}), tmp_path
    )
    torch.testing.assert_close(load_file_into(dense, tmp_path / "packed.safetensors").weight, weight)
    assert len(read_header(tmp_path / "packed.safetensors")["tensors"]["parametrizations.weight.original1"]) == 4


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_folded_recurrent_layer_answers_as_the_wrapped_one(name):
    model, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    for weight in ("weight_ih_l0", "weight_hh_l0"):
        WRAPPERS[name](model, weight)
    expected = model.eval()(x)
    plain = dense_model(model).build()
    assert plain.state_dict().keys() == nn.GRU(3, 4).state_dict().keys()
    torch.testing.assert_close(plain(x), expected)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_layer_of_a_removed_block_is_stored_empty(name, tmp_path):
    dense = dense_model(wrapped(WRAPPERS[name]))
    Packed().write(CompressedModel(dense, {"0.weight": torch.empty(0, 0)}), tmp_path)
    assert not Packed().load(dense, tmp_path)[0].weight.numel()


def test_a_hugging_face_model_with_weight_norm_keeps_its_folder(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    convolutions = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [4], "num_conv_pos_embeddings": 4}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, **convolutions))
    dense, pretrained = loaded(model)
    name = "wav2vec2.encoder.pos_conv_embed.conv.weight"
    weight = dense.state[name].relu()
    ModelFolder(pretrained).write(CompressedModel(dense, {name: weight}), tmp_path)
    assert is_hugging_face_folder(tmp_path)
    torch.testing.assert_close(pretrained.open(tmp_path / "model").wav2vec2.encoder.pos_conv_embed.conv.weight, weight)
