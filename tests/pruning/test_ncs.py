import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.stats import norm

from evoprune.pruning.search.ncs import Ncs, bhattacharyya


def rastrigin(x):
    return (x**2 - 10 * np.cos(2 * np.pi * x) + 10).sum(-1)


def schwefel(x):
    inside = np.clip(x, -500, 500)
    return (418.9829 - inside * np.sin(np.sqrt(abs(inside))) + abs(x - inside)).sum(-1)


def run(function, points, step, generations, seed, **options):
    ncs = Ncs(points, function(points), step, generations, seed, **options)
    for _ in range(generations):
        children = ncs.ask()
        ncs.tell(children, function(children))
    return ncs


def hill_climbers(function, points, step, generations, seed):
    """The same steps and one-fifth rule, but each on its own."""
    random, points = np.random.default_rng(seed), points.copy()
    fitness, steps, successes = function(points), np.full((len(points), 1), step), np.zeros(len(points))
    for generation in range(1, generations + 1):
        children = points + steps * random.standard_normal(points.shape)
        better = function(children) < fitness
        points[better], successes = children[better], successes + better
        fitness = function(points)
        if generation % len(points) == 0:
            steps, successes = steps * 0.99 ** -np.sign(5 * successes - len(points))[:, None], 0 * successes
    return fitness.min()


def test_it_leaves_basins_that_trap_independent_hill_climbers():
    """Diversity pays where the step is too short to jump between basins. With longer steps the two are about level."""
    ours, theirs = [], []
    for seed in range(8):
        points = np.random.default_rng(seed).uniform(-500, 500, (4, 5))
        ours.append(run(schwefel, points, 60.0, 1000, seed).best_fitness)
        theirs.append(hill_climbers(schwefel, points, 60.0, 1000, seed))
    assert np.mean(ours) < np.mean(theirs)


def test_it_finds_the_global_basin_of_rastrigins_function():
    """Where the minima lie in one funnel, hill climbers do as well or better: diversity costs precision."""
    starts = (np.random.default_rng(seed).uniform(-5, 5, (4, 2)) for seed in range(5))
    assert np.median([np.abs(run(rastrigin, points, 1.0, 600, 0).best_point).max() for points in starts]) < 0.1


def test_the_distance_is_bhattacharyyas():
    overlap, _ = quad(lambda x: np.sqrt(norm.pdf(x, 0, 0.5) * norm.pdf(x, 1.5, 2)), -30, 30)
    assert bhattacharyya(np.zeros(1), 0.5, np.array([[1.5]]), np.array([2.0]))[0] == pytest.approx(-np.log(overlap))


def test_a_child_as_good_as_its_parent_is_accepted_only_if_it_moves_away():
    ncs = Ncs(np.array([[0.0], [10.0], [50.0]]), [1, 1, 0], 1.0, generations=100, seed=0)
    ncs.tell(np.array([[-20.0], [1.0], [50.0]]), [1, 1, 5])
    assert ncs.points.flatten().tolist() == [-20, 10, 50]


def test_a_lone_member_accepts_only_improvements_and_adapts_its_step():
    ncs = Ncs(np.zeros((1, 1)), [1.0], 1.0, generations=10, seed=0)
    ncs.tell(np.ones((1, 1)), [2.0])
    assert (ncs.points[0, 0], ncs.steps[0]) == (0, pytest.approx(0.99))
    ncs.tell(np.ones((1, 1)), [0.5])
    assert (ncs.points[0, 0], ncs.steps[0]) == (1, pytest.approx(1.0))


@given(st.integers(0, 2**63 - 1), st.integers(1, 5))
def test_it_repeats_and_the_tolerance_bounds_how_far_members_fall(seed, members):
    points = np.full((members, 2), 2.3)
    first, again = (run(rastrigin, points, 0.5, 12, seed, tolerance=0.5) for _ in range(2))
    assert np.array_equal(first.points, again.points)
    assert first.fitness.max() <= rastrigin(points[0]) + 0.5
    assert first.best_fitness == rastrigin(first.best_point) <= first.fitness.min()


def test_children_that_are_not_a_number_or_above_the_ceiling_are_refused():
    ncs = Ncs(np.zeros((2, 1)), [-1, -1], 1.0, generations=10, seed=0, ceiling=0.0)
    ncs.tell(np.full((2, 1), 9.0), [np.nan, 0.1])
    assert not ncs.points.any()
    assert ncs.best_fitness == -1
