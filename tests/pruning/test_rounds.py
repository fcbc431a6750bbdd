import itertools

import pytest
import torch
from torch import nn

from evoprune import JobSpec, SpecError
from evoprune.pruning.retraining import rounds
from evoprune.pruning.retraining.optimiser import Entries, Optimiser
from evoprune.pruning.tasks.kinds import Classification
from evoprune.pruning.tasks.language import LanguageModel
from tests import models, texts
from tests.support import accuracy, blobs, quick, trained

TRAIN = blobs(2000, seed=0)


def retrained(model, data, budget=None, **options):
    return quick(model, data, budget, **{"train": TRAIN, "rounds": 3, "epochs": 2} | options)


def statuses(report):
    return [each["status"] for each in report["rounds"]]


@pytest.mark.parametrize("train", [TRAIN, TRAIN[0]], ids=["labelled", "unlabelled"])
def test_rounds_prune_further_within_the_same_budget(mlp, data, train):
    holdout = blobs(2000, seed=2)
    once, result = quick(mlp, data, holdout=holdout, train=train), retrained(mlp, data, holdout=holdout, train=train)
    report = result.report
    assert report["size"]["compression"] > 1.5 * once.report["size"]["compression"]
    assert accuracy(mlp, *holdout) - accuracy(result.model, *holdout) <= 0.02 + 1e-9
    assert [each["round"] for each in report["rounds"]] == [1, 2, 3]
    assert sorted(point["round"] for point in report["frontier"] if "round" in point) == [1, 2, 3]
    assert {each["used_labels"] for each in report["rounds"]} == {train is TRAIN}
    assert report["size"]["pruned"]["nonzero"] in [trial["nonzero"] for trial in report["ladder"]]


@pytest.mark.parametrize("structure", ["weights", "channels", "2:4"])
def test_a_first_round_that_comes_close_is_trained_further(mlp, data, monkeypatch, structure):
    starts, train = [], rounds.Rounds._train
    monkeypatch.setattr(rounds.Rounds, "_train", lambda *each: starts.append(each[1].path.stem) or train(*each))
    monkeypatch.setattr(rounds.Rounds, "_status", lambda self, *_: "missed" if self._number == 1 else "recovered")
    monkeypatch.setattr(rounds.pace, "NEAR_MISS", float("inf"))
    report = retrained(mlp, data, structure=structure, rounds=2, epochs=1).report
    first, second = report["rounds"]
    assert (starts, first["rates"], first["returned"]) == (["start", "round-1"], second["rates"], False)
    assert report["verdict"] == "verified"


def test_a_round_that_misses_is_tried_more_gently_and_never_returned(mlp, data, monkeypatch):
    monkeypatch.setattr(rounds.pace, "NEAR_MISS", 1)
    report = retrained(mlp, data, "loss:10%", rounds=6, epochs=0.3).report
    assert "missed" in statuses(report)
    for before, after in itertools.pairwise(report["rounds"]):
        if before["status"] == "missed":
            assert before["budget_spent"] > 1 and not before["returned"]
            assert after["nonzero"] > before["nonzero"]
    assert report["metrics"]["holdout"]["pruned"]["loss"] <= 1.1 * report["metrics"]["holdout"]["dense"]["loss"]


@pytest.mark.parametrize("goal", [{"budget": "accuracy:2pt"}, {"target": "10x"}])
@pytest.mark.parametrize("rate", [1e3, 1e36])
def test_a_learning_rate_that_wrecks_the_model_leaves_the_result_of_no_retraining(mlp, data, goal, rate):
    result = retrained(mlp, data, **goal, optimizer="sgd", learning_rate=rate, clip_norm=0)
    assert statuses(result.report) == ["diverged"]
    assert any("diverged in round 1" in warning for warning in result.report["warnings"])
    assert result.report["size"]["compression"] > 3
    assert accuracy(result.model, *data) > accuracy(mlp, *data) - 0.05


@pytest.mark.parametrize("goal", [{"budget": "accuracy:5pt"}, {"target": "30x"}])
def test_training_that_diverges_later_keeps_the_last_good_round(mlp, data, monkeypatch, goal):
    step, begin, begun = Optimiser.step, rounds.Rounds._begin, []
    monkeypatch.setattr(rounds.Rounds, "_begin", lambda *each: begun.append(each[1]) or begin(*each))
    monkeypatch.setattr(Optimiser, "step", lambda self, g, share: step(self, g, share if len(begun) < 2 else torch.nan))
    result = retrained(mlp, data, **goal)
    assert statuses(result.report) == ["recovered", "diverged"]
    if "target" in goal:
        assert result.report["size"]["prunable"]["nonzero"] == 1824 // 30
        assert accuracy(result.model, *data) > 0.6
    else:
        assert result.report["rounds"][0]["returned"]


def test_a_target_is_met_exactly_and_with_less_loss(mlp, data):
    once, report = quick(mlp, data, target="30x").report, retrained(mlp, data, target="30x").report
    assert report["size"]["prunable"]["nonzero"] == 1824 // 30
    assert report["rounds"][-1]["returned"]
    assert report["metrics"]["holdout"]["pruned"]["loss"] < once["metrics"]["holdout"]["pruned"]["loss"]


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd"},
        {"optimizer": "Adam", "learning_rate": 0.01, "train_batch_size": 64},
        {"search": "classic", "generations": 10},
        {"search": "rules", "groups": "single"},
        {"confidence": 0.9},
        {"time_limit": "1h", "rounds": 1},
    ],
    ids=str,
)
def test_retraining_pays_under_other_settings(mlp, data, options):
    same = {name: value for name, value in options.items() if name in ("search", "generations", "groups", "confidence")}
    once, report = (
        quick(mlp, data, "accuracy:3pt", **same).report,
        retrained(mlp, data, "accuracy:3pt", **options).report,
    )
    assert report["size"]["compression"] > once["size"]["compression"]
    assert report["metrics"]["holdout"]["lost"]["accuracy"].get("bound", 0) <= 0.03


def test_under_confidence_there_are_rungs_without_retraining_to_fall_back_on(mlp, data):
    ladder = retrained(mlp, data, "accuracy:3pt", confidence=0.95, rounds=1).report["ladder"]
    assert sum(1.1 < rung["compression"] < 6 for rung in ladder) >= 2


def test_only_the_epochs_that_the_time_limit_allowed_are_reported(mlp, data):
    report = retrained(mlp, data, time_limit="3s", epochs=10**5).report
    assert report["time_limit_reached"] and report["epochs_trained"] < 10**4


def test_the_inputs_zeros_and_excluded_tensors_stay_as_they_are(mlp, data):
    first = retrained(mlp, data, target="3x", rounds=1).model
    second = retrained(first, data, target="12x", exclude="4.*", rounds=2)
    assert second.report["rounds"][-1]["returned"]
    for before, after in zip(first.parameters(), second.model.parameters(), strict=True):
        assert not after[before == 0].any()
    torch.testing.assert_close(second.model[4].state_dict(), first[4].state_dict(), rtol=0, atol=0)


def test_units_with_no_output_lose_their_bias(mlp, data):
    model = retrained(mlp, data, target="30x").model
    unread = ~model[4].weight.any(0)
    assert unread.any() and not model[2].bias[unread].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batchnorm_statistics_are_retrained_and_exported_as_they_were_scored(dtype):
    train, data = blobs(1000, 0, (1, 8, 8)), blobs(600, 1, (1, 8, 8))
    model = trained(models.cnn, *train).to(dtype)
    result = retrained(model, data, target="20x", train=train, rounds=2)
    last = result.report["rounds"][-1]
    assert last["returned"] and last["search"] == result.report["metrics"]["search"]["pruned"]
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
    report = retrained(mlp, data, train=(TRAIN[0], TRAIN[1].roll(1)), rounds=1).report
    assert not report["rounds"][0]["used_labels"]
    assert any("labels were not trained on" in warning for warning in report["warnings"])


def test_neither_held_out_rows_nor_test_data_nor_the_number_of_processes_has_a_say(mlp, data):
    holdout = blobs(600, seed=2)
    leaky = tuple(torch.cat(pair) for pair in zip(TRAIN, holdout, strict=True))
    first = retrained(mlp, data, holdout=holdout, train=leaky, rounds=2)
    second = retrained(mlp, data, holdout=holdout, train=leaky, rounds=2, test=blobs(100, seed=3), workers=2)
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    assert any("600 rows of train also occur in the held-out half" in each for each in first.report["warnings"])
    spoilt = retrained(mlp, data, holdout=(holdout[0], holdout[1].roll(1)), train=leaky, rounds=2)
    assert [each["search"] for each in spoilt.report["rounds"]] == [each["search"] for each in first.report["rounds"]]


@pytest.mark.parametrize(("kind", "twin"), [("adamw", torch.optim.AdamW), ("sgd", torch.optim.SGD)])
def test_the_optimiser_steps_as_torchs_does_on_the_kept_entries(kind, twin):
    ours = torch.randn(4, 5) * (torch.rand(4, 5) < 0.5)
    mask, theirs = ours != 0, nn.Parameter(ours.clone())
    optimiser = Optimiser([Entries(ours, mask.flatten().nonzero().flatten(), 0.1, 0.0)], kind, clip_norm=1.0)
    options = {"betas": (0.9, 0.99)} if kind == "adamw" else {"momentum": 0.9}
    reference = twin([theirs], lr=0.1, weight_decay=0, **options)
    for gradient in torch.randn(10, 4, 5):
        theirs.grad = gradient * mask
        nn.utils.clip_grad_norm_([theirs], 1.0)
        reference.step()
        optimiser.step([gradient], 1.0)
    torch.testing.assert_close(ours, theirs.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("task", "shape"), [(Classification(5), (7,)), (LanguageModel(5), (7, 3))])
def test_a_lessons_gradient_is_that_of_distillation_mixed_with_the_labels(task, shape):
    outputs, dense, y = torch.randn(*shape, 5, requires_grad=True), torch.randn(*shape, 5), torch.randint(5, shape)
    y[0] = -100
    real, heat, entropy = y != -100, task.temperature, nn.functional.cross_entropy
    loss = 0.7 * heat * entropy(outputs[real] / heat, (dense[real] / heat).softmax(1)) + 0.3 * entropy(
        outputs[real], y[real]
    )
    scores, slope = task.lesson(outputs, dense, y, labelled=True)
    torch.testing.assert_close(torch.autograd.grad(scores, outputs, slope), torch.autograd.grad(loss, outputs))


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
