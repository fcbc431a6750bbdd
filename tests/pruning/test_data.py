from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from evoprune import JobSpec, SpecError
from evoprune.pruning.data.arrays import read_examples
from evoprune.pruning.data.examples import Examples
from evoprune.pruning.data.splits import halve
from evoprune.pruning.job.check import check_job
from evoprune.pruning.job.inputs import Inputs
from tests import models
from tests.support import blobs, chains


def check(model, data, budget="accuracy:1pt", **sets):
    spec = JobSpec(model="live", data="live", budget=budget)
    return check_job(Inputs(spec, model, {"data": data, **sets}), gpu=False)


def assert_same_halves(first, second):
    for split in ("search", "holdout"):
        one, other = first.workload.splits[split], second.workload.splits[split]
        assert torch.equal(one.x, other.x)
        assert torch.equal(one.y, other.y)


def test_every_container_gives_the_same_examples(data, tmp_path):
    x, y = data
    np.savez_compressed(tmp_path / "a.npz", **{"X": np.asfortranarray(x), " Y ": y.numpy().astype(">i8")})
    save_file({"x": x, "y": y}, tmp_path / "b")
    dataset = TensorDataset(x, y)
    for value in (tmp_path / "a.npz", tmp_path / "b", (x.numpy(), y.tolist()), dataset, DataLoader(dataset, 7)):
        examples = read_examples(value, "data")
        assert torch.equal(examples.x, x)
        assert torch.equal(examples.y, y)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.ones((3, 2)), "labels": np.ones(3)}, "named x .* has images, labels"),
        ({"x": np.ones((3, 2)), "y": np.ones(4)}, "x has 3 rows .* y has 4"),
        ({"x": np.array([[1, 2], [3, np.nan]]), "y": np.ones(2)}, "x holds NaN .* first in row 1"),
        ({"x": np.ones((2, 2)), "y": np.array([np.inf, 1])}, "y holds NaN or infinite"),
        ({"x": np.ones((2, 2)), "y": np.array(["cat", "dog"])}, "Give numbers"),
        ({"x": np.array([{}, {}]), "y": np.ones(2)}, "Python objects"),
        ({"x": np.ones((0, 2)), "y": np.ones(0)}, "no examples"),
    ],
)
def test_a_bad_array_file_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "valid.npz", **arrays)
    with pytest.raises(SpecError, match=f"valid.npz.*{message}"):
        read_examples(tmp_path / "valid.npz", "data")


@given(share=st.floats(0, 0.999))
def test_a_file_that_is_cut_off_anywhere_is_named(_job_files, share):
    whole = (_job_files / "valid.npz").read_bytes()
    Path(cut := _job_files / "cut.npz").write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(SpecError, match="cut.npz.* (cut off|empty)"):
        read_examples(cut, "data")


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: (x.double(), y.int()),
        lambda x, y: (x, y.to(torch.uint8)),
        lambda x, y: (x, y.numpy().astype(np.uint16)),
        lambda x, y: (x, y[:, None].float()),
        lambda x, y: (x, nn.functional.one_hot(y)),
        lambda x, y: (x[:, 0], y),
        lambda x, y: (x.permute(0, 2, 3, 1), y),
    ],
)
def test_other_dtypes_and_axes_are_converted(convert):
    model, data = models.cnn(), blobs(60, seed=0, shape=(1, 8, 8))
    assert_same_halves(check(model, convert(*data)), check(model, data))


def test_channels_last_colour_images_are_converted_with_a_note():
    model, (x, y) = models.cnn(channels=3), blobs(60, seed=0, shape=(3, 8, 8))
    checked = check(model, (x.permute(0, 2, 3, 1), y))
    assert_same_halves(checked, check(model, (x, y)))
    assert "last axis as channels" in checked.notes[0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x[:, :9], y), r"\[1200, 9\].*takes \[n, 12\]"),
        (lambda x, y: (x, y + 1), "label 4 in row .* out of range.* 0 to 3"),
        (lambda x, y: (x, y - 1), "label -1 in row"),
        (lambda x, y: (x, y + 0.5), r"y is \[1200\].*output is \[n, 4\]"),
        (lambda x, y: (x, y[:, None].repeat(1, 3)), r"y is \[1200, 3\].*output is \[n, 4\]"),
        (lambda x, y: (x[:1].repeat(50, 1), y[:50]), "only 1 different examples"),
    ],
)
def test_data_that_does_not_fit_the_model_is_explained(mlp, data, spoil, message):
    with pytest.raises(SpecError, match=message):
        check(mlp, spoil(*data))


@pytest.mark.parametrize("field", ["holdout", "test"])
def test_the_form_of_every_set_is_checked_before_the_search(mlp, data, field):
    x, y = blobs(50, seed=5)
    for wrong in (y + 1, y + 0.5, y[:, None].repeat(1, 3)):
        with pytest.raises(SpecError, match=f"^{field}: "):
            check(mlp, data, **{field: (x, wrong)})


def test_two_readings_of_x_are_refused():
    class Either(nn.Linear):
        def forward(self, x):
            assert x.shape[1] != 5
            return super().forward(x.flatten(1))

    with pytest.raises(SpecError, match="fits the model both"):
        check(Either(15, 4), blobs(20, seed=0, shape=(5, 3)))


def test_a_token_beyond_the_embedding_is_named():
    x, y = chains(50, seed=0)
    x = x.clone()
    x[41, 3] = 77
    with pytest.raises(SpecError, match="ids from 0 to 77.* 40 rows"):
        check(models.TiedLm(), (x, y))


@pytest.mark.parametrize(
    ("outputs", "y", "budget", "task"),
    [
        (4, torch.arange(40.0) % 4, "loss:1%", "classification"),
        (1, torch.arange(40) % 2, "accuracy:1pt", "classification"),
        (1, torch.arange(40) % 2, "mse:1%", "regression"),
        (1, torch.arange(40), "loss:1%", "regression"),
        (4, torch.rand(40, 4), "loss:1%", "regression"),
    ],
)
def test_the_task_follows_from_outputs_and_targets(outputs, y, budget, task):
    assert check(models.mlp(outputs=outputs), (torch.randn(40, 12), y), budget).workload.task.name == task


def test_a_metric_of_another_task_is_refused(mlp, data):
    with pytest.raises(SpecError, match="perplexity does not apply to classification"):
        check(mlp, data, "perplexity:5%")


@given(st.lists(st.integers(0, 60), min_size=60, max_size=200).filter(lambda ids: len(set(ids)) > 9), st.integers(0, 9))
def test_the_halves_share_no_input_and_lose_none(ids, seed):
    x = torch.tensor(ids)[:, None]
    search, holdout = halve(Examples(x, x[:, 0] % 3, "data"), (x[:, 0] % 3).tolist(), seed)
    assert not set(search.x.flatten().tolist()) & set(holdout.x.flatten().tolist())
    assert sorted(torch.cat([search.x, holdout.x]).flatten().tolist()) == sorted(ids)


def test_classes_are_split_evenly_and_text_in_one_piece(mlp, data):
    splits = check(mlp, data).workload.splits
    assert (splits["search"].y.bincount() - splits["holdout"].y.bincount()).abs().max() <= 1
    x, y = torch.randint(40, (2, 30, 10))
    assert torch.equal(check(models.TiedLm(), (x, y)).workload.splits["holdout"].x, x[15:])


def test_nothing_held_out_is_calibrated_or_searched_on(mlp, data):
    x, y = data
    for sets in ({}, {"train": x}, {"holdout": (x[:300], y[:300])}):
        splits = check(mlp, data, **sets).workload.splits
        held = set(map(tuple, splits.pop("holdout").x.tolist()))
        assert all(not held & set(map(tuple, each.x.tolist())) for each in splits.values())


@pytest.mark.parametrize("train_is_data", [False, True])
def test_the_search_is_guided_by_rows_that_calibration_did_not_see(mlp, data, train_is_data):
    splits = check(mlp, data, **{"train": data[0]} if train_is_data else {}).workload.splits
    seen, guide, probe = (set(map(tuple, splits[name].x.tolist())) for name in ("calibration", "guide", "probe"))
    assert (len(seen), len(guide)) == (420, 180)
    assert probe <= guide and not seen & guide


def test_test_data_that_is_not_new_is_warned_of(mlp, data):
    assert "1200 of the 1200 rows of test also occur" in check(mlp, data, test=data).notes[0]
