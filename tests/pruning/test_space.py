"""The search space, the ladder through it, and the search along the ladder."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoprune.pruning.models.recording import Layout
from evoprune.pruning.models.weights import Group, Weight
from evoprune.pruning.search.choices import ChoiceSpace
from evoprune.pruning.search.crossing import Crossing
from evoprune.pruning.search.densities import DensitySpace
from evoprune.pruning.search.sharing import at_one_rate
from evoprune.pruning.verification.ladder import RUNG_SPACING, ladder_through, thinned


def space_of(sizes, bounds=(0.0, 0.99999)):
    weights = [Weight(f"w{i}", (), (size, 1), size, size, Layout(), 0) for i, size in enumerate(sizes)]
    groups = [Group(weight.name, (index,)) for index, weight in enumerate(weights)]
    return DensitySpace(weights, groups, [at_one_rate([weight]) for weight in weights], bounds)


@given(st.lists(st.tuples(st.integers(2, 10**7), st.floats(-8, 0)), min_size=1, max_size=6), st.floats(0, 1))
def test_a_point_is_scaled_to_an_exact_cost_and_no_group_is_emptied(groups, share):
    sizes, point = zip(*groups, strict=True)
    space = space_of(sizes)
    cost = max(space.least_cost, int(share * sum(sizes)))
    candidate = space.candidate_at(np.array(point), cost)
    assert candidate.cost == cost
    assert all(1 <= keep <= size for keep, size in zip(candidate.keeps, sizes, strict=True))


def test_a_rate_near_one_leaves_a_weight():
    space = space_of([100])
    assert [space.candidate(space.point([rate])).keeps for rate in (0, 0.5, 0.999)] == [(100,), (50,), (1,)]


def test_the_ladder_runs_from_cautious_to_bold_in_steps_of_five_percent():
    space = space_of([90_000, 10_000], bounds=(0.0, 0.99))
    ladder, start = ladder_through(space, np.log([0.05, 0.3]), 7500, boldest=False)
    assert ladder[start].cost == 7500
    assert ladder[0].cost > 94_000
    assert ladder[-1].rates == pytest.approx((0.99, 0.99))
    assert all(0.949 < later.cost / earlier.cost < 1 for earlier, later in itertools.pairwise(ladder))


def test_a_thinned_ladder_is_whole_near_its_centre():
    positions = thinned(80, 50)
    assert positions[0] == 0
    assert positions[-34:] == list(range(46, 80))
    assert len(positions) < 42


@given(st.integers(1, 250), st.integers(-1, 250), st.integers(0, 250), st.sampled_from([0.01, 0.1, 1, 50]))
def test_the_crossing_is_found_exactly_and_soon_whatever_the_slope(count, last, start, slope):
    waves = []

    def measure(positions):
        waves.append(positions)
        return [math.exp(min(slope * (position - last - 0.5), 50)) for position in positions]

    assert Crossing(count, RUNG_SPACING).run([start], measure, lambda: False) == min(last, count - 1)
    assert len(waves) <= 16


def test_a_hurried_ladder_starts_nearer_its_centre():
    assert thinned(80, 50, most=4)[:5] == [36, 44, 48, 50, 51]


@given(st.lists(st.tuples(st.integers(2, 30), st.floats(-3, 0)), min_size=1, max_size=5), st.floats(0, 1))
def test_a_candidate_is_within_its_cost_and_no_group_could_take_a_step_more(groups, share):
    sizes, point = zip(*groups, strict=True)
    options = [[(width,) for width in range(1, size + 1)] for size in sizes]
    named = [Group(str(index), (index,)) for index in range(len(sizes))]
    space = ChoiceSpace(named, options, sizes, lambda keeps: float(np.square(keeps).sum()), (0, 0.999), "macs")
    cost = space.least_cost + share * (space.most_cost - space.least_cost)
    candidate = space.candidate_at(np.array(point), cost)
    assert cost - 2 * max(sizes) <= candidate.cost <= cost + 1e-6
    assert space.candidate(space.point(candidate.rates)) == candidate
