import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evoprune.pruning.spec.metrics import METRICS
from evoprune.pruning.spec.quantities import parse_budget
from evoprune.pruning.tasks.budgets import BudgetCheck, Loss
from evoprune.pruning.tasks.own_score import OwnScore
from evoprune.pruning.tasks.scores import Scores


def scores(values, count=1):
    values = np.asarray(values, dtype=np.float64)
    return Scores(dict.fromkeys(("correct", "loss", "score"), values), np.full(len(values), float(count)))


def spent(budget, dense, pruned):
    return BudgetCheck([parse_budget(budget)], METRICS, scores(dense)).spent(scores(pruned))


@pytest.mark.parametrize(("metric", "direction"), [("score", -1), ("loss", 1), ("mse", 1), ("perplexity", 1)])
@given(dense=st.sampled_from([-3.0, 0.0, 2.0]), change=st.floats(0.5, 5))
def test_a_worse_model_never_counts_as_better(metric, direction, dense, change):
    assert spent(f"{metric}:5%", [dense] * 4, [dense + direction * change] * 4) > 1
    assert spent(f"{metric}:5%", [dense] * 4, [dense - direction * change] * 4) <= 0


def test_a_relative_budget_goes_by_the_size_of_a_negative_value():
    assert spent("score:10%", [-2, -2], [-2.1, -2.1]) == pytest.approx(0.5)


def test_losing_exactly_the_budget_is_within_it():
    assert spent("accuracy:7pt", [1] * 100, [1] * 93 + [0] * 7) == 1


def test_scores_that_are_not_numbers_miss_every_budget():
    assert spent("loss:1000%", [1, 1], [1, np.nan]) == np.inf


def test_the_bound_keeps_a_width_when_no_prediction_differs():
    same = scores([1] * 180 + [0] * 20)
    exact = 1 - 0.05 ** (1 / 200)
    assert Loss.between(METRICS["accuracy"], same, same).upper(0.95) == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize(("rows", "harmed", "helped"), [(200, 0.015, 0.0), (500, 0.03, 0.02), (3000, 0.02, 0.01)])
def test_the_bound_covers_the_true_loss(rows, harmed, helped):
    random, misses = np.random.default_rng(0), 0
    for _ in range(1500):
        draw = random.random(rows)
        loss = Loss.between(METRICS["accuracy"], scores(draw < 1 - helped), scores(draw > harmed))
        misses += loss.upper(0.95) < harmed - helped
    assert 0.01 < misses / 1500 < 0.06


def test_a_window_is_one_observation():
    random = np.random.default_rng(0)
    dense = random.random(100)
    pruned = dense + 0.1 * random.random(100)
    once = Loss.between(METRICS["perplexity"], scores(dense), scores(pruned))
    repeated = Loss.between(METRICS["perplexity"], scores(35 * dense, 35), scores(35 * pruned, 35))
    assert repeated.interval() == pytest.approx(once.interval())


def test_a_score_for_a_whole_split_keeps_its_value_and_gains_a_standard_error():
    outputs = torch.randn(3200)
    observed = OwnScore(lambda outputs, y: outputs.mean(), True).observe(outputs, torch.zeros(3200))
    assert observed.mean() == pytest.approx(float(outputs.mean()))
    assert observed.std() == pytest.approx(1, rel=0.3)
