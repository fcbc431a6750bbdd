"""Each task's metrics against the field's own library."""

import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from seqeval.metrics import f1_score as entity_f1
from seqeval.metrics.sequence_labeling import get_entities
from sklearn import metrics
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torchmetrics.functional.text import squad

from evoprune.pruning.spec.metrics import metric_named
from evoprune.pruning.tasks.answering import answer_scores
from evoprune.pruning.tasks.any_outputs import neighbours_kept
from evoprune.pruning.tasks.budgets import Loss
from evoprune.pruning.tasks.ranking import against_dense, against_labels
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.tasks.tagging import entities
from tests import encoders
from tests.encoders import TAGS, bert, scores_of, sentences, write_lines

QUICK = {"method": "magnitude"}


def by_squad(said, accepted):
    """Exact match and F1, for lists of answers and of the lists that are accepted."""
    predictions = [{"id": str(row), "prediction_text": text} for row, text in enumerate(said)]
    targets = [{"id": str(row), "answers": {"text": texts}} for row, texts in enumerate(accepted)]
    found = squad(predictions, targets)
    return pytest.approx((float(found["exact_match"]) / 100, float(found["f1"]) / 100), abs=1e-6)


@given(st.lists(st.sampled_from(["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in "XY")]), max_size=9))
def test_entities_are_those_of_seqeval(tags):
    assert entities(tags) == set(get_entities(tags))


@given(*[st.lists(st.sampled_from(["The", "a", "cat", "Cat,", "sat", "-", "an-a", "é"]), max_size=4).map(" ".join)] * 2)
def test_answers_are_scored_as_in_squad(said, meant):
    assert answer_scores(said, [meant]) == by_squad([said], [[meant]])


@given(st.lists(st.integers(0, 3), min_size=2, max_size=12), st.integers(1, 12), st.integers(0, 99))
def test_ndcg_is_that_of_scikit_learn(relevance, depth, seed):
    scores = np.random.default_rng(seed).normal(size=len(relevance))
    found = against_labels(scores, np.array(relevance, float), [f"ndcg@{depth}"])[f"ndcg@{depth}"]
    assert found == pytest.approx(metrics.ndcg_score([relevance], [scores], k=depth))


def test_a_model_that_ties_everything_gains_nothing_from_the_files_order():
    tied, first_is_best = np.zeros(4), np.array([3.0, 0, 0, 0])
    assert against_labels(tied, first_is_best, ["mrr@10"])["mrr@10"] == 1 / 4
    assert against_dense(tied, first_is_best, [])["agreement"] == 0


@pytest.mark.parametrize("similarity", ["cosine", "euclidean", "manhattan"])
def test_new_queries_search_the_dense_vectors(similarity):
    dense, noise = np.random.default_rng(0).normal(size=(2, 80, 6))
    index, new = NearestNeighbors(metric=similarity).fit(dense), dense + 0.3 * noise
    true, found = index.kneighbors(n_neighbors=5)[1], index.kneighbors(new, 6)[1]
    expected = [len({*true[row]} & {*found[row][found[row] != row][:5]}) / 5 for row in range(80)]
    assert neighbours_kept(new, dense, 5, similarity) == pytest.approx(expected)
    # A rotation keeps every neighbour among the new vectors, and still breaks an existing index.
    assert neighbours_kept(dense[:, ::-1].copy(), dense, 5, similarity).mean() < 0.4


def test_the_bound_on_a_skewed_distance_holds_its_confidence():
    losses, ones = np.random.default_rng(0).lognormal(0, 1.5, (600, 200)), np.ones(200)
    dense, kl = Scores({"kl": 0 * ones}, ones), metric_named("kl")
    bounds = [Loss.between(kl, dense, Scores({"kl": each}, ones)).upper(0.9) for each in losses]
    assert np.mean(np.less(bounds, np.exp(1.5**2 / 2))) < 0.1  # Student's t alone misses over a fifth.


def test_a_classifiers_comparisons(start, mlp, data):
    x, budgets = data[0][:300], ["agreement:5pt", "kl:0.1abs", "cosine:0.1abs", "output-error:20%"]
    started = start(mlp, data[0][300:], budgets, test=x, **QUICK)
    found, pruned = scores_of(started, 0.4)
    before, after = mlp(x), pruned(x)
    assert found["agreement"] == pytest.approx(metrics.accuracy_score(before.argmax(1), after.argmax(1)))
    kl = nn.functional.kl_div(after.log_softmax(1), before.log_softmax(1), reduction="batchmean", log_target=True)
    assert found["kl"] == pytest.approx(float(kl), rel=1e-4)
    assert found["cosine"] == pytest.approx(float(torch.cosine_similarity(before, after).mean()))
    error = (after - before).square().mean().sqrt() / before.var(0).mean().sqrt()
    assert found["output-error"] == pytest.approx(float(error), rel=0.1)  # The deviation is the search data's.
    assert scores_of(started)[0] == {"agreement": 1, "kl": 0, "cosine": 1, "output-error": 0}


def tags_of(model, words):
    encoded = encoders.tokenizer()(words, is_split_into_words=True, return_tensors="pt")
    best = model(**encoded).logits[0].argmax(1)
    return [TAGS[best[encoded.word_to_tokens(word).start]] for word in range(len(words))]


def test_a_taggers_f1_is_by_words_as_in_seqeval(start, tmp_path):
    folder, model = bert(tmp_path / "model", "ForTokenClassification", TAGS)
    words, chance = [line.split() for line in sentences(60, seed=0)], random.Random(0)
    dense = [tags_of(model, each) for each in words]
    gold = [[tag if chance.random() < 0.8 else chance.choice(TAGS) for tag in tags] for tags in dense]
    lines = [json.dumps({"tokens": own, "ner_tags": tags}) for own, tags in zip(words, gold, strict=True)]
    path = write_lines(tmp_path / "tagged.jsonl", lines)
    started = start(folder, path, ["f1:5pt", "entity-agreement:5pt"], test=path, **QUICK)
    found, pruned = scores_of(started, 0.5)
    predicted = [tags_of(pruned, each) for each in words]
    assert started.job.spec.budget[0] == "entity-f1:5pt"
    assert found["entity-f1"] == pytest.approx(entity_f1(gold, predicted))
    assert found["entity-agreement"] == pytest.approx(entity_f1(dense, predicted)) and found["entity-agreement"] < 1
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(np.hstack(gold), np.hstack(predicted)))


def answer_of(model, question, passage):
    """By trying every span of every window."""
    options = {"truncation": "only_second", "max_length": 24, "stride": 8, "return_overflowing_tokens": True}
    spans = []
    for window in encoders.tokenizer()(question, passage, **options).encodings:
        scores = model(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
        start, end = scores.start_logits[0].tolist(), scores.end_logits[0].tolist()
        inside = [place for place, side in enumerate(window.sequence_ids) if side == 1]
        spans += [
            (start[i] + end[j], window.offsets[i][0], window.offsets[j][1]) for i in inside for j in inside if i <= j
        ]
    return passage[slice(*max(spans)[1:])]


def test_answers_come_from_the_best_span_of_any_window(start, tmp_path):
    folder, model = bert(tmp_path / "model", "ForQuestionAnswering")
    passages, questions = sentences(12, 0, 10, 30), sentences(2, 1, 3, 3)
    cases = [(question, passage, answer_of(model, question, passage)) for passage in passages for question in questions]
    gold = {(question, passage): [f"{answer} w1", "w2"] for question, passage, answer in cases}
    paragraphs = [
        {"context": p, "qas": [{"question": q, "answers": [{"text": text} for text in gold[q, p]]} for q in questions]}
        for p in passages
    ]
    path = write_lines(tmp_path / "dev.json", [json.dumps({"data": [{"paragraphs": paragraphs}]}, indent=1)])
    started = start(folder, path, ["f1:5pt", "agreement:5pt"], test=path, window=24, **QUICK)
    found, pruned = scores_of(started, 0.5)
    said = [answer_of(pruned, question, passage) for question, passage, _ in cases]
    assert (found["exact-match"], found["answer-f1"]) == by_squad(said, gold.values())
    assert found["agreement"] == pytest.approx(np.mean([own == case[2] for own, case in zip(said, cases, strict=True)]))
    assert [each.metric for each in started.workload.budgets] == ["answer-f1", "agreement"]  # end_logits has no limit.
    assert not {*started.workload.splits["search"].groups} & {*started.workload.splits["holdout"].groups}


def test_a_rerankers_scores_are_by_query(start, tmp_path):
    folder, model = bert(tmp_path / "model", "ForSequenceClassification", ["score"])
    queries, passages = sentences(30, 0, 2, 3), np.reshape(sentences(120, 1), (30, 4))
    relevance = np.eye(4, dtype=int)[np.random.default_rng(0).integers(4, size=30)]
    rows = [f"{queries[q]}\t{passages[q, p]}\t{relevance[q, p]}" for p in range(4) for q in range(30)]
    path = write_lines(tmp_path / "pairs.tsv", ["query\tpassage\trelevance", *rows])
    started = start(folder, path, ["ndcg@2:5pt", "recall@2:5pt"], test=path, **QUICK)
    found, pruned = scores_of(started, 0.5)
    x = encoders.tokenizer()(
        np.repeat(queries, 4).tolist(), passages.ravel().tolist(), padding=True, return_tensors="pt"
    )
    before, after = (each(**x).logits.view(30, 4) for each in (model, pruned))
    assert found["ndcg@2"] == pytest.approx(metrics.ndcg_score(relevance, after, k=2))
    assert found["mrr@10"] == pytest.approx(metrics.label_ranking_average_precision_score(relevance, after))
    assert found["agreement"] == pytest.approx(float((before.argmax(1) == after.argmax(1)).double().mean()))
    kept = [len({*a.tolist()} & {*b.tolist()}) / 2 for a, b in zip(before.topk(2)[1], after.topk(2)[1], strict=True)]
    assert found["recall@2"] == pytest.approx(np.mean(kept))
    groups = {name: each.groups for name, each in started.workload.splits.items()}
    assert not {*groups["holdout"]} & {*groups["search"], *groups["calibration"]}
    assert all(groups["holdout"].count(each) == 4 for each in groups["holdout"])


def test_multi_label_f1_is_that_of_scikit_learn(start, mlp, data):
    x = data[0][:400]
    y = ((mlp(x) > 0) ^ (torch.rand(400, 4) < 0.1)).long()
    found, pruned = scores_of(start(mlp, (x, y), ["micro-f1:5pt", "agreement:5pt"], test=(x, y), **QUICK), 0.5)
    predicted = pruned(x) > 0
    for average in ("micro", "macro"):
        assert found[f"{average}-f1"] == pytest.approx(metrics.f1_score(y, predicted, average=average))
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(y, predicted))
    assert found["agreement"] == pytest.approx(metrics.accuracy_score(mlp(x) > 0, predicted))
    assert found["loss"] == pytest.approx(float(nn.functional.binary_cross_entropy_with_logits(pruned(x), y.float())))


def test_mean_iou_is_over_the_labelled_pixels_of_all_masks(start, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 3, 1, bias=False)).eval()
    pixels = torch.randint(256, (20, 3, 8, 8), dtype=torch.uint8)

    def masks_of(model):
        return nn.functional.interpolate(model((pixels / 255 - 0.5) / 0.1), (8, 8), mode="bilinear").argmax(1)

    gold = masks_of(model).masked_fill(torch.rand(20, 8, 8) < 0.1, 255)
    for name, arrays, ending in (("Images", pixels.permute(0, 2, 3, 1), ""), ("masks", gold.byte(), "_mask")):
        (tmp_path / "set" / name).mkdir(parents=True)
        for index, array in enumerate(arrays):
            Image.fromarray(array.numpy()).save(tmp_path / "set" / name / f"{index}{ending}.png")
    folder = str(tmp_path / "set")
    started = start(model, folder, ["miou:5pt", "mask-agreement:5pt"], test=folder, mean=0.5, std=0.1, **QUICK)
    found, pruned = scores_of(started, 0.5)
    y, predicted = gold[gold != 255], masks_of(pruned)[gold != 255]
    assert found["miou"] == pytest.approx(metrics.jaccard_score(y, predicted, average="macro"))
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(y, predicted))
    assert found["miou"] < 1 and found["mask-agreement"] < found["agreement"] < 1
