import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evoprune import SpecError
from evoprune.pruning.compression.sparsity.compressor import _at_one_density
from tests import models, texts
from tests.parts import prepare
from tests.support import chains, quick, rates


def groups_of(job, groups):
    return {each.name: list(each.weights) for each in prepare(**job, groups=groups).compression.decisions}


def test_a_layer_is_a_module_or_one_depth_of_a_stack(tmp_path):
    assert groups_of(texts.plain_job(tmp_path), "Layer") == {
        "encoder": ["encoder.weight"],
        "rnn.l0": ["rnn.weight_ih_l0", "rnn.weight_hh_l0"],
        "rnn.l1": ["rnn.weight_ih_l1", "rnn.weight_hh_l1"],
        "decoder": ["decoder.weight"],
    }
    assert len(groups_of(texts.parallel_job(tmp_path, trained=False), "layer")["encoder.l0"]) == 4


def test_a_role_runs_across_depths(tmp_path):
    assert groups_of(texts.parallel_job(tmp_path, "luong", trained=False), "role") == {
        "embeddings": ["source_embedding.weight", "target_embedding.weight"],
        "input-to-hidden": [
            "encoder.weight_ih_l0",
            "encoder.weight_ih_l1",
            "decoder.0.weight_ih",
            "decoder.1.weight_ih",
        ],
        "hidden-to-hidden": [
            "encoder.weight_hh_l0",
            "encoder.weight_hh_l1",
            "decoder.0.weight_hh",
            "decoder.1.weight_hh",
        ],
        "attention": ["attention.score.weight", "attention.combine.weight"],
        "output": ["generator.weight"],
    }


def test_a_map_of_globs_leaves_other_weights_their_own_rates(mlp, data):
    result = quick(mlp, data, target="4x", groups='{"body": ["0.*", "2.weight"]}', initial_rate={"body": 0.8})
    assert list(rates(result.report)) == list(result.report["frontier"][0]["rates"]) == ["body", "4.weight"]
    assert result.report["groups"][0]["weights"] == ["0.weight", "2.weight"]
    for layer in (0, 2):
        assert float((result.model[layer].weight == 0).float().mean()) == pytest.approx(
            rates(result.report)["body"], abs=0.002
        )


def test_a_single_group_under_magnitude_is_one_threshold(mlp, data):
    result = quick(mlp, data, target="4x", groups="single", method="magnitude")
    dense, pruned = (torch.cat([model[i].weight.flatten() for i in (0, 2, 4)]) for model in (mlp, result.model))
    assert rates(result.report) == {"all": 0.75}
    assert dense[pruned != 0].abs().min() > dense[pruned == 0].abs().max()


@given(st.lists(st.tuples(st.integers(2, 10**7), st.floats(0, 1)), min_size=1, max_size=6), st.floats(0, 1))
def test_a_groups_count_is_shared_exactly_and_within_what_each_tensor_has(tensors, share):
    sizes, nonzero = np.array([(size, max(1, int(size * full))) for size, full in tensors]).T
    keep = max(len(sizes), int(share * nonzero.sum()))
    keeps = _at_one_density(sizes, nonzero, keep)
    assert sum(keeps) == keep
    assert all(1 <= each <= most for each, most in zip(keeps, nonzero, strict=True))


@pytest.mark.parametrize(
    ("groups", "problem"),
    [
        ({"a": "rnn.*", "b": "*_hh_*"}, "'a' and 'b' overlap in rnn.weight_hh_l0"),
        ({"a": "encoder.*", "b": "decoder.*"}, "overlap in encoder.weight .one tensor, tied as"),
        ({"a": "rnn"}, "'a': 'rnn' matches no weight. Did you mean 'rnn.*'"),
        ({"a": []}, "'a' needs a name and a glob"),
        ("layers", "Did you mean 'layer'"),
    ],
)
def test_bad_groups_are_named(groups, problem):
    with pytest.raises(SpecError, match=problem):
        prepare(models.TiedLm(), chains(50, seed=0), groups=groups)
