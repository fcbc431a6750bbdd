"""model/ for a Hugging Face model: either from_pretrained opens it with every weight, or it has no config.json."""

import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from evoprune.pruning.export.artifacts import MODEL, PACKED
from evoprune.pruning.export.base import CompressedModel, NotExportableError
from evoprune.pruning.export.weight_files import ModelFolder, Packed, dense_bytes, is_hugging_face_folder
from evoprune.pruning.models.standalone import load_pruned
from tests import hub
from tests.exporting import assert_same_state, dense_model, loaded

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
IMAGES = {"image_size": 8, "patch_size": 4}
WORDS = {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0, "intermediate_size": 24}
# transformers renames, splits or drops some tensors of each of these when it saves them.
FAMILIES = {
    "vit": ("ImageClassification", SIZES | IMAGES | {"intermediate_size": 24}),
    "swin": ("ImageClassification", IMAGES | {"embed_dim": 6, "depths": [2], "num_heads": [2], "window_size": 2}),
    "dinov2": ("ImageClassification", SIZES | IMAGES | {"mlp_ratio": 3}),
    "gpt_neox": ("CausalLM", SIZES | WORDS),
    "mixtral": ("CausalLM", SIZES | WORDS | {"num_key_value_heads": 1, "num_local_experts": 3}),
    "llama": ("CausalLM", SIZES | WORDS | {"tie_word_embeddings": True}),
}


def auto_class(family):
    return getattr(transformers, f"AutoModelFor{FAMILIES[family][0]}")


def build(family):
    return auto_class(family).from_config(transformers.AutoConfig.for_model(family, **FAMILIES[family][1])).eval()


def inputs(family):
    return torch.randint(40, (3, 5)) if FAMILIES[family][0] == "CausalLM" else torch.randn(3, 3, 8, 8)


def reopened(family, folder):
    model, found = auto_class(family).from_pretrained(folder / "model", output_loading_info=True)
    assert not any(found.values())
    return model


def halved(dense):
    """With the negative values of every matrix pruned."""
    return CompressedModel(dense, {name: each.relu() for name, each in dense.state.items() if each.dim() > 1})


def narrowed(dense, counts, settings=None):
    """The feed-forward block of each layer keeps this many of its last neurons."""
    kept, changed, state = {}, {}, dense.state
    width = 48 if any("lambda" in name for name in state) else 24  # No other axis has this size.
    for name, tensor in state.items():
        layer = [int(part) for part in name.split(".") if part.isdigit()]
        if "mlp" in name or "intermediate" in name or "output.dense" in name:
            for axis in (axis for axis, size in enumerate(tensor.shape) if size == width):
                kept[name, axis] = torch.arange(width) >= width - counts[layer[-1]]
                changed[name] = tensor.index_select(axis, kept[name, axis].nonzero().flatten())
    assert changed
    return CompressedModel(dense, changed, settings=settings or {}, kept=kept)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_folder_has_the_keys_of_save_pretrained_and_opens_with_every_weight(family, tmp_path):
    build(family).save_pretrained(tmp_path / "dense")
    dense, pretrained = loaded(tmp_path / "dense")
    model, kind = halved(dense), pickle.loads(pickle.dumps(ModelFolder(pretrained)))
    kind.write(model, tmp_path)
    assert load_file(tmp_path / MODEL).keys() == load_file(tmp_path / "dense/model.safetensors").keys()
    assert dense_bytes(dense, tmp_path) == (tmp_path / "dense/model.safetensors").stat().st_size
    as_weights = dense_model(tmp_path / "dense", weights=tmp_path / MODEL).build()
    by_loader = load_pruned(build(family), tmp_path / MODEL)
    for opened in (reopened(family, tmp_path), kind.load(dense, tmp_path), by_loader, as_weights):
        assert_same_state(opened, model.build())


@pytest.mark.parametrize("family", ["vit", "swin", "dinov2", "gpt_neox", "llama"])
def test_widths_that_the_config_cannot_state_are_filled_up_with_zeros(family, tmp_path):
    dense, pretrained = loaded(build(family))
    model, x = narrowed(dense, [5, 9]), inputs(family)
    ModelFolder(pretrained).write(model, tmp_path)
    Packed().write(model, tmp_path)
    expected = model.build()(x).logits
    assert not torch.allclose(expected, dense.build()(x).logits)
    for opened in (reopened(family, tmp_path), load_pruned(build(family), tmp_path / PACKED)):
        torch.testing.assert_close(opened(x).logits, expected)


@pytest.mark.parametrize("family", ["vit", "gpt_neox", "llama"])
def test_widths_that_the_config_states_open_narrow(family, tmp_path):
    dense, pretrained = loaded(build(family))
    model = narrowed(dense, [5, 5], {"intermediate_size": 5})
    ModelFolder(pretrained).write(model, tmp_path)
    for opened in (reopened(family, tmp_path), load_pruned(build(family), tmp_path / MODEL)):
        assert_same_state(opened, model.build())


def with_another_head():
    model = build("vit")
    model.classifier = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 2))
    return model


class Subclass(transformers.ViTForImageClassification):
    pass


@pytest.mark.parametrize("make", [with_another_head, lambda: Subclass(build("vit").config)])
def test_a_model_that_from_pretrained_would_not_give_back_gets_a_plain_file(make, tmp_path):
    dense, pretrained = loaded(make())
    model = halved(dense)
    ModelFolder(pretrained).write(model, tmp_path)
    assert not is_hugging_face_folder(tmp_path)
    assert [each.name for each in (tmp_path / "model").iterdir()] == ["model.safetensors"]
    for opened in (ModelFolder(pretrained).load(dense, tmp_path), load_pruned(make(), tmp_path / MODEL)):
        assert_same_state(opened, model.build())


def test_a_folder_that_lacks_weights_does_not_load(tmp_path):
    dense, pretrained = loaded(build("llama"))
    ModelFolder(pretrained).write(CompressedModel(dense), tmp_path)
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(NotExportableError, match=r"layers\.2.* missing"):
        ModelFolder(pretrained).load(dense, tmp_path)
    with pytest.raises(ValueError, match="not from a GPTNeoXForCausalLM"):
        load_pruned(build("gpt_neox"), tmp_path / MODEL)


def test_the_dtype_the_tokenizer_and_the_rules_of_decoding_come_along(tmp_path):
    model = build("llama").bfloat16()
    model.generation_config.max_length = 7
    dense, pretrained = loaded(hub.saved((model, hub.tokenizer(ends=True)), tmp_path / "dense", max_shard_size="2KB"))
    ModelFolder(pretrained).write(halved(dense), tmp_path)
    opened = reopened("llama", tmp_path)
    assert (opened.dtype, opened.generation_config.max_length) == (torch.bfloat16, 7)
    assert opened.lm_head.weight is opened.get_input_embeddings().weight
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model")("good bad")["input_ids"] == [3, 4, 2]
