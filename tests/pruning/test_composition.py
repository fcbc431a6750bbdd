"""Channels and then single weights, as one compression."""

import pytest
import torch

from evoprune.pruning.compression.base import Refit
from evoprune.pruning.compression.composition import Compression
from evoprune.pruning.compression.sparsity.statistics import read_statistics
from tests.support import accuracy, blobs, quick

# Two widths of 48 and 24, and three layers of 576, 1,152 and 96 weights.
HALF_AND_HALF = 24, 12, 288, 576, 48


@pytest.fixture(autouse=True)
def _both(monkeypatch):
    plan = Compression.plan
    monkeypatch.setattr(Compression, "plan", lambda model, _: plan(model, ["channels", "weights"]))


@pytest.fixture
def both(start, mlp, data):
    return start(mlp, data, distill_steps=20)


def test_costs_multiply(both):
    assert [each.size for each in both.compression.decisions] == [48, 24, 576, 1152, 96]
    narrow = 12 * 24 + 24 * 12 + 12 * 4
    assert both.compression.dense_cost == 1824
    assert both.compression.cost((24, 12, 576, 1152, 96)) == pytest.approx(narrow)
    assert both.compression.cost((48, 24, 288, 576, 48)) == pytest.approx(1824 / 2)
    assert both.compression.cost(HALF_AND_HALF) == pytest.approx(narrow / 2)


def test_a_recipe_leaves_what_it_costs_and_can_be_read_from_the_tensors(both):
    recipe = both.compression.recipe(HALF_AND_HALF)
    tensors = both.member.apply(both.source, recipe, Refit("full"))
    weights = [tensors[f"{index}.weight"] for index in (0, 2, 4)]
    assert [tuple(each.shape) for each in weights] == [(24, 12), (12, 24), (4, 12)]
    assert sum(each.count_nonzero() for each in weights) == recipe.cost
    assert both.compression.measure(both.workload.dense.state | tensors) == recipe


def test_the_later_compressor_is_calibrated_on_what_the_earlier_left(both):
    narrow = both.refitted((24, 12, 576, 1152, 96))
    source, *_ = both.member._before_last(both.source, both.compression.recipe(HALF_AND_HALF))
    inputs = narrow[:4](both.workload.splits["calibration"].x)
    gram = read_statistics(source, 2, with_matrices=True)["gram"]
    torch.testing.assert_close(gram, (inputs.T @ inputs)[None], rtol=1e-4, atol=1e-2)


def test_a_score_does_not_depend_on_the_widths_that_were_scored_before(start, mlp, data, both):
    options = HALF_AND_HALF, (48, 12, 288, 576, 48), (24, 12, 100, 1152, 96), (48, 24, 576, 1152, 96), HALF_AND_HALF
    recipes = list(map(both.compression.recipe, options))
    in_turn = [each.divergence for each in both.evaluator.scores(recipes)]
    assert in_turn == [start(mlp, data).evaluator.scores([each])[0].divergence for each in recipes]
    assert len(set(in_turn)) == 4 and in_turn[3] < 1e-6


def test_a_checkpoint_is_distilled_within_its_shapes_and_masks(both):
    recipe = both.compression.recipe(HALF_AND_HALF)
    checkpoint = both.checkpoint(HALF_AND_HALF)
    model = both.module(checkpoint.path)
    assert checkpoint.sound and checkpoint.distilled
    assert (model[2].in_features, model[2].out_features) == (24, 12)
    assert sum(layer.weight.count_nonzero() for layer in model[::2]) == recipe.cost


@pytest.mark.parametrize(
    "options",
    [{"target": "8x"}, {"budget": "accuracy:3pt", "distill_steps": 40}, {"target": "12x", "epochs": 1, "rounds": 2}],
    ids=["target", "budget", "rounds"],
)
def test_both_are_searched_together_and_delivered(mlp, data, options):
    holdout = blobs(1000, seed=2)
    result = quick(mlp, data, holdout=holdout, train=blobs(1000, seed=0), **options)
    report, layers = result.report, result.model[::2]
    assert [each["unit"] for each in report["groups"]] == ["channels"] * 2 + ["weights"] * 3
    assert report["search"]["generations"] >= 3
    kept = sum(int(layer.weight.count_nonzero()) for layer in layers)
    assert kept < sum(layer.weight.numel() for layer in layers) < 1824
    assert report["metrics"]["holdout"]["pruned"]["accuracy"] == accuracy(result.model, *holdout)
    assert accuracy(result.model, *holdout) >= accuracy(mlp, *holdout) - 0.03
    if "target" in options:
        assert 0.9 <= kept * float(options["target"][:-1]) / 1824 <= 1.02
