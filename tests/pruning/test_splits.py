"""Which rows serve which purpose. Nothing held out may reach the search, calibration or training."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evoprune import JobSpec, SpecError
from evoprune.pruning.data.examples import Examples, draw, fingerprints, halve
from evoprune.pruning.job.check import check_job
from evoprune.pruning.job.inputs import Inputs
from tests import models, texts
from tests.texts import ids, sentences, write


def check(model, data, **sets):
    spec = JobSpec(model="live", data="live", budget="accuracy:1pt")
    return check_job(Inputs(spec, model, {"data": data, **sets}), gpu=False)


def check_text(folder, **settings):
    return check_job(Inputs(JobSpec(**texts.plain_job(folder) | settings)), gpu=False)


@given(st.lists(st.integers(0, 60), min_size=60, max_size=200).filter(lambda ids: len(set(ids)) > 9), st.integers(0, 9))
def test_the_halves_share_no_input_and_lose_none(ids, seed):
    x = torch.tensor(ids)[:, None]
    search, holdout = halve(Examples(x, x[:, 0] % 3, "data"), (x[:, 0] % 3).tolist(), seed)
    assert not set(search.x.flatten().tolist()) & set(holdout.x.flatten().tolist())
    assert sorted(torch.cat([search.x, holdout.x]).flatten().tolist()) == sorted(ids)


def test_copies_of_one_example_cannot_be_split():
    with pytest.raises(SpecError, match="only 1 different examples"):
        halve(Examples(torch.ones(50, 3), torch.arange(50) % 4, "data"), [0] * 50, seed=0)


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
    seen, guide, probe = (set(map(tuple, splits[name].x.tolist())) for name in ("calibration", "guide", "probe"))
    assert (len(seen), len(guide)) == (420, 180)
    assert probe <= guide and not seen & guide


def test_test_data_that_is_not_new_is_warned_of(mlp, data):
    assert "1200 of the 1200 rows of test also occur" in check(mlp, data, test=data).notes[0]


def test_shared_text_is_noticed_wherever_the_windows_fall(tmp_path):
    shifted = write(tmp_path / "shifted.txt", [["w1"], *sentences(400, seed=1)])
    with pytest.raises(SpecError, match="same text as holdout"):
        check_text(tmp_path, holdout=shifted)
    notes = " ".join(check_text(tmp_path, test=shifted, train=shifted, epochs=1).notes)
    assert "may flatter" in notes and "flatters each round" in notes


def test_held_out_lines_never_reach_training_wherever_the_windows_fall(tmp_path):
    lines = sentences(400, seed=1)
    splits = check_text(tmp_path, train=write(tmp_path / "train.txt", [["w1"], *lines]), epochs=1).workload.splits
    for split in ("train", "calibration"):
        stream = " ".join(map(str, splits[split].x.flatten().tolist()))
        found = [f" 1 {' '.join(map(str, ids([line]).tolist()))} " in stream for line in lines]
        assert any(found[:190]) and not any(found[210:])
