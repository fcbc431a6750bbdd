import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evoprune import JobSpec, SpecError
from evoprune.pruning.search import rounds
from evoprune.pruning.search.pacing import next_cost
from evoprune.pruning.training.loop import Schedule
from tests import models, texts
from tests.support import accuracy, blobs, quick, trained

TRAIN = blobs(2000, seed=0)
_WITHOUT_RETRAINING = {}  # the compression, by settings


def retrained(model, data, budget=None, **options):
    return quick(model, data, budget, **{"train": TRAIN, "rounds": 3, "epochs": 2, "train_batch_size": 48} | options)


def statuses(report):
    return [each["status"] for each in report["rounds"]]


def test_rounds_prune_further_within_the_same_budget_with_no_labels(mlp, data):
    holdout, train = blobs(2000, seed=2), TRAIN[0]
    once, result = quick(mlp, data, holdout=holdout, train=train), retrained(mlp, data, holdout=holdout, train=train)
    report = result.report
    assert report["size"]["compression"] > 1.5 * once.report["size"]["compression"]
    assert accuracy(mlp, *holdout) - accuracy(result.model, *holdout) <= 0.02 + 1e-9
    assert [each["round"] for each in report["rounds"]] == [1, 2, 3]
    assert sorted(point["round"] for point in report["frontier"] if "round" in point) == [1, 2, 3]
    assert {each["used_labels"] for each in report["rounds"]} == {False}
    assert report["size"]["pruned"]["nonzero"] in [trial["nonzero"] for trial in report["ladder"]]


@pytest.mark.parametrize("structure", ["weights", "channels", "2:4"])
def test_a_first_round_that_comes_close_is_trained_further(mlp, data, monkeypatch, structure):
    starts, train = [], rounds.Rounds._train
    monkeypatch.setattr(rounds.Rounds, "_train", lambda *each: starts.append(each[1].path.stem) or train(*each))
    monkeypatch.setattr(rounds.Rounds, "_status", lambda self, *_: "missed" if self._number == 1 else "recovered")
    monkeypatch.setattr(rounds, "_NEAR_MISS", float("inf"))
    report = retrained(mlp, data, structure=structure, rounds=2, epochs=1).report
    first, second = report["rounds"]
    assert (starts, first["rates"], first["returned"]) == (["start-1-0", "round-1-0"], second["rates"], False)
    assert report["verdict"] == "verified"


def test_a_round_that_misses_is_tried_more_gently_and_never_returned(mlp, data, monkeypatch):
    monkeypatch.setattr(rounds, "_NEAR_MISS", 1)
    report = retrained(mlp, data, "loss:10%", rounds=6, epochs=0.3).report
    assert "missed" in statuses(report)
    for before, after in itertools.pairwise(report["rounds"]):
        if before["status"] == "missed":
            assert before["budget_spent"] > 1 and not before["returned"]
            assert after["nonzero"] > before["nonzero"]
    assert report["metrics"]["holdout"]["pruned"]["loss"] <= 1.1 * report["metrics"]["holdout"]["dense"]["loss"]


@pytest.mark.parametrize(("goal", "rate"), [({"budget": "accuracy:2pt"}, 1e3), ({"target": "10x"}, 1e36)])
def test_a_learning_rate_that_wrecks_the_model_leaves_the_result_of_no_retraining(mlp, data, goal, rate):
    result = retrained(mlp, data, **goal, optimizer="sgd", learning_rate=rate, clip_norm=0)
    assert statuses(result.report) == ["diverged"]
    assert any("diverged in round 1" in warning for warning in result.report["warnings"])
    assert result.report["size"]["compression"] > 3
    assert accuracy(result.model, *data) > accuracy(mlp, *data) - 0.05


@pytest.mark.parametrize("goal", [{"budget": "accuracy:5pt"}, {"target": "30x"}])
def test_training_that_diverges_later_keeps_the_last_good_round(mlp, data, monkeypatch, goal):
    share, begin, begun = Schedule.share_of_peak, rounds.Rounds._begin, []
    monkeypatch.setattr(rounds.Rounds, "_begin", lambda *each: begun.append(each[1]) or begin(*each))
    monkeypatch.setattr(Schedule, "share_of_peak", lambda *each: share(*each) if len(begun) < 2 else torch.nan)
    result = retrained(mlp, data, **goal)
    assert statuses(result.report) == ["recovered", "diverged"]
    if "target" in goal:
        assert result.report["size"]["prunable"]["nonzero"] == 1824 // 30
        assert accuracy(result.model, *data) > 0.6
    else:
        assert result.report["rounds"][0]["returned"]


def test_a_target_is_met_exactly_with_less_loss_and_units_with_no_output_lose_their_bias(mlp, data):
    once, result = quick(mlp, data, target="30x").report, retrained(mlp, data, target="30x")
    report = result.report
    assert report["size"]["prunable"]["nonzero"] == 1824 // 30
    assert report["rounds"][-1]["returned"]
    assert report["metrics"]["holdout"]["pruned"]["loss"] < once["metrics"]["holdout"]["pruned"]["loss"]
    assert all(each["used_labels"] for each in report["rounds"])
    unread = ~result.model[4].weight.any(0)
    assert unread.any() and not result.model[2].bias[unread].any()


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd"},
        {"optimizer": "Adam", "learning_rate": 0.01, "train_batch_size": 64, "time_limit": "1h", "rounds": 1},
        {"search": "classic", "generations": 10},
        {"search": "rules", "groups": "single"},
        {"confidence": 0.9},
    ],
    ids=str,
)
def test_retraining_pays_under_other_settings(mlp, data, options):
    same = {name: value for name, value in options.items() if name in ("search", "generations", "groups", "confidence")}
    if str(same) not in _WITHOUT_RETRAINING:
        _WITHOUT_RETRAINING[str(same)] = quick(mlp, data, "accuracy:3pt", **same).report["size"]["compression"]
    report = retrained(mlp, data, "accuracy:3pt", **{"rounds": 2} | options).report
    assert report["size"]["compression"] > _WITHOUT_RETRAINING[str(same)]
    assert report["metrics"]["holdout"]["lost"]["accuracy"].get("bound", 0) <= 0.03


def test_under_confidence_there_are_checkpoints_without_retraining_to_fall_back_on(mlp, data):
    ladder = retrained(mlp, data, "accuracy:3pt", confidence=0.95, rounds=1).report["ladder"]
    assert sum(1.1 < each["compression"] < 6 for each in ladder) >= 2


def test_only_the_epochs_that_the_time_limit_allowed_are_reported(mlp, data):
    report = retrained(mlp, data, time_limit="2s", epochs=10**5).report
    assert report["time_limit_reached"] and report["epochs_trained"] < 10**4


def test_the_inputs_zeros_and_excluded_tensors_stay_as_they_are(mlp, data):
    first = retrained(mlp, data, target="3x", rounds=1, epochs=0.5).model
    second = retrained(first, data, target="12x", exclude="4.*", rounds=2)
    assert second.report["rounds"][-1]["returned"]
    for before, after in zip(first.parameters(), second.model.parameters(), strict=True):
        assert not after[before == 0].any()
    torch.testing.assert_close(second.model[4].state_dict(), first[4].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batchnorm_statistics_are_retrained_and_exported_as_they_were_scored(dtype):
    train, data = blobs(1000, 0, (1, 8, 8)), blobs(600, 1, (1, 8, 8))
    model = trained(models.cnn, *train).to(dtype)
    result = retrained(model, data, target="20x", train=train, rounds=2)
    last = result.report["rounds"][-1]
    assert last["returned"] and last["search"] == pytest.approx(result.report["metrics"]["search"]["pruned"], rel=1e-6)
    assert not torch.equal(result.model[1].running_var, model[1].running_var)
    assert {parameter.dtype for parameter in result.model.parameters()} == {dtype}


def test_regression_is_retrained():
    x = torch.randn(3000, 12)
    y = 100 * (x[:, :1] * x[:, 1:2]).tanh()
    model = trained(lambda: models.mlp(outputs=1), x[:2000], y[:2000], steps=600)
    options = {"data": (x[2000:], y[2000:]), "target": "15x"}
    reports = quick(model, **options).report, retrained(model, **options, train=(x[:2000], y[:2000])).report
    assert reports[1]["metrics"]["holdout"]["pruned"]["mse"] < 0.8 * reports[0]["metrics"]["holdout"]["pruned"]["mse"]


def test_running_text_is_retrained(tmp_path):
    job = texts.plain_job(tmp_path) | {"budget": None, "target": "10x"}
    train = texts.write(tmp_path / "train.txt", texts.sentences(1500, seed=0))
    reports = quick(**job, train=train).report, retrained(**job, train=train, epochs=4, rounds=2).report
    assert reports[1]["metrics"]["holdout"]["pruned"]["loss"] < reports[0]["metrics"]["holdout"]["pruned"]["loss"]


def test_wrong_training_labels_are_left_out_with_a_warning(mlp, data):
    report = retrained(mlp, data, target="4x", train=(TRAIN[0], TRAIN[1].roll(1)), rounds=1, epochs=0.2).report
    assert not report["rounds"][0]["used_labels"]
    assert any("labels were not trained on" in warning for warning in report["warnings"])


def test_neither_held_out_rows_nor_test_data_has_a_say(mlp, data):
    holdout = blobs(600, seed=2)
    leaky = tuple(torch.cat(pair) for pair in zip(TRAIN, holdout, strict=True))
    first = retrained(mlp, data, holdout=holdout, train=leaky, rounds=2, epochs=0.5)
    second = retrained(mlp, data, holdout=holdout, train=leaky, rounds=2, epochs=0.5, test=blobs(100, seed=3))
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    assert any("600 rows of train also occur in the held-out data" in each for each in first.report["warnings"])
    spoilt = retrained(mlp, data, holdout=(holdout[0], holdout[1].roll(1)), train=leaky, rounds=2, epochs=0.5)
    assert [each["search"] for each in spoilt.report["rounds"]] == [each["search"] for each in first.report["rounds"]]


@given(st.floats(-1, 1), st.floats(0, 1), st.integers(0, 9))
def test_a_round_that_leaves_more_of_the_budget_is_followed_by_a_longer_step(spent, less, rounds_left):
    step = rounds.step_after_recovery(spent, rounds_left)
    assert 0 < step <= rounds.step_after_recovery(spent - less, rounds_left) <= math.log(2)
    assert step <= rounds.step_after_recovery(spent, rounds_left + 1)


@given(st.floats(0.01, 1), st.floats(-1, 1), st.floats(1.001, 100) | st.just(math.inf))
def test_a_miss_is_followed_by_a_shorter_step(step, spent_before, spent):
    assert 0.3 * step < rounds.step_after_miss(step, spent_before, spent) < 0.75 * step


@pytest.mark.parametrize("count", [1, 2, 7])
def test_ever_shorter_steps_end_at_the_target(count):
    cost, steps = 1000, []
    for left in range(count, 0, -1):
        steps.append(math.log(cost / next_cost(cost, 20, left)))
        cost *= math.exp(-steps[-1])
    assert cost == pytest.approx(20) and steps == sorted(steps, reverse=True)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"epochs": 1}, "epochs: retraining needs training data"),
        ({"rounds": 2, "train": "t"}, "rounds: applies to retraining, but epochs is 0"),
        ({"learning_rate": 0.1}, "learning_rate: applies to retraining"),
        ({"epochs": 1, "train": "t", "optimiser": "sgd"}, "Did you mean 'optimizer'"),
    ],
)
def test_settings_that_could_not_take_effect_are_refused(fields, problem):
    with pytest.raises(SpecError, match=problem):
        JobSpec(model="builtin:mlp", data="d", target="2x", **fields)
