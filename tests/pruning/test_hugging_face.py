import copy
import json
import math
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import sacrebleu
import torch
import transformers
from torch.utils.data import DataLoader

from evoprune import JobSpec, SpecError
from evoprune.pruning.evaluation import effort
from evoprune.pruning.export.load import load_pruned
from evoprune.pruning.job import check, pipeline
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.models.pretrained.huggingface import HuggingFace
from evoprune.pruning.runtime import prefixes
from tests import hub, texts
from tests.support import quick


@pytest.fixture
def classifying(tmp_path):
    folder = hub.saved(hub.classifier(), tmp_path / "model")
    return {"model": folder, "data": hub.write_table(tmp_path / "valid.csv", hub.reviews(300, seed=1))}


@pytest.fixture
def modelling(tmp_path):
    folder = hub.saved(hub.language_model(), tmp_path / "model", max_shard_size="20KB")
    return {"model": folder, "data": texts.write(tmp_path / "valid.txt", texts.sentences(500, seed=1)), "window": 32}


def reopened(kind, folder):
    model, found = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    return model


def test_a_folder_and_a_csv_give_a_folder_that_a_stock_pipeline_opens_in_silence(classifying, tmp_path):
    result = quick(**classifying, distill_steps=5)
    report, out = result.report, result.save(tmp_path / "out")
    assert report["size"]["prunable"]["nonzero"] < report["size"]["prunable"]["parameters"] / 2
    assert {each["name"] for each in report["skipped"]} >= {
        "classifier.weight",
        "pre_classifier.weight",
        "distilbert.embeddings.word_embeddings.weight",
    }
    assert [each["name"] for each in report["classes"]] == ["Praise", "None"]
    assert (report["spec"]["text_column"], report["spec"]["label_column"]) == (["text"], "label")
    script = "import sys, transformers; transformers.logging.disable_progress_bar(); "
    script += "print(transformers.pipeline('text-classification', sys.argv[1])('w1 good w2 w3 w4 café')[0]['label'])"
    done = subprocess.run([sys.executable, "-c", script, out / "model"], capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == ("Praise", "")


@pytest.mark.parametrize(("family", "dtype"), [("gpt2", torch.float32), ("llama", torch.bfloat16)])
def test_a_language_model_scores_as_transformers_scores_it_and_reopens_alike(modelling, tmp_path, family, dtype):
    model, words = hub.language_model(family)
    modelling["model"] = hub.saved((copy.deepcopy(model).to(dtype), words), tmp_path / family, max_shard_size="20KB")
    lines = texts.sentences(200, seed=2)
    result = quick(**modelling, target="50%", test=texts.write(tmp_path / "test.txt", lines), max_examples=12)
    again = reopened(transformers.AutoModelForCausalLM, result.save(tmp_path / "out") / "model")
    ids = words(" ".join(map(" ".join, lines)), return_tensors="pt")["input_ids"][0, : 12 * 32].view(12, 32)
    with torch.no_grad():
        assert torch.equal(again(ids).logits, result.model(ids).logits)
        perplexity = math.exp(again(ids, labels=ids).loss)
    assert result.report["metrics"]["test"]["pruned"]["perplexity"] == pytest.approx(perplexity, rel=2e-3)
    assert again.dtype == dtype and (again.lm_head.weight is again.get_input_embeddings().weight) == (family == "gpt2")
    assert all("lm_head" not in group["name"] and "embed" not in group["name"] for group in result.report["groups"])
    assert result.report["size"]["dense"]["bytes"] == (tmp_path / "out/model/model.safetensors").stat().st_size
    load_pruned(copy.deepcopy(model), tmp_path / "out/model/model.safetensors")


def test_a_square_conv1d_is_refitted_the_right_way_round(modelling):
    options = modelling | {"target": "70%", "include": "*.attn.c_proj.weight", "search": "rules"}
    refitted, plain = (
        quick(**options, method=method).report["frontier"][0]["divergence"] for method in ("admm", "magnitude")
    )
    assert refitted < plain / 2


def test_the_default_window_is_capped(modelling, tmp_path):
    spec = JobSpec(
        model=hub.saved(hub.language_model("llama"), tmp_path / "llama"), data=modelling["data"], target="2x"
    )
    assert check.check_job(Inputs(spec), gpu=False).settled["window"] == 512


def test_a_translator_is_held_to_the_bleu_of_its_own_generate(tmp_path):
    files = {
        name: texts.parallel_files(tmp_path, name, count, seed)
        for seed, (name, count) in enumerate({"data": 120, "test": 20}.items())
    }
    result = quick(hub.saved(hub.translator(), tmp_path / "model"), budget="bleu:5pt", search="rules", **files)
    again, words = (
        reopened(transformers.AutoModelForSeq2SeqLM, result.save(tmp_path / "out") / "model"),
        hub.translator()[1],
    )
    lines, said = texts.sentences(20, seed=1), []
    for line in lines:
        ids = again.generate(**words(" ".join(line), return_tensors="pt"), max_new_tokens=2 * len(line) + 12)
        said.append(words.decode(ids[0], skip_special_tokens=True))
    expected = sacrebleu.corpus_bleu(said, [[" ".join(texts.translated(line)) for line in lines]]).score
    assert result.report["metrics"]["test"]["pruned"]["bleu"] == pytest.approx(expected)
    assert expected > 30 and result.report["size"]["compression"] > 1.1


def test_images_go_through_the_models_processor_and_are_matched_by_name(tmp_path):
    data = hub.write_pictures(tmp_path / "images", 150, seed=1, names=["Red", "GREEN", "blue"])
    shutil.rmtree(tmp_path / "images/GREEN")
    result = quick(hub.saved(hub.image_classifier(), tmp_path / "model"), data, target="2x")
    assert result.report["metrics"]["holdout"]["pruned"]["accuracy"] > 0.95
    assert [(each["name"], each["index"]) for each in result.report["classes"]] == [("red", 0), ("blue", 2)]
    folder = result.save(tmp_path / "out") / "model"
    reopened(transformers.AutoModelForImageClassification, folder)
    assert transformers.pipeline("image-classification", str(folder))(f"{data}/blue/2.PNG")[0]["label"] == "blue"


def test_padding_changes_neither_statistics_nor_scores():
    (model, words), (lines, labels) = hub.classifier(), zip(*hub.reviews(200, seed=1), strict=True)
    y = torch.tensor([label == "None" for label in labels]).long()
    short, long = (dict(words(list(lines), padding="max_length", max_length=n, return_tensors="pt")) for n in (16, 128))
    rows = [words(line) | {"labels": int(label)} for line, label in zip(lines, y, strict=True)]
    loader = DataLoader(rows, 7, collate_fn=transformers.DataCollatorWithPadding(words))
    first, *others = (quick(model, data, target="3x") for data in ((short, y), (long["input_ids"], y), loader))
    for other in others:
        torch.testing.assert_close(other.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
        assert other.report["metrics"] == first.report["metrics"]


def test_perplexity_does_not_depend_on_the_batch_size(modelling, monkeypatch):
    plan, values = check.plan_effort, []
    for size in (1, 7):
        monkeypatch.setattr(check, "plan_effort", lambda *given, size=size: replace(plan(*given), batch_size=size))
        values.append(
            quick(**modelling, target="2x", search="rules").report["metrics"]["holdout"]["dense"]["perplexity"]
        )
    assert values[0] == pytest.approx(values[1], rel=1e-5)


def test_reused_activations_change_no_result(modelling, monkeypatch):
    calls, kind = [], type(hub.language_model()[0].transformer.h[0])
    run = kind.forward

    def untimed(measure):
        """Latency is measured in as many passes as fit into a fixed time, so those are not counted."""

        def measure_and_forget(*arguments):
            before, latency = len(calls), measure(*arguments)
            del calls[before:]
            return latency

        return measure_and_forget

    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: calls.append(1) or run(*args, **kwargs))
    monkeypatch.setattr(pipeline, "measure_latency", untimed(pipeline.measure_latency))
    first, reusing = quick(**modelling, target="3x", generations=10), len(calls)
    monkeypatch.setattr(prefixes, "_CAPACITY_BYTES", 0)
    second = quick(**modelling, target="3x", generations=10)
    assert reusing < len(calls) - reusing
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


def test_the_plan_for_large_models_holds_the_budget_with_few_rungs(modelling, monkeypatch):
    monkeypatch.setattr(effort, "_LARGE_FROM_MACS", 0)
    report = quick(**modelling, budget="perplexity:5%", distill_steps=10).report
    holdout = report["metrics"]["holdout"]
    assert holdout["pruned"]["perplexity"] <= 1.05 * holdout["dense"]["perplexity"]
    assert report["size"]["compression"] > 1.5 and len(report["frontier"]) <= 7


def test_a_classifier_is_retrained_on_an_unlabelled_table(classifying, tmp_path):
    train = hub.write_table(tmp_path / "train.csv", [row[:1] for row in hub.reviews(300, seed=2)], "text")
    report = quick(**classifying, target="8x", train=train, epochs=2).report
    assert (report["rounds"][0]["status"], report["rounds"][0]["used_labels"]) == ("recovered", False)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "its own code is never run"),
        ({"architectures": ["DistilBertForMaskedLM"]}, "is a DistilBertForMaskedLM"),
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
        quick(**classifying)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("key", ["vocab", "vocab_file", "fast_tokenizer_files"])
def test_a_tokenizers_settings_cannot_bring_in_a_file_from_outside(classifying, tmp_path, key):
    (outside := tmp_path / "tokenizer.1.0.json").write_text("[UNK]\nprivate\n")
    (tmp_path / "model/tokenizer.json").unlink()
    settings = {"tokenizer_class": "BertTokenizer", key: [str(outside)] if key.endswith("s") else str(outside)}
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps(settings))
    assert "private" not in HuggingFace.of(hub.classifier()[0], tmp_path / "model").tokenizer().get_vocab()


def test_labels_that_equal_the_input_are_shifted_as_transformers_does():
    model, words = hub.language_model()
    ids = words(" ".join(map(" ".join, texts.sentences(300, seed=1))), return_tensors="pt")["input_ids"][0, :1280].view(
        40, 32
    )
    report = quick(model, {"input_ids": ids, "labels": ids}, target="2x", search="rules").report
    assert report["metrics"]["holdout"]["dense"]["loss"] == pytest.approx(
        model(ids[20:], labels=ids[20:]).loss.item(), rel=1e-4
    )


def test_a_missing_extra_is_named_with_its_command(classifying, monkeypatch):
    for name in ("transformers", "timm"):
        monkeypatch.setitem(sys.modules, name, None)
    for model, extra in ((classifying["model"], "hf"), ("timm:resnet18", "vision")):
        with pytest.raises(SpecError, match=rf"pip install '.\[{extra}\]'"):
            quick(model, classifying["data"])
