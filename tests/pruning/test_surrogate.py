import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from torch import nn

from evoprune.pruning.models.inspection import takes_channels_last
from evoprune.pruning.models.precision import channels_last
from evoprune.pruning.search.surrogate import Surrogate


def taught(seed, groups):
    """A surrogate that has seen noisy scores of a known loss, that loss, and the groups' shares of the cost."""
    random = np.random.default_rng(seed)
    shares = random.uniform(0.5, 2, groups)
    weights = shares * np.exp(random.normal(0, 0.8, groups))

    def loss(points):
        return np.log((weights * np.exp(-2 * points)).sum(-1))

    points = random.uniform(-0.5, 0.5, (12 * groups, groups))
    (surrogate := Surrogate(np.zeros(groups), shares)).learn(points, loss(points) + random.normal(0, 0.01, len(points)))
    return surrogate, loss, shares


@given(st.integers(0, 1000), st.integers(2, 6))
def test_its_best_point_is_near_the_one_that_an_optimiser_finds_on_the_true_loss(seed, groups):
    surrogate, loss, shares = taught(seed, groups)

    def at_equal_cost(point):
        return loss(point - np.log(shares @ np.exp(point) / shares.sum()))

    assert at_equal_cost(surrogate.best()) < minimize(at_equal_cost, np.zeros(groups)).fun + 0.02


def test_a_restored_one_predicts_the_same_and_wild_scores_do_not_move_it():
    surrogate, _, shares = taught(0, 4)
    points = np.eye(4)
    (restored := Surrogate(np.zeros(4), shares)).restore(surrogate.state())
    restored.learn(points[:3], np.array([np.nan, np.inf, 69.0]))
    assert restored.predict(points).tolist() == surrogate.predict(points).tolist()


class Flattening(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.convolution, self.flatten = nn.Conv2d(2, 3, 3), flatten

    def forward(self, x):
        return self.flatten(self.convolution(x))


@pytest.mark.parametrize(
    ("flatten", "takes"),
    [(lambda x: x.view(len(x), -1), True), (lambda x: x.as_strided((len(x), 27), (27, 1)), False)],
)
def test_channels_last_is_used_only_where_it_changes_no_output(flatten, takes):
    model, x = Flattening(flatten), torch.randn(4, 2, 5, 5)
    assert takes_channels_last(model, x) == takes
    with channels_last(True):
        assert model.convolution(x).is_contiguous(memory_format=torch.channels_last)
    assert model.convolution.weight.is_contiguous()


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3]), st.integers(1, 2))
def test_channels_last_gives_the_plain_gradients(inputs, outputs, kernel, stride):
    model, x = (
        nn.Sequential(nn.Conv2d(2, inputs, 3), nn.Conv2d(inputs, outputs, kernel, stride)),
        torch.randn(16, 2, 10, 10),
    )
    plain = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
    with channels_last(True):
        loss = model(x).square().mean()
    torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), plain)
