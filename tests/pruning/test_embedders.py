"""Embedders, against sentence-transformers itself."""

import json
import runpy

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from evoprune import SpecError
from evoprune.pruning.export.onnx_session import open_session
from evoprune.pruning.models.outputs import forward
from evoprune.pruning.report.summary import summarize
from tests import encoders, hub
from tests.encoders import bert, sentences, write_lines
from tests.parts import prepare
from tests.support import quick

TEXTS = sentences(400, seed=0)


def embedder(folder, mode="mean", then=(), include_prompt=True, **options):
    modules = [Transformer(bert(folder / "bert")[0]), Pooling(16, mode, include_prompt), *then]
    model = SentenceTransformer(modules=modules, device="cpu", **options)
    model.save(str(folder / "embedder"), create_model_card=False)
    return str(folder / "embedder"), model


def vectors_of(job):
    """Of the test rows, in their order."""
    batches, model = job.workload.splits["test"].batches(16), job.workload.dense.build()
    return torch.cat([forward(model, batch.x) for batch in batches])[batches.order().argsort()].numpy()


@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_and_prompts_are_those_of_the_folder(tmp_path, include_prompt):
    modes = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
    prompts = {"query": "query : ", "document": "passage : w1 "}
    then = [Dense(96, 12), Normalize()]
    folder, model = embedder(tmp_path, modes, then, include_prompt, prompts=prompts, truncate_dim=8)
    rows = [f"{TEXTS[row]}\t{TEXTS[20 + row]}" for row in range(20)]
    path = write_lines(tmp_path / "pairs.tsv", ["Query\tPassage", *rows])
    expected = np.vstack([model.encode_query(TEXTS[:20]), model.encode_document(TEXTS[20:40])])
    np.testing.assert_allclose(vectors_of(prepare(folder, path, test=path)), expected, atol=1e-5)

    found = vectors_of(prepare(folder, TEXTS, test=TEXTS[:40]))  # Plain lines are dealt out among the prompts.
    fits = [
        np.isclose(found, model.encode(TEXTS[:40], prompt=each), atol=1e-5).all(1) for each in ("", *prompts.values())
    ]
    assert np.any(fits, 0).all() and np.any(fits, 1).all()
    found = vectors_of(prepare(folder, TEXTS, test=TEXTS[:40], prefix="w3 "))
    np.testing.assert_allclose(found, model.encode(TEXTS[:40], prompt="w3 "), atol=1e-5)


def test_the_older_layout_and_a_bare_encoder(tmp_path):
    folder, _ = bert(tmp_path / "bare", "ForMaskedLM")
    expected = SentenceTransformer(folder, device="cpu").encode(TEXTS[:20])
    np.testing.assert_allclose(vectors_of(prepare(folder, TEXTS, "cosine:1%", test=TEXTS[:20])), expected, atol=1e-5)

    folder, _ = embedder(tmp_path)
    flags = {"word_embedding_dimension": 16, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (tmp_path / "embedder/1_Pooling/config.json").write_text(json.dumps(flags))
    (tmp_path / "embedder/sentence_bert_config.json").write_text('{"max_seq_length": 5, "do_lower_case": true}')
    found = vectors_of(prepare(folder, TEXTS, test=[each.upper() for each in TEXTS[:20]]))
    np.testing.assert_allclose(found, SentenceTransformer(folder, device="cpu").encode(TEXTS[:20]), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"type": "os.system"}, "is made of Transformer, os.system"), ({"path": "../bert"}, "no folder within it")],
)
def test_a_folder_cannot_name_code_or_other_files(tmp_path, change, words):
    folder, _ = embedder(tmp_path)
    modules = json.loads((path := tmp_path / "embedder/modules.json").read_text())
    path.write_text(json.dumps([modules[0], modules[1] | change]))
    with pytest.raises(SpecError, match=words):
        prepare(folder, TEXTS)


def test_every_delivered_file_gives_vectors_in_the_old_space(tmp_path, older_exporter):
    _, model = embedder(tmp_path, then=[Dense(16, 12), Normalize()])
    options = {"runtime": "onnx", "bits": 8, "minimize": "macs", "structure": "blocks,channels"}
    result = quick(model, TEXTS, ["cosine:0.05abs", "recall@5:90pt"], **options)
    folder, new, report = result.save(tmp_path / "result"), sentences(50, seed=1), result.report
    assert report["verdict"] == "verified" and report["size"]["pruned"]["macs"] < report["size"]["dense"]["macs"]

    x = encoders.tokenizer()(new, padding=True, return_tensors="np")
    (served,) = open_session(str(folder / "model.onnx"), 1).run(None, dict(x))
    opened, dense = SentenceTransformer(str(folder / "model"), device="cpu").encode(new), model.encode(new)
    np.testing.assert_allclose(result.model.encode(new), opened, atol=1e-4)
    assert (served * opened).sum(1).min() > 0.99 and 0.92 < (served * dense).sum(1).mean() < 1
    loaded = runpy.run_path(str(folder / "load.py"))["load_pruned"](model, folder / "packed.safetensors")
    np.testing.assert_allclose(loaded.encode(new), opened, atol=1e-4)
    summary = summarize(report)
    assert "mean cosine" in summary.headline and "of the top 10 kept" in summary.headline
    assert any("on general English" in note for note in summary.notes)


def test_a_cross_encoder_comes_back_as_one_with_its_activation(tmp_path):
    folder, _ = bert(tmp_path / "bert", "ForSequenceClassification", ["score"])
    model, pairs = (
        CrossEncoder(folder, activation_fn=torch.nn.Identity()),
        [(TEXTS[n // 4], TEXTS[n]) for n in range(160)],
    )
    result = quick(model, pairs, target="1.5x", method="magnitude")
    opened = CrossEncoder(str(result.save(tmp_path / "result") / "model"))
    assert result.report["spec"]["task"] == "ranking"
    np.testing.assert_allclose(opened.predict(pairs[:8]), result.model.predict(pairs[:8]), atol=1e-5)


def test_an_image_backbone_with_a_flat_folder(tmp_path):
    classifier, processor = hub.image_classifier()
    folder = hub.saved([classifier, processor], tmp_path / "model")
    images = hub.write_pictures(tmp_path / "images", 12, seed=0, names=[""] * 3)
    job = prepare(folder, images, "cosine:0.02abs", task="embedding", test=images)
    x = job.workload.splits["test"].inputs(12)[0]
    states = transformers.AutoModel.from_pretrained(folder)(x).last_hidden_state  # Its pooler was never trained.
    np.testing.assert_allclose(vectors_of(job), states[:, 0].detach(), atol=1e-5)
    assert prepare(folder, images, "agreement:5pt").workload.task.name == "classification"
    with pytest.raises(SpecError, match="needs labels.*agreement:1pt"):
        prepare(folder, images, "accuracy:1pt")
