import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evoprune.pruning.compression.sparsity import admm
from evoprune.pruning.compression.sparsity.layers import METHODS
from evoprune.pruning.compression.sparsity.methods import IllConditionedError, Layer, WeightedMagnitude, keep_best

ALL = ["magnitude", "wanda", "sparsegpt", "admm"]


def layer_of(weight, x, **more):
    gram = (x.T @ x)[None]
    return Layer(weight[None], gram, gram.diagonal(dim1=1, dim2=2), torch.tensor([len(x)]), **more)


def correlated(rows, width):
    return torch.randn(rows, 8) @ torch.randn(8, width) + 0.3 * torch.randn(rows, width)


def prune(name, layer, keep):
    return (METHODS | {"weighted magnitude": WeightedMagnitude})[name](layer).prune(keep, thorough=True)[0]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.data())
def test_a_mask_is_that_of_a_stable_sort(scores, data):
    keep = data.draw(st.integers(0, len(scores)))
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[:keep]
    assert keep_best(torch.tensor(scores).float(), keep).nonzero().flatten().tolist() == sorted(best)


@pytest.mark.parametrize("name", ALL)
def test_of_equal_weights_exactly_half_go_and_the_same_half_each_time(name):
    layer = layer_of(torch.ones(10, 10), torch.eye(10).repeat(20, 1))
    first, again = prune(name, layer, 50), prune(name, layer, 50)
    assert first.count_nonzero() == 50
    assert torch.equal(first, again)


@pytest.mark.parametrize("name", ALL)
@given(seed=st.integers(0, 1000), share=st.floats(0, 1), width=st.sampled_from([1, 7, 140]))
def test_the_count_is_exact_and_zeros_stay_zeros(name, seed, share, width):
    torch.manual_seed(seed)
    weight = torch.randn(6, width) * (torch.rand(6, width) < 0.7)
    weight[:2, 0] = 1
    keep = max(1, int(share * (weight.count_nonzero() - 1)))
    pruned = prune(name, layer_of(weight, correlated(300, width)), keep)
    assert pruned.count_nonzero() == keep
    assert not pruned[weight == 0].any()


def test_refitting_pays_on_correlated_inputs():
    weight, x = torch.randn(32, 200), correlated(3000, 200)
    errors = {name: ((prune(name, layer_of(weight, x), 1600) - weight) @ x.T).square().mean() for name in ALL}
    assert errors["admm"] < errors["sparsegpt"] < 0.5 * min(errors["wanda"], errors["magnitude"])


def test_on_uncorrelated_inputs_admm_finds_the_largest_weights():
    weight = torch.randn(32, 200)
    layer = layer_of(weight, torch.eye(200).repeat(50, 1))
    errors = [(prune(name, layer, 3200) - weight).square().sum() for name in ("admm", "magnitude")]
    assert errors[0] < 1.01 * errors[1]


def test_admm_comes_near_the_least_squares_solution_for_its_mask():
    weight, x = torch.randn(8, 30), torch.randn(5000, 30) @ (torch.eye(30) + 0.2 * torch.randn(30, 30))
    pruned = prune("admm", layer_of(weight, x), 100)
    best = 0
    for row, kept in zip(weight, pruned != 0, strict=True):
        best += (x[:, kept] @ torch.linalg.lstsq(x[:, kept], x @ row).solution - x @ row).square().sum()
    assert ((pruned - weight) @ x.T).square().sum() < 1.01 * best


@pytest.mark.parametrize("offset", [0, 30])
@pytest.mark.parametrize("keep", [4000, 50_000])
def test_admm_in_bfloat16_is_as_good_as_in_fp32(monkeypatch, offset, keep):
    weight, x = torch.randn(160, 320), correlated(3000, 320) + offset
    errors = []
    for coarse in (False, True):
        monkeypatch.setattr(admm, "has_bfloat16", lambda _, coarse=coarse: coarse)
        errors.append(float(((prune("admm", layer_of(weight, x), keep) - weight) @ x.T).square().sum()))
    assert errors[0] != errors[1] < 1.05 * errors[0]


def test_admm_spends_its_weights_on_the_outputs_that_matter():
    sensitivity = torch.tensor([[100.0] * 4 + [0.0] * 4])
    layer = layer_of(torch.randn(8, 60), torch.randn(2000, 60), sensitivity=sensitivity, common=torch.tensor([400.0]))
    kept = prune("admm", layer, 160).count_nonzero(dim=1)
    assert kept[:4].sum() > 2 * kept[4:].sum()


def test_in_a_tall_layer_errors_avoid_the_few_directions_that_matter():
    weight, x, strong = torch.randn(300, 20), torch.randn(2000, 20), torch.randn(300, 5)
    fisher = (strong @ strong.T + 0.1 * torch.eye(300))[None]
    known = {"sensitivity": fisher.diagonal(dim1=1, dim2=2), "common": fisher.sum((1, 2))}
    blind, told = (prune("admm", layer_of(weight, x, **known, **more), 3000) for more in ({}, {"fisher": fisher}))
    assert (strong.T @ (told - weight)).norm() < 0.2 * (strong.T @ (blind - weight)).norm()


def test_wanda_weighs_by_input_norm_within_each_output():
    weight, x = torch.randn(5, 12), torch.randn(4000, 12) * torch.logspace(-1, 1, 12)
    expected = torch.zeros(5, 12, dtype=torch.bool).scatter(1, (weight.abs() * x.norm(dim=0)).topk(4).indices, True)
    assert torch.equal(prune("wanda", layer_of(weight, x), 20), weight * expected)


@pytest.mark.parametrize("name", ["wanda", "weighted magnitude"])
def test_an_embedding_keeps_more_of_its_frequent_rows_and_some_of_its_unseen_ones(name):
    usage = torch.tensor([1000.0] * 10 + [10.0] * 20 + [0.0] * 20)
    kept = prune(name, Layer(torch.randn(1, 50, 32), usage=usage), 400).count_nonzero(dim=1).float()
    assert kept[:10].mean() > 3 * kept[10:30].mean()
    assert kept[30:].min() >= 1


@pytest.mark.parametrize("name", ["sparsegpt", "admm"])
def test_four_rows_with_a_dead_and_two_identical_features_give_tame_weights(name):
    weight, x = torch.randn(6, 16), torch.randn(4, 16)
    x[:, 0], x[:, 1] = 0, x[:, 2]
    pruned = prune(name, layer_of(weight, x), 48)
    assert pruned.count_nonzero() == 48
    assert pruned.abs().max() < 3 * weight.abs().max()


def test_sparsegpt_damps_more_and_then_gives_up():
    def layer(off_diagonal):
        gram = torch.tensor([[[1, off_diagonal], [off_diagonal, 1]]])
        return Layer(torch.randn(1, 3, 2), gram, torch.ones(1, 2))

    assert prune("sparsegpt", layer(1.05), 3).isfinite().all()
    with pytest.raises(IllConditionedError):
        prune("sparsegpt", layer(5.0), 3)


def test_a_layer_beyond_the_limit_of_quantile_is_pruned():
    assert prune("magnitude", Layer(torch.rand(1, 4096, 4097) + 1), 4097 * 2048).count_nonzero() == 4097 * 2048
