"""The search space: from points to recipes of a given cost."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoprune import SpecError
from evoprune.pruning.compression.base import Compressor, Decision
from evoprune.pruning.compression.composition import Compression
from evoprune.pruning.models.recording import Layout
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.search.allocation import allocate
from evoprune.pruning.search.space import Space
from evoprune.pruning.spec.job import HIGHEST_RATE


class Layers(Compressor):
    """One layer for each list of options. Its cost is what it keeps, to that power."""

    def __init__(self, options, power):
        self.decisions = [Decision(f"w{i}", each[-1], each, "units", (f"w{i}",)) for i, each in enumerate(options)]
        self.weights = [Weight(each.name, (), (), each.size**power, 0, Layout(), 0) for each in self.decisions]
        self._power = power

    def remaining(self, options):
        shares = np.divide(options, [each.size for each in self.decisions]) ** self._power
        return np.stack([shares, *np.ones((2, len(shares)))], 1)

    apply = measure = None


def space_of(options, bounds=(0.0, HIGHEST_RATE), power=1, most=None):
    return Space(Compression((Layers(options, power),), "weights", False), bounds, most)


def any_amount(sizes):
    return [range(1, size + 1) for size in sizes]


@given(st.lists(st.tuples(st.integers(2, 10**7), st.floats(-8, 0)), min_size=1, max_size=6), st.floats(0, 1))
def test_a_point_is_scaled_to_an_exact_cost_and_no_group_is_emptied(groups, share):
    sizes, point = zip(*groups, strict=True)
    space = space_of(any_amount(sizes))
    cost = max(round(space.least_cost), int(share * sum(sizes)))
    recipe = space.recipe_at(np.array(point), cost)
    assert recipe.cost == sum(recipe.options) == cost
    assert all(1 <= kept <= size for kept, size in zip(recipe.options, sizes, strict=True))


def test_a_rate_near_one_leaves_a_weight():
    space = space_of(any_amount([100]))
    assert [space.recipe(space.point([rate])).options for rate in (0, 0.5, 0.999)] == [(100,), (50,), (1,)]


@given(st.lists(st.tuples(st.integers(2, 30), st.floats(-3, 0)), min_size=1, max_size=5), st.floats(0, 1))
def test_listed_options_are_within_their_cost_and_none_could_take_a_step_more(groups, share):
    sizes, point = zip(*groups, strict=True)
    space = space_of([list(each) for each in any_amount(sizes)], power=2)
    cost = space.least_cost + share * (space.most_cost - space.least_cost)
    recipe = space.recipe_at(np.array(point), cost)
    assert cost - 2 * max(sizes) <= recipe.cost <= cost + 1e-5
    assert space.recipe(space.point(recipe.rates)) == recipe


@given(st.lists(st.floats(-4, 0), min_size=3, max_size=3), st.integers(10, 1040))
def test_any_amount_fills_the_gap_that_listed_options_leave(point, cost):
    space = space_of([[4, 8, 16], range(1, 1001), [0, 24]])
    recipe = space.recipe_at(np.array(point), cost)
    assert recipe.options[0] in (4, 8, 16) and recipe.options[2] in (0, 24)
    assert cost - 24 < recipe.cost <= cost


def test_an_option_of_zero_has_a_rate_of_one():
    space = space_of([[0, 1], [0, 8, 16]])
    dropped = space.recipe(space.point([1, 1]))
    assert (dropped.options, dropped.rates, dropped.cost) == ((0, 0), (1, 1), pytest.approx(0, abs=1e-3))
    assert space.recipe(space.point([0, 0.5])).options == (1, 8)
    assert space.recipe_at(space.high, 7).options == (1, 0)
    assert space_of([[0, 8, 16]], bounds=(0, 0.9)).listed == [[8, 16]]


def test_bounds_and_what_a_checkpoint_has_left_limit_every_option():
    options = [range(1, 101), [10, 20, 50, 100]]
    space = space_of(options, bounds=(0.2, 0.8))
    assert [space.recipe(end).options for end in (space.low, space.high)] == [(20, 20), (80, 50)]
    space = space_of(options, most=(33, 20))
    assert space.recipe_at(np.zeros(2), 1000).options == (33, 20)
    with pytest.raises(SpecError, match="w0 can take no rate from 0.6 to 0.7"):
        space_of([[10, 50, 100]], bounds=(0.6, 0.7))


@given(st.lists(st.floats(-3, 0), min_size=2, max_size=2), st.integers(0, 1), st.sampled_from([-0.5, -1e-3, 1e-3, 0.5]))
def test_a_move_changes_its_decision_however_small_it_is(point, index, move):
    space = space_of([range(1, 10**5), [2, 4, 8, 16]])
    point = space.snap(np.minimum(point, [-0.3, 0]))
    moved = space.moved(point, [index], np.array([move]), np.random.default_rng(0))
    assert space.recipe(moved).options[index] != space.recipe(point).options[index]


def test_the_first_guess_takes_from_where_least_is_lost():
    space = space_of([[2, 4, 8], [2, 4, 8]])
    losses = [np.array([9.0, 3, 0]), np.array([0.2, 0.1, 0])]
    assert space.recipe(allocate(space, losses, space.high, 10)).options == (8, 2)
