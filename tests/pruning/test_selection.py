"""Which checkpoints are tested and in what order, on made-up losses."""

import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoprune.pruning.search.crossing import Crossing
from evoprune.pruning.search.rules import cost_at_divergence
from evoprune.pruning.spec.metrics import METRICS
from evoprune.pruning.spec.quantities import parse_budget
from evoprune.pruning.tasks.budgets import BudgetCheck
from evoprune.pruning.tasks.scores import Scores
from evoprune.pruning.verification.selection import SPACING, bisect, climb, climbing_order


@given(st.integers(1, 250), st.integers(-1, 250), st.integers(0, 250), st.sampled_from([0.01, 0.1, 1, 50]))
def test_the_crossing_is_found_exactly_and_soon_whatever_the_slope(count, last, start, slope):
    calls = []

    def measure(positions):
        calls.append(positions)
        return [math.exp(min(slope * (position - last - 0.5), 50)) for position in positions]

    assert Crossing(count, SPACING).run([start], measure, lambda: False) == min(last, count - 1)
    assert len(calls) <= 16


def test_a_bisection_that_runs_out_of_time_with_no_pass_tries_once_far_inside():
    tested = []
    bisect(80, [40], lambda positions: tested.extend(positions) or [2.0] * len(positions), lambda passed: True)
    assert tested == [40, 24]


@given(st.integers(0, 300), st.floats(0, 1), st.just(math.inf) | st.floats(0, 20))
def test_the_order_rises_from_far_inside_the_budget_past_its_expected_end_to_the_last(last, noise, affordable):
    order = climbing_order(last, noise, affordable)
    assert order == sorted(set(order))
    assert order[0] <= -18 and -1 in order and order[-1] == last
    assert sum(position < 0 for position in order) <= max(affordable, 2)
    onward = [later - earlier for earlier, later in pairwise(order[order.index(-1) : -1])]
    assert onward == sorted(onward) and set(onward[:3]) <= {1, 2}
    assert len(order) < 10 + 3 * math.sqrt(last)


def test_a_noisy_test_starts_further_inside_and_takes_longer_steps():
    clear, noisy = climbing_order(20, noise=0.1), climbing_order(20, noise=0.6)
    assert noisy[0] < clear[0] and len(noisy) < len(clear)


@pytest.mark.parametrize(("misses", "stops", "tested"), [({3}, False, 4), (set(), False, 9), (set(), True, 2)])
def test_a_climb_ends_at_the_first_miss_or_when_it_is_told_to(misses, stops, tested):
    seen = []
    climb(range(9), lambda some: seen.extend(some) or [1.01 if e in misses else 1 for e in some], 2, lambda: stops)
    assert seen == list(range(tested))


def true_loss_of_the_choice(confidence, random, rows=2000):
    """In budgets of one point, for one held-out sample. Each checkpoint changes other answers, the hardest case."""
    right = random.random(rows) < 0.9
    dense = Scores({"correct": right.astype(float)}, np.ones(rows))
    check, passed = BudgetCheck([parse_budget("accuracy:1pt")], METRICS, dense, confidence), [0.0]

    def test(positions):
        loss = 0.01 * math.exp(0.03 * (positions[0] + 0.01))  # So slowly that many are near the budget.
        changed = random.random(rows) < np.where(right, 2 * loss / 0.9, loss / 0.1)
        spent = check.spent(Scores({"correct": (right ^ changed).astype(float)}, dense.counts))
        if spent <= 1:
            passed.append(loss / 0.01)
        return [spent]

    climb([-100, *range(0, 30)], test, 1, lambda: False)
    return max(passed)


@pytest.mark.parametrize(("confidence", "least", "most"), [(0.9, 0.04, 0.11), (0.5, 0.42, 0.6)])
def test_a_climb_is_over_budget_no_more_often_than_one_test_is(confidence, least, most):
    """All but the first checkpoint are over budget, and barely, so testing on past a miss would soon pass one."""
    random = np.random.default_rng(0)
    over = np.mean([true_loss_of_the_choice(confidence, random) > 1 for _ in range(600)])
    assert least < over < most


def test_the_cost_at_a_divergence_lies_between_the_known_ones_or_beyond_them():
    known = [(100, 0.01), (25, 0.16)]
    assert cost_at_divergence(known, 0.04) == pytest.approx(50)
    assert cost_at_divergence(known, 1) < 25 < 100 < cost_at_divergence(known, 0.001)
