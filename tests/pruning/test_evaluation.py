"""Scoring candidates: the divergence, the caches, and what a score must not depend on."""

import pytest
import torch
from torch import nn

from evoprune.pruning.compression.sparsity import rules
from evoprune.pruning.compression.sparsity.admm import Admm
from evoprune.pruning.compression.sparsity.layers import LayerPruner
from evoprune.pruning.compression.sparsity.methods import IllConditionedError
from evoprune.pruning.runtime import prefixes
from evoprune.pruning.runtime.memory import Cache
from evoprune.pruning.runtime.scoring import score_dense
from evoprune.pruning.search.evaluator import LOG_DIVERGENCE, DivergenceAtCost
from evoprune.pruning.tasks import divergences
from evoprune.pruning.tasks.divergences import KlDivergence
from tests import hub, models, texts
from tests.parts import prepare, with_plan
from tests.support import blobs, chains


@pytest.fixture
def cnn(start):
    return start(models.cnn().train(), blobs(300, seed=0, shape=(1, 8, 8)))


@pytest.fixture
def transformer(tmp_path):
    """The arguments of a job on a GPT-2."""
    text = texts.write(tmp_path / "valid.txt", texts.sentences(200, seed=1))
    return {"model": hub.saved(hub.language_model(), tmp_path / "model"), "data": text, "window": 32}


def test_a_score_does_not_depend_on_what_was_scored_before(cnn):
    a, b = cnn.compression.recipe((40, 200, 512)), cnn.compression.recipe((72, 30, 100))
    first, other, again = (scores.mean("loss") for scores in cnn.evaluator.scores([a, b, a]))
    assert first == again != other


def test_a_rate_of_zero_changes_no_bit(cnn):
    cnn.evaluator.scores([cnn.recipe(0.95), cnn.recipe(0)])
    torch.testing.assert_close(dict(cnn.member.student.model.state_dict()), cnn.workload.dense.state, rtol=0, atol=0)


def test_a_candidate_is_scored_once_and_each_member_keeps_its_best(cnn):
    mild, harsh = cnn.recipe(0.3), cnn.recipe(0.9)
    low, high, again = cnn.evaluator.fitness([mild, harsh, mild], LOG_DIVERGENCE)
    assert (low == again < high, cnn.evaluator.evaluations) == (True, 2)
    for recipes in ([mild, harsh], [harsh, harsh]):
        cnn.evaluator.fitness(recipes, LOG_DIVERGENCE, as_members=True)
    assert cnn.pool.results.rows()[:2] == [[low, *mild.rates], [high, *harsh.rates]]
    (corrected,) = cnn.evaluator.fitness([mild], DivergenceAtCost(mild.cost / torch.e, slope=2))
    assert corrected == pytest.approx(low + 2)


def test_the_divergence_is_kullback_leiblers_even_with_classes_ruled_out():
    divergence, dense, outputs = KlDivergence(5), torch.randn(50, 5), torch.randn(50, 5)
    expected = nn.functional.kl_div(outputs[:, 1:].log_softmax(1), dense[:, 1:].softmax(1), reduction="none")
    dense[:, 0] = outputs[:, 0] = -torch.inf
    torch.testing.assert_close(divergence.per_row(outputs, divergence.target(dense), None), expected.sum(1))
    assert not divergence.per_row(dense, divergence.target(dense), None).any()


def test_the_divergence_is_the_same_in_pieces(monkeypatch):
    divergence, (dense, outputs) = KlDivergence(7), torch.randn(2, 3, 5, 7)
    dense[0, 0] = outputs[0, 0] = -torch.inf
    whole = divergence.per_row(outputs, divergence.target(dense), None)
    monkeypatch.setattr(divergences, "_PIECE_NUMBERS", 2 * 3 * 7)
    assert (whole > 0).all()
    torch.testing.assert_close(divergence.per_row(outputs, divergence.target(dense), None), whole)


@pytest.mark.parametrize("rule", ["lamp", "global"])
def test_rules_from_a_sample_of_the_weights_are_near_those_from_all(start, monkeypatch, rule):
    model = nn.Sequential(nn.Linear(12, 3000), nn.Linear(3000, 40), nn.Linear(40, 4))
    model[1].weight.data[::2] = 0
    job = start(model, blobs(100, seed=0), method="magnitude")
    exact = job.space.rule_at(job.compression.rules(job.source)[rule], job.space.high, 60_000)
    monkeypatch.setattr(rules, "_SAMPLED_FROM", 20_000)
    monkeypatch.setattr(rules, "_SAMPLE", 10_000)
    job.source.facts.clear()
    sampled = job.space.rule_at(job.compression.rules(job.source)[rule], job.space.high, 60_000)
    assert sampled == pytest.approx(exact, abs=0.05)
    assert (sampled != exact).any()


def test_the_global_rule_is_one_threshold(start, mlp, data):
    job = start(mlp, data, method="magnitude")
    recipe = job.space.recipe_at(
        job.space.rule_at(job.compression.rules(job.source)["global"], job.space.high, 500), 500
    )
    sizes = [layer.weight.abs().flatten() for layer in mlp[::2]]
    threshold = torch.cat(sizes).topk(500).values[-1]
    assert recipe.options == pytest.approx([int((each >= threshold).sum()) for each in sizes], abs=2)


def test_a_cache_keeps_the_latest_values_within_its_bytes():
    cache, computed = Cache(1000), []

    def get(key, numbers=100):
        return cache.get(key, lambda: computed.append(key) or {"nested": [torch.zeros(numbers)]})

    for key in "abacab":  # There is room for two.
        get(key)
    assert len(get("too large", 1000)["nested"][0]) == 1000
    get("a")
    assert computed == [*"abcb", "too large"]


def test_a_layer_is_the_same_from_the_cache_from_another_device_and_afresh(cnn, monkeypatch):
    pruner = LayerPruner(cnn.source, cnn.compression.weights[1], 1, None)
    first = pruner.for_search(200)
    cnn.source.tensor_cache.clear()
    assert pruner.for_search(200).equal(first) and first.count_nonzero() == 200
    pruner.share(200)
    monkeypatch.delattr(LayerPruner, "prune")
    assert pruner.for_search(200).equal(first)
    cnn.source.tensor_cache.clear()
    assert pruner.for_search(200).equal(first)


def test_perplexity_is_weighted_by_token_and_ignores_padding(start):
    model, (x, y) = models.TiedLm(), chains(200, seed=0)
    y = y.where(torch.arange(10) <= torch.randint(10, (200, 1)), -100)
    job = start(model, (x, y))
    search = job.workload.splits["search"]
    expected = nn.functional.cross_entropy(model(search.x).flatten(0, 1), search.y.flatten()).exp()
    assert job.workload.values(score_dense("search", job.member))["perplexity"] == pytest.approx(
        float(expected), rel=1e-5
    )


@pytest.mark.parametrize("kind", ["recurrent", "transformer"])
def test_perplexity_does_not_depend_on_the_batch_size(start, request, tmp_path, kind):
    arguments = texts.plain_job(tmp_path) if kind == "recurrent" else request.getfixturevalue("transformer")
    job = prepare(**arguments, method="magnitude")
    one, seven = (score_dense("holdout", start(with_plan(job, batch_size=size)).member) for size in (1, 7))
    assert job.workload.values(one) == pytest.approx(job.workload.values(seven), rel=1e-5)


@pytest.mark.parametrize("structure", ["weights", "channels"])
def test_reused_activations_change_no_result(start, transformer, monkeypatch, structure):
    def fitness_and_passes():
        job, passes = start(**transformer, structure=structure), []
        first, *_, last = job.space.names
        job.member.student.model.transformer.h[0].ln_1.register_forward_hook(lambda *_: passes.append(1))
        rates = [{first: early, last: late} for early in (0, 0.5) for late in (0, 0.3, 0.6, 0.8)]
        return job.evaluator.fitness(list(map(job.recipe, rates)), LOG_DIVERGENCE), len(passes)

    reusing, few = fitness_and_passes()
    monkeypatch.setattr(prefixes, "_CAPACITY_BYTES", 0)
    plain, many = fitness_and_passes()
    assert reusing == plain and len(set(plain)) == 8
    assert few < many / 2


def test_a_refit_that_cannot_be_solved_falls_back_with_a_warning(start, mlp, data, monkeypatch):
    def fail(self, layer):
        raise IllConditionedError

    monkeypatch.setattr(Admm, "__init__", fail)
    job = start(mlp, data)
    assert sum(layer.weight.count_nonzero() for layer in job.refitted(0.5)[::2]) == 912
    assert "determine no refit" in job.warnings[0]


def test_a_batch_that_runs_out_of_memory_is_halved_and_not_scored_as_bad(start, mlp, data):
    class Tight(nn.Sequential):
        def forward(self, x):
            if len(x) > 100 and not self[0].weight.all():
                raise torch.OutOfMemoryError
            return super().forward(x)

    tight, roomy = start(Tight(*mlp), data), start(mlp, data)
    found, expected = (job.checkpoint(0.8).search.divergence for job in (tight, roomy))
    assert found == pytest.approx(expected, rel=1e-3)
    assert "Memory ran out" in tight.warnings[0]
