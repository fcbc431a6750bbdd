"""Opening Hugging Face models, and one short job for each kind of them."""

import copy
import json
import math
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import sacrebleu
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from evoprune import SpecError
from evoprune.pruning.models.pretrained.hub import download
from evoprune.pruning.models.pretrained.huggingface import HuggingFace
from evoprune.pruning.runtime.scoring import score_dense
from evoprune.pruning.spec.errors import TransientError
from tests import hub, texts
from tests.exporting import assert_same_state, dense_model, loaded
from tests.support import quick


@pytest.fixture
def classifying(tmp_path):
    folder = hub.saved(hub.classifier(), tmp_path / "model")
    return {"model": folder, "data": hub.write_table(tmp_path / "valid.csv", hub.reviews(300, seed=1))}


@pytest.fixture
def text(tmp_path):
    return texts.write(tmp_path / "valid.txt", texts.sentences(500, seed=1))


def reopened(kind, folder):
    model, found = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    return model


def test_a_classifier_is_retrained_on_unlabelled_text_and_a_stock_pipeline_opens_it(classifying, tmp_path):
    train = hub.write_table(tmp_path / "train.csv", [row[:1] for row in hub.reviews(300, seed=2)], "text")
    result = quick(**classifying, target="8x", train=train, epochs=2, search="rules")
    report = result.report
    assert (report["rounds"][0]["status"], report["rounds"][0]["used_labels"]) == ("recovered", False)
    assert report["size"]["prunable"]["nonzero"] < report["size"]["prunable"]["parameters"] / 2
    assert "classifier.weight" in {each["name"] for each in report["skipped"]}
    assert [each["name"] for each in report["classes"]] == ["Praise", "None"]
    assert (report["spec"]["text_column"], report["spec"]["label_column"]) == (["text"], "label")
    folder = result.save(tmp_path / "out") / "model"
    reopened(transformers.AutoModelForSequenceClassification, folder)
    assert transformers.pipeline("text-classification", str(folder))("w1 good w2 w3 w4 café")[0]["label"] == "Praise"


def test_a_bfloat16_language_model_scores_as_transformers_scores_it(text, tmp_path):
    model, words = hub.language_model("llama")
    folder = hub.saved((copy.deepcopy(model).bfloat16(), words), tmp_path / "llama")
    lines = texts.sentences(600, seed=2)
    test = texts.write(tmp_path / "test.txt", lines)
    result = quick(folder, text, target="50%", test=test, max_examples=4, search="rules", method="wanda")
    assert result.report["spec"]["window"] == 512  # although the model takes 131,072 positions
    again = reopened(transformers.AutoModelForCausalLM, result.save(tmp_path / "out") / "model")
    ids = words(" ".join(map(" ".join, lines)), return_tensors="pt")["input_ids"][0, : 4 * 512].view(4, 512)
    with torch.no_grad():
        assert torch.equal(again(ids).logits, result.model(ids).logits)
        perplexity = math.exp(again(ids, labels=ids).loss)
    assert result.report["metrics"]["test"]["pruned"]["perplexity"] == pytest.approx(perplexity, rel=2e-3)
    assert result.report["size"]["dense"]["bytes"] == (tmp_path / "out/model/model.safetensors").stat().st_size


def test_labels_that_equal_the_input_are_shifted_and_a_square_conv1d_is_refitted_the_right_way_round(start):
    model, words = hub.language_model()
    ids = words(" ".join(map(" ".join, texts.sentences(300, seed=1))), return_tensors="pt")["input_ids"]
    ids = ids[0, :1280].view(40, 32)
    data, include = {"input_ids": ids, "labels": ids}, "*.attn.c_proj.weight"
    refitted, plain = (start(model, data, method=method, include=include) for method in ("admm", "magnitude"))
    expected = model(ids[20:], labels=ids[20:]).loss.item()
    assert score_dense("holdout", plain.member).mean("loss") == pytest.approx(expected, rel=1e-4)
    errors = [(each.refitted(0.7)(ids).logits - model(ids).logits).square().mean() for each in (refitted, plain)]
    assert errors[0] < errors[1] / 2


def test_a_translator_is_held_to_the_bleu_of_its_own_generate(tmp_path):
    files = {
        name: texts.parallel_files(tmp_path, name, count, seed)
        for seed, (name, count) in enumerate({"data": 40, "test": 10}.items())
    }
    result = quick(hub.saved(hub.translator(), tmp_path / "model"), budget="bleu:5pt", search="rules", **files)
    again, words = (
        reopened(transformers.AutoModelForSeq2SeqLM, result.save(tmp_path / "out") / "model"),
        hub.translator()[1],
    )
    lines, said = texts.sentences(10, seed=1), []
    for line in lines:
        ids = again.generate(**words(" ".join(line), return_tensors="pt"), max_new_tokens=2 * len(line) + 12)
        said.append(words.decode(ids[0], skip_special_tokens=True))
    expected = sacrebleu.corpus_bleu(said, [[" ".join(texts.translated(line)) for line in lines]]).score
    assert result.report["metrics"]["test"]["pruned"]["bleu"] == pytest.approx(expected)
    assert expected > 30 and result.report["size"]["compression"] > 1.1


def test_images_go_through_the_models_processor_and_are_matched_by_name(tmp_path):
    data = hub.write_pictures(tmp_path / "images", 150, seed=1, names=["Red", "GREEN", "blue"])
    shutil.rmtree(tmp_path / "images/GREEN")
    result = quick(hub.saved(hub.image_classifier(), tmp_path / "model"), data, target="2x", search="rules")
    assert result.report["metrics"]["holdout"]["pruned"]["accuracy"] > 0.95
    assert [(each["name"], each["index"]) for each in result.report["classes"]] == [("red", 0), ("blue", 2)]
    folder = result.save(tmp_path / "out") / "model"
    reopened(transformers.AutoModelForImageClassification, folder)
    assert transformers.pipeline("image-classification", str(folder))(f"{data}/blue/2.PNG")[0]["label"] == "blue"


def test_padding_changes_neither_statistics_nor_scores(start):
    (model, words), (lines, labels) = hub.classifier(), zip(*hub.reviews(60, seed=1), strict=True)
    y = torch.tensor([label == "None" for label in labels]).long()
    short, long = (dict(words(list(lines), padding="max_length", max_length=n, return_tensors="pt")) for n in (16, 48))
    rows = [words(line) | {"labels": int(label)} for line, label in zip(lines, y, strict=True)]
    loader = DataLoader(rows, 7, collate_fn=transformers.DataCollatorWithPadding(words))
    first, *others = (
        start(model, data, distill_steps=20).checkpoint(0.6) for data in ((short, y), (long["input_ids"], y), loader)
    )
    for other in others:
        torch.testing.assert_close(load_file(other.path), load_file(first.path), rtol=0, atol=0)
        assert other.search.mean("loss") == first.search.mean("loss")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "its own code is never run"),
        ({"architectures": ["DistilBertForMaskedLM"]}, "vocab_projector.bias, .* would be random"),
        ({"n_layers": 3}, "layer.2.* would be random"),
        ({"hidden_dim": 48}, "have the wrong shape"),
        ({"configuration_files": ["config.1.0.0.json"]}, "sets configuration_files"),
        ({"text_config": {"_attn_implementation": "someone/kernel"}}, "sets _attn_implementation"),
        ({"attn_implementation": "someone/kernel"}, "sets attn_implementation"),
    ],
)
def test_a_folder_that_would_need_code_or_random_weights_is_refused(classifying, tmp_path, settings, problem):
    path = tmp_path / "model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    (tmp_path / "model/mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SpecError, match=problem):
        dense_model(classifying["model"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("key", ["vocab", "vocab_file", "fast_tokenizer_files"])
def test_a_tokenizers_settings_cannot_bring_in_a_file_from_outside(classifying, tmp_path, key):
    (outside := tmp_path / "tokenizer.1.0.json").write_text("[UNK]\nprivate\n")
    (tmp_path / "model/tokenizer.json").unlink()
    settings = {"tokenizer_class": "BertTokenizer", key: [str(outside)] if key.endswith("s") else str(outside)}
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps(settings))
    assert "private" not in HuggingFace.of(hub.classifier()[0], tmp_path / "model").tokenizer().get_vocab()


def test_embeddings_and_heads_are_spared():
    for model, expected in (
        (hub.classifier()[0], {"word_embeddings", "position_embeddings", "pre_classifier", "classifier"}),
        (hub.language_model("llama")[0], {"embed_tokens", "lm_head"}),
    ):
        spared = HuggingFace.of(model, None).spared(model)
        assert {name.split(".")[-2] for name in spared if model.get_parameter(name).dim() > 1} == expected


def test_model_args_choose_the_dtype_and_nothing_else(classifying):
    assert dense_model(classifying["model"], model_args={"dtype": "bfloat16"}).build().dtype == torch.bfloat16
    with pytest.raises(SpecError, match="Remove trust_remote_code"):
        dense_model(classifying["model"], model_args={"trust_remote_code": True})


def test_a_missing_extra_is_named_with_its_command(classifying, monkeypatch):
    for name in ("transformers", "timm"):
        monkeypatch.setitem(sys.modules, name, None)
    for model, extra in ((classifying["model"], "hf"), ("timm:resnet18", "vision")):
        with pytest.raises(SpecError, match=rf"pip install '.\[{extra}\]'"):
            dense_model(model)


def test_a_hub_model_is_fetched_at_its_revision_and_remembers_the_commit(tmp_path, monkeypatch):
    folder, asked = hub.saved(hub.classifier(), tmp_path / "c0ffee"), []

    def snapshot_download(name, revision, **_):
        asked.append((name, revision))
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert dense_model("hf:someone/reviews@v1").revision == "c0ffee"
    assert asked == [("someone/reviews", "v1")]


@pytest.fixture
def on_the_hub(tmp_path, monkeypatch):
    """A repository, of which a download gets the files that it asks for."""
    repository = tmp_path / "repository"

    def snapshot_download(name, revision, allow_patterns, ignore_patterns=None):
        (tmp_path / "c0ffee").mkdir(exist_ok=True)
        for file in (file for pattern in allow_patterns for file in repository.glob(pattern)):
            shutil.copy(file, tmp_path / "c0ffee")
        return tmp_path / "c0ffee"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return Path(hub.saved(hub.classifier(), repository))


def test_every_file_that_a_tokenizer_reads_is_fetched(on_the_hub):
    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = (
        table
        for each in sources
        for table in re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", each.read_text("utf-8"), re.S)
    )
    names = {name for table in tables for name in re.findall(r': "([\w.-]+)"', table)}
    for name in names:
        (on_the_hub / name).touch()
    assert "bpe.codes" in names
    assert names <= {each.name for each in download("someone/reviews", "c0ffee").iterdir()}


def test_a_live_model_from_another_cache_keeps_its_tokenizer(on_the_hub):
    model = copy.deepcopy(hub.classifier()[0])
    model.name_or_path = "someone/reviews"
    assert loaded(model)[1].tokenizer().get_vocab() == hub.classifier()[1].get_vocab()


def test_a_live_model_of_another_revision_gets_the_tokenizer_beside_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    model, words = copy.deepcopy(hub.classifier())
    model.name_or_path, repository = "someone/reviews", tmp_path / "models--someone--reviews"
    hub.saved([model, words], repository / "snapshots/older")
    hub.saved([type(model)(model.config), words], repository / "snapshots/newest")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("newest")
    assert loaded(model)[1].folder.name == "older"
    next(model.parameters()).data.add_(1)
    assert loaded(model)[1].folder.name == "newest"


@pytest.mark.parametrize("prefix", ["", "_orig_mod."])
def test_weights_may_be_what_trainer_left(tmp_path, prefix):
    model = hub.image_classifier()[0]
    model.save_pretrained(tmp_path / "model")
    (checkpoint := tmp_path / "checkpoint-10").mkdir()
    saved = load_file(tmp_path / "model/model.safetensors")
    torch.save({prefix + key: each for key, each in saved.items()}, checkpoint / "pytorch_model.bin")
    for name in ("training_args.bin", "optimizer.pt", "rng_state.pth"):
        torch.save(SimpleNamespace(), checkpoint / name)
    assert_same_state(dense_model(type(model)(model.config), weights=checkpoint).build(), model)


def answer(status):
    error = OSError(f"HTTP {status}")
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        (answer(503), TransientError),
        (answer(429), TransientError),
        (TimeoutError(), TransientError),
        (answer(404), SpecError),
        (huggingface_hub.errors.OfflineModeIsEnabled(), SpecError),
    ],
)
def test_a_hub_failure_that_may_pass_is_told_from_one_that_will_not(monkeypatch, cause, kind):
    def snapshot_download(*_, **__):
        raise FileNotFoundError("not in the cache") from cause

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    with pytest.raises(kind, match="hf:someone/reviews could not be fetched"):
        dense_model("hf:someone/reviews")
