"""Which rows serve which purpose. Nothing held out may reach the search, calibration or training."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evoprune import SpecError
from evoprune.pruning.data.examples import Examples, draw, fingerprints, hold_out
from tests import models, texts
from tests.parts import prepare
from tests.support import blobs
from tests.texts import ids, sentences, write


def check(model, data, **options):
    return prepare(model, data, "accuracy:1pt", **{"confidence": 0.5} | options)


def check_text(folder, **settings):
    return prepare(**texts.plain_job(folder) | {"confidence": 0.5} | settings)


@given(st.lists(st.integers(0, 60), min_size=60, max_size=200).filter(lambda ids: len(set(ids)) > 9), st.integers(0, 9))
def test_the_halves_share_no_input_and_lose_none(ids, seed):
    x = torch.tensor(ids)[:, None]
    search, holdout = hold_out(Examples(x, x[:, 0] % 3, "data"), (x[:, 0] % 3).tolist(), 0.5, seed)
    assert not set(search.x.flatten().tolist()) & set(holdout.x.flatten().tolist())
    assert sorted(torch.cat([search.x, holdout.x]).flatten().tolist()) == sorted(ids)


def test_copies_of_one_example_cannot_be_split():
    with pytest.raises(SpecError, match="only 1 different examples"):
        hold_out(Examples(torch.ones(50, 3), torch.arange(50) % 4, "data"), [0] * 50, 0.5, seed=0)


def test_a_draw_passes_over_the_inputs_to_avoid():
    examples = Examples(torch.arange(20) % 10, None, "train")
    rows, passed_over = draw(examples, 20, set(fingerprints(examples, [0, 1, 2])), seed=0)
    assert (sorted(rows), passed_over) == ([*range(3, 10), *range(13, 20)], 6)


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
    seen, validation, probe = (
        set(map(tuple, splits[name].x.tolist())) for name in ("calibration", "validation", "probe")
    )
    assert (len(seen), len(validation)) == (420, 180)
    assert probe <= validation and not seen & validation


def test_test_data_that_is_not_new_is_warned_of(mlp, data):
    assert "1200 of the 1200 rows of test also occur" in check(mlp, data, test=data).warnings[0]


def test_shared_text_is_noticed_wherever_the_windows_fall(tmp_path):
    shifted = write(tmp_path / "shifted.txt", [["w1"], *sentences(400, seed=1)])
    with pytest.raises(SpecError, match="same text as holdout"):
        check_text(tmp_path, holdout=shifted)
    notes = " ".join(check_text(tmp_path, test=shifted, train=shifted, epochs=1).warnings)
    assert "may flatter" in notes and "flatters each round" in notes


def test_held_out_lines_never_reach_training_wherever_the_windows_fall(tmp_path):
    lines = sentences(400, seed=1)
    splits = check_text(tmp_path, train=write(tmp_path / "train.txt", [["w1"], *lines]), epochs=1).workload.splits
    for split in ("train", "calibration"):
        stream = " ".join(map(str, splits[split].x.flatten().tolist()))
        found = [f" 1 {' '.join(map(str, ids([line]).tolist()))} " in stream for line in lines]
        assert any(found[:190]) and not any(found[210:])


@pytest.mark.parametrize(
    ("options", "held_out"),
    [({}, 900), ({"confidence": 0.5}, 600), ({"train": None}, 600), ({"epochs": 1}, 600)],
    ids=["bound", "estimate", "no train", "retraining"],
)
def test_a_bound_gets_most_of_the_data_where_train_can_calibrate(mlp, data, options, held_out):
    splits = prepare(mlp, data, "accuracy:1pt", **{"train": blobs(500, seed=0)[0]} | options).workload.splits
    assert (len(splits["search"]), len(splits["holdout"])) == (1200 - held_out, held_out)
    assert splits["holdout"].y.bincount().tolist() == pytest.approx(
        (data[1].bincount() * held_out / 1200).tolist(), abs=1
    )


def test_max_examples_caps_what_is_scored_evenly_by_class_and_the_rest_calibrates(mlp, data):
    job = check(mlp, data, max_examples=200, test=blobs(500, seed=2))
    splits = job.workload.splits
    assert [len(splits[name]) for name in ("search", "holdout", "test", "calibration")] == [100, 100, 200, 500]
    assert job.settled["max_examples"] == 200
    assert splits["holdout"].y.bincount().tolist() == pytest.approx((data[1].bincount() / 12).tolist(), abs=1.5)
