"""N:M patterns."""

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from evoprune import JobSpec, SpecError
from evoprune.pruning.compression.sparsity.methods import Pattern
from tests import hub, models, texts
from tests.support import blobs, quick, rates, trained


def counts(weight, block):
    """Of non-zero values in each block of input channels."""
    return weight.movedim(1, -1).unflatten(-1, (-1, block)).count_nonzero(-1).unique().tolist()


@given(st.integers(2, 8), st.integers(1, 3), st.integers(1, 4), st.data())
def test_a_mask_keeps_the_best_of_each_block_even_where_scores_tie(block, blocks, kernel, data):
    keep = data.draw(st.integers(1, block - 1))
    scores = torch.randint(3, (2, blocks * block, kernel), generator=torch.Generator().manual_seed(keep)).float()
    mask = Pattern(keep, block, kernel).mask(scores.flatten(1)).view_as(scores)
    assert counts(mask, block) == [keep]
    best = scores.movedim(1, -1).unflatten(-1, (-1, block)).topk(keep).values.sum()
    assert scores[mask].sum() == best


def test_every_method_follows_the_pattern_and_refitting_pays(start):
    model, data, divergences = trained(models.cnn, *blobs(1000, 0, (1, 8, 8))), blobs(600, 1, (1, 8, 8)), {}
    for method in ("magnitude", "wanda", "sparsegpt", "admm"):
        job = start(model, data, structure="2:4", method=method)
        checkpoint = job.checkpoint(0.5)
        pruned, divergences[method] = job.module(checkpoint.path), checkpoint.validation.divergence
        assert counts(pruned[3].weight, 4) == counts(pruned[5].weight, 4) == [2]
        assert pruned[0].weight.equal(model[0].weight)
    assert max(divergences["admm"], divergences["sparsegpt"]) < divergences["magnitude"]
    assert "not 1" in job.compression.skipped["0.weight"]


def test_a_transposed_weight_takes_the_pattern_along_its_inputs(start, tmp_path):
    folder, text = hub.saved(hub.language_model(), tmp_path), texts.write(tmp_path / "t", texts.sentences(300, seed=1))
    model = start(folder, text, structure="3:8", window=32).refitted(0.625)
    assert counts(model.transformer.h[0].attn.c_proj.weight.T, 8) == [3]


def test_the_search_spares_the_layer_that_cannot_take_it():
    even, sparse = nn.Linear(16, 16), nn.Linear(16, 16)
    with torch.no_grad():
        sparse.weight[:, 1::2] *= 1e-3
    for layers in ([even, sparse], [sparse, even]):
        model, x = nn.Sequential(*layers), torch.randn(1000, 16)
        report = quick(model, (x, model(x).detach()), structure="2:4", target="25%").report
        assert list(rates(report).values()) == [0.5 * (layer is sparse) for layer in layers]


def test_a_budget_and_retraining_keep_the_pattern(mlp, data):
    result = quick(mlp, data, structure="1:4", train=blobs(1000, 0), rounds=2, epochs=1)
    assert result.report["verdict"] == "verified"
    assert not result.report["latency"]["faster"]
    assert any("none was timed" in note for note in result.report["notes"])
    assert all(counts(result.model[index].weight, 4) in ([1], [4]) for index in (0, 2, 4))
    with pytest.raises(SpecError, match="At most 2x"):
        quick(mlp, data, structure="2:4", target="3x")
    with pytest.raises(SpecError, match="that 5 divides, not 12"):
        quick(mlp, data, structure="2:5")


def test_yaml_may_read_the_pattern_as_a_number():
    assert JobSpec(**yaml.safe_load("{model: a, data: b, target: 2x, structure: 2:4}")).structure == "2:4"


def test_single_weights_can_be_pruned_for_their_macs():
    model, data = trained(models.cnn, *blobs(1000, 0, (1, 8, 8))), blobs(600, 1, (1, 8, 8))
    size = quick(model, data, target="4x", minimize="macs", method="magnitude").report["size"]
    # A weight of the first layer is used at 36 positions.
    assert 0 <= size["dense"]["macs"] / 4 - size["pruned"]["nonzero_macs"] < 36
