"""What a job promises at its defaults, and what it says where the data cannot support that."""

import re

import pytest
import torch

import evoprune
from evoprune.pruning.job import planning
from tests import hub, texts
from tests.parts import checked
from tests.support import accuracy, blobs, quick


def test_by_default_the_budget_is_a_bound_at_ninety_percent(mlp):
    holdout = blobs(4000, seed=2)
    result = evoprune.prune(
        mlp, blobs(1500, seed=1), "accuracy:2pt", holdout=holdout, workers=1, generations=3, distill_steps=20
    )
    report = result.report
    assert (report["verdict"], report["spec"]["confidence"], report["warnings"]) == ("verified", 0.9, [])
    assert report["size"]["compression"] > 5

    x, y = holdout
    lost = (mlp(x).argmax(1) == y).double() - (result.model(x).argmax(1) == y).double()
    (budget,) = report["budgets"]
    margin = 1.2816 * float(lost.std()) / 4000**0.5
    assert budget == {
        "metric": "accuracy",
        "allowed": 0.02,
        "used": pytest.approx(float(lost.mean())),
        "bound": pytest.approx(float(lost.mean()) + margin, abs=0.15 * margin),
        "held": True,
    }
    assert budget["bound"] == report["metrics"]["holdout"]["lost"]["accuracy"]["bound"] <= 0.02
    unseen = blobs(50_000, seed=3)
    assert accuracy(mlp, *unseen) - accuracy(result.model, *unseen) <= 0.02


def test_under_a_bound_checkpoints_are_tested_in_order_up_to_the_first_miss(mlp):
    report = quick(mlp, blobs(6000, seed=1), confidence=0.95).report
    *passed, missed = ladder = report["ladder"]
    assert all(each["within_budget"] for each in passed) and not missed["within_budget"]
    assert [each["nonzero"] for each in ladder] == sorted((each["nonzero"] for each in ladder), reverse=True)
    assert report["size"]["pruned"]["nonzero"] == passed[-1]["nonzero"] < 1.2 * missed["nonzero"]
    lost = report["metrics"]["holdout"]["lost"]["accuracy"]
    assert lost["estimate"] < lost["bound"] <= 0.02


def test_every_budget_must_hold_and_an_estimate_is_called_one(mlp, data):
    both = quick(mlp, data, ["accuracy:10pt", "loss:3%"]).report
    dense, pruned = (both["metrics"]["holdout"][side] for side in ("dense", "pruned"))
    assert pruned["loss"] <= 1.03 * dense["loss"]
    assert [(each["metric"], each["bound"], each["held"]) for each in both["budgets"]] == [
        ("accuracy", None, True),
        ("loss", None, True),
    ]
    assert both["budgets"][1]["allowed"] == pytest.approx(0.03 * dense["loss"])
    assert both["budgets"][1]["used"] == pytest.approx(pruned["loss"] - dense["loss"])
    assert any("over it about as often as not" in note for note in both["notes"])
    assert both["size"]["compression"] < quick(mlp, data, "accuracy:10pt").report["size"]["compression"]


def test_a_stricter_held_out_half_decides(mlp, data):
    x, _ = blobs(20_000, seed=2)
    with torch.no_grad():
        top = mlp(x).topk(2)
    close_calls = (top.values[:, 0] - top.values[:, 1]).argsort()[:1500]
    strict = quick(mlp, data, holdout=(x[close_calls], top.indices[close_calls, 0])).report
    assert strict["metrics"]["holdout"]["pruned"]["accuracy"] >= 0.98
    assert strict["size"]["compression"] < 0.7 * quick(mlp, data).report["size"]["compression"]


def test_a_budget_that_the_data_cannot_resolve_is_warned_of_and_cannot_be_confirmed(mlp):
    result = quick(mlp, blobs(200, seed=1), "accuracy:0.1pt", confidence=0.95)
    assert "100 held-out examples cannot resolve the budget accuracy:0.1pt" in result.report["warnings"][0]
    assert result.report["verdict"] == "unchanged"
    assert [each["held"] for each in result.report["budgets"]] == [True]
    torch.testing.assert_close(result.model.state_dict(), mlp.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "words"), [(100, "no candidate is likely to pass"), (600, "takes up most")])
def test_the_warning_names_a_number_of_examples_that_would_do(mlp, data, rows, words):
    (warning,) = checked(mlp, data, "accuracy:1pt", holdout=blobs(rows, seed=2))
    assert f"{rows} held-out examples" in warning and words in warning
    needed = int(re.search(r"About ([\d,]+) would do", warning)[1].replace(",", ""))
    assert checked(mlp, data, "accuracy:1pt", holdout=blobs(needed, seed=2)) == []
    assert checked(mlp, data, "accuracy:1pt", holdout=blobs(needed // 2, seed=2)) != []


def test_a_budget_that_a_constant_answer_meets_is_warned_of(mlp, data):
    (warning,) = checked(mlp, data, "accuracy:80pt")
    assert "Always giving the same answer" in warning


@pytest.mark.parametrize("confidence", [0.5, 0.9])
def test_the_plan_for_slow_refits_holds_the_budget_with_few_checkpoints(tmp_path, monkeypatch, confidence):
    monkeypatch.setattr(planning, "_SLOW_REFIT_MACS", 0)
    model = hub.saved(hub.language_model(), tmp_path / "model")
    text = texts.write(tmp_path / "valid.txt", texts.sentences(400, seed=1))
    report = quick(model, text, "perplexity:5%", window=32, distill_steps=10, confidence=confidence).report
    holdout = report["metrics"]["holdout"]
    assert (report["verdict"], report["plan"]["search_refit_macs"]) == ("verified", 0)
    assert holdout["pruned"]["perplexity"] <= 1.05 * holdout["dense"]["perplexity"]
    assert report["size"]["compression"] > 1.5
    assert len(report["frontier"]) <= report["plan"]["max_checkpoints"] + 1 <= 7
