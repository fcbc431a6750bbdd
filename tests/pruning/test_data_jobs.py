"""The few whole jobs that show each kind of data reaching the search and the report."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import sklearn.metrics
import torch
from torch import nn

from evoprune import SpecError
from evoprune.pruning.data import arrays, shapes
from evoprune.pruning.data.text import Seq2SeqCollator
from tests import hub, models, texts
from tests.support import accuracy, blobs, quick, trained
from tests.texts import WORDS, ids, sentences, write


@torch.no_grad()
def unbroken_perplexity(state, lines):
    model, stream = models.TimeFirstLm(len(WORDS), width=24), ids(lines)
    model.load_state_dict(state)
    return math.exp(nn.functional.nll_loss(model(stream[:-1, None], None)[0], stream[1:]))


def test_running_text_is_scored_unbroken_and_held_to_each_budget(tmp_path):
    lines = [*sentences(60, seed=2), ["w1", "stranger", "w2"], [], ["w3"]]
    job = texts.plain_job(tmp_path) | {"test": write(tmp_path / "test.txt", lines), "search": "rules"}
    loose, both = (quick(**job | {"budget": each}) for each in (["accuracy:2pt"], ["accuracy:2pt", "perplexity:1%"]))
    for side, model in (("dense", texts.language_model()), ("pruned", loose.model)):
        expected = unbroken_perplexity(model.state_dict(), lines)
        assert loose.report["metrics"]["test"][side]["perplexity"] == pytest.approx(expected, rel=1e-5)
    assert loose.report["size"]["compression"] > 1.5
    held = [result.report["metrics"]["holdout"] for result in (loose, both)]
    growths = [each["pruned"]["perplexity"] / each["dense"]["perplexity"] for each in held]
    assert growths[1] <= 1.01 < growths[0]


def test_a_vocabulary_in_the_wrong_order_stops_the_job(tmp_path):
    job = texts.plain_job(tmp_path)
    write(Path(job["vocabulary"]), [[word] for word in [*WORDS[:2], *WORDS[:1:-1]]])
    with pytest.raises(SpecError, match="near chance.* order of training"):
        quick(**job)


def test_bleu_is_sacrebleus_on_sentences_decoded_one_by_one(tmp_path):
    lines, test = sentences(12, seed=2), texts.parallel_files(tmp_path, "test", 12, seed=2)
    result = quick(**texts.parallel_job(tmp_path), test=test, search="rules", method="wanda")
    metrics, references = result.report["metrics"], [" ".join(texts.translated(line)) for line in lines]
    for side, model in (("dense", texts.translator("rnnsearch", True)), ("pruned", result.model)):
        expected = sacrebleu.corpus_bleu([texts.greedy(model, line) for line in lines], [references], tokenize="none")
        assert metrics["test"][side]["bleu"] == pytest.approx(expected.score)
    assert set(metrics["test"]["dense"]) == {"bleu", "accuracy", "loss", "perplexity"}
    assert metrics["holdout"]["dense"]["bleu"] - metrics["holdout"]["pruned"]["bleu"] <= 5
    assert (result.report["spec"]["task"], result.report["verdict"]) == ("seq2seq", "verified")


def test_the_search_decodes_nothing(tmp_path, monkeypatch):
    job, decoded, counts = texts.parallel_job(tmp_path) | {"budget": None, "target": "2x"}, [], []
    translate = Seq2SeqCollator.translate
    monkeypatch.setattr(Seq2SeqCollator, "translate", lambda *arguments: decoded.append(1) or translate(*arguments))
    for generations in (0, 3):
        report = quick(**job, generations=generations, method="magnitude").report
        counts.append((len(decoded), report["search"]["evaluations"]))
        decoded.clear()
    assert counts[0][0] == counts[1][0] > 0
    assert counts[0][1] < counts[1][1]


def test_an_image_folder_is_scored_and_its_faults_stop_the_job(tmp_path):
    def tensors(count, seed):
        x, y = map(torch.tensor, hub.pictures(count, seed))
        return x.permute(0, 3, 1, 2) / 255, y

    model = trained(
        lambda: nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(216, 3)), *tensors(600, 0)
    )
    folder = hub.write_pictures(tmp_path / "images", 120, seed=1, names=["a", "b", "c"])
    zipped = shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "images")
    metrics = quick(model, zipped, target="2x", search="rules").report["metrics"]
    halves = [metrics[split]["dense"]["accuracy"] for split in ("search", "holdout")]
    assert sum(halves) / 2 == pytest.approx(accuracy(model, *tensors(120, 1)))
    with pytest.raises(SpecError, match="near chance"):
        quick(model, folder, target="2x", classes="b,c,a")
    (tmp_path / "images/b/odd.png").write_text("junk")
    with pytest.raises(SpecError, match="'b/odd.png' cannot be read"):
        quick(model, folder, target="2x")


def test_named_and_mapped_arrays_give_the_result_of_plain_ones(start, mlp, data, tmp_path, monkeypatch):
    class Halves(nn.Sequential):
        def forward(self, batch):
            x = torch.cat([batch["left"], batch["right"]], 1)
            return super().forward(x) if x.isfinite().all() else x

    def metrics(model, data):
        job = start(model, data, distill_steps=5)
        return job.workload.values(job.checkpoint(0.8).search)

    (x, y), expected = data, metrics(mlp, data)
    named = {"left": x[:, :5], "right": x[:, 5:], "labels": y}
    assert metrics(Halves(*mlp), named) == expected
    assert quick(Halves(*mlp), named, target="2x", search="rules").report["verdict"] == "measured"
    np.savez(tmp_path / "valid.npz", x=x, y=y)
    for module in (arrays, shapes):
        monkeypatch.setattr(module, "MAPPED_FROM_BYTES", 20_000)
    assert metrics(mlp, tmp_path / "valid.npz") == expected


def test_a_budget_on_the_worst_class_holds_and_each_class_is_reported(mlp, data):
    x, y = blobs(1500, seed=2)
    result = quick(mlp, data, ["Worst-class recall: 2pt", "f1:5pt"], holdout=(x, y))
    with torch.no_grad():
        dense, pruned = (
            sklearn.metrics.precision_recall_fscore_support(y, m(x).argmax(1)) for m in (mlp, result.model)
        )
    assert dense[1].min() - pruned[1].min() <= 0.02
    for name, values in zip(("precision", "recall", "f1"), pruned, strict=False):
        assert [each["pruned"][name] for each in result.report["classes"]] == pytest.approx(values)
