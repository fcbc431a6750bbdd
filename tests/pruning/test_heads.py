"""Removing neurons and heads from Hugging Face models."""

import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from evoprune import SpecError
from tests import hub
from tests.narrowing import parameters, trace
from tests.support import quick

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.2}
WORDS = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
FAMILIES = {
    "bert": lambda: transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES, **WORDS, num_labels=8)),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(**SIZES, image_size=8, patch_size=4, num_labels=8)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_inner=64, initializer_range=0.2, **WORDS)
    ),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **WORDS, num_key_value_heads=2)),
    "qwen3": lambda: transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(**SIZES, **WORDS, num_key_value_heads=2, head_dim=8, attn_implementation="eager")
    ),
}
RELOAD = """
import runpy, sys, torch, transformers
from safetensors.torch import load_file, save_file
sys.modules["evoprune"] = None
outputs = {}
for name in sys.argv[1:]:
    config = transformers.AutoConfig.from_pretrained(f"{name}/model")
    model = getattr(transformers, config.architectures[0])(config)
    model = runpy.run_path(f"{name}/load.py")["load_pruned"](model, f"{name}/packed.safetensors").eval()
    x = load_file("x.safetensors")[name]
    outputs[name] = model(x).logits.detach()
    if model.can_generate():
        said = [model.generate(x[:1], max_new_tokens=4, do_sample=False, use_cache=each) for each in (True, False)]
        assert said[0].equal(said[1])
save_file(outputs, "outputs.safetensors")
"""


def inputs_for(family, rows):
    return torch.randn(rows, 3, 8, 8) if family == "vit" else torch.randint(1, 50, (rows, 10))


def cut(family, build=None, **options):
    """The model's own answers are the labels."""
    model, x = (build or FAMILIES[family])().eval(), inputs_for(family, 80)
    with torch.no_grad():
        y = model(x).logits.argmax(-1)
    return quick(model, (x, y), structure="channels", **{"target": "50%", "search": "rules"} | options), x, y


@pytest.mark.parametrize("family", FAMILIES)
def test_without_some_heads_and_neurons_a_model_answers_as_with_them_masked(family):
    x = inputs_for(family, 6)
    traced = trace(FAMILIES[family](), x)
    sets = [(each.heads, each.units) for each in traced.sets if "pooler" not in each.name and not each.queries]
    assert sets[-4:] == [(True, 2 if family in ("llama", "qwen3") else 4), (False, 64)] * 2
    assert not traced.warnings
    sliced, masked = traced.sliced_and_masked()
    assert parameters(sliced) < parameters(masked)
    torch.testing.assert_close(sliced(x).logits, masked(x).logits, rtol=1e-4, atol=1e-4)
    if sliced.can_generate():
        said = [each.generate(x[:1], max_new_tokens=4, do_sample=False) for each in (sliced, masked)]
        assert said[0].equal(said[1])
    sliced.train().requires_grad_()(x).logits.sum().backward()
    assert all(each.grad is not None for each in sliced.parameters())


def test_a_fresh_process_without_evoprune_loads_the_result_and_from_pretrained_opens_it(tmp_path):
    inputs, expected = {}, {}
    for family in ("vit", "gpt2", "llama"):
        result, inputs[family], _ = cut(family, distill_steps=3)
        result.save(tmp_path / family)
        report, heads = result.report, 2 if family == "llama" else 4
        expected[family] = result.model(inputs[family]).logits
        groups = [
            (each["unit"], each["size"], each["rate"])
            for each in report["groups"]
            if "pooler" not in each["name"] and "#" not in each["name"]
        ]
        assert [each[:2] for each in groups[-4:]] == [("heads", heads), ("channels", 64)] * 2, family
        assert any(rate > 0 for *_, rate in groups[-4:])
        assert report["frontier"][0]["search"] == pytest.approx(report["metrics"]["search"]["pruned"], rel=1e-4)
        assert any("zeros for the removed units" in note for note in report["notes"])
        padded, found = type(result.model).from_pretrained(tmp_path / family / "model", output_loading_info=True)
        assert not any(found.values()) and report["transformers_class"] == type(padded).__name__
        torch.testing.assert_close(padded(inputs[family]).logits, expected[family], rtol=1e-4, atol=1e-4)
    save_file(inputs, tmp_path / "x.safetensors")
    subprocess.run([sys.executable, "-I", "-c", RELOAD, *inputs], cwd=tmp_path, check=True)
    torch.testing.assert_close(load_file(tmp_path / "outputs.safetensors"), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", ["intermediate_size"]),
        ("gpt2", ["n_inner"]),
        ("llama", ["intermediate_size", "num_attention_heads"]),
    ],
)
def test_uniform_widths_open_with_from_pretrained(family, settings, tmp_path):
    # GPT-2's own config leaves n_inner at None.
    plain = partial(transformers.GPT2LMHeadModel, transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, **WORDS))
    result, x, _ = cut(family, plain if family == "gpt2" else None, uniform_widths=True, bounds=[0.4, 0.9])
    assert sorted(each["name"] for each in result.report["groups"]) == settings
    model, found = type(result.model).from_pretrained(result.save(tmp_path) / "model", output_loading_info=True)
    assert not any(found.values())
    assert sum(each.numel() for each in model.parameters()) < result.report["size"]["dense"]["parameters"]
    torch.testing.assert_close(model(x).logits, result.model(x).logits, rtol=1e-4, atol=1e-4)


def test_uniform_widths_that_cannot_be_had_are_refused_before_the_search(mlp, data):
    with pytest.raises(SpecError, match="applies to a Hugging Face model"):
        trace(mlp, data[0], uniform_widths=True)
    with pytest.raises(SpecError, match="config cannot state"):
        trace(FAMILIES["bert"](), inputs_for("bert", 4), uniform_widths=True, include="*.attention.*")


def test_a_classifier_with_its_table_keeps_its_budget_and_its_pipeline(tmp_path, older_exporter):
    table = hub.write_table(tmp_path / "valid.csv", hub.reviews(300, seed=1))
    folder = hub.saved(hub.classifier(), tmp_path / "model")
    result = quick(folder, table, structure="channels", uniform_widths=True, search="rules", export="onnx")
    classify = transformers.pipeline("text-classification", str(result.save(tmp_path / "out") / "model"))
    assert classify.model.config.hidden_dim < 32
    assert [classify(f"w1 {word} w2")[0]["label"] for word in ("good", "bad")] == ["Praise", "None"]
    pruned = result.report["metrics"]["holdout"]["pruned"]
    assert result.report["onnx"]["pruned"]["metrics"]["holdout"] == pytest.approx(pruned, abs=1e-4)
