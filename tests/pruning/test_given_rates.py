import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evoprune import JobSpec, SpecError
from evoprune.pruning.job import preparation
from evoprune.pruning.spec.coercion import rates_in
from tests.parts import prepare
from tests.support import blobs, quick, rates


@pytest.mark.parametrize("options", [{}, {"structure": "channels"}, {"minimize": "macs"}, {"search": "classic"}])
def test_a_point_of_the_frontier_is_built_as_it_was_scored(mlp, data, tmp_path, options):
    options |= {"distill_steps": 10}
    for point in (frontier := quick(mlp, data, **options).report["frontier"])[:: max(len(frontier) - 1, 1)]:
        (tmp_path / "point.json").write_text(json.dumps(point))
        report = quick(mlp, data, rates=tmp_path / "point.json", **options).report
        assert report["size"]["pruned"]["nonzero"] == point["nonzero"]
        assert report["metrics"]["search"]["pruned"] == pytest.approx(point["search"])
        assert (report["search"]["generations"], report["search"]["evaluations"]) == (0, 1)


def test_a_whole_report_gives_its_result_again(mlp, data, tmp_path):
    first = quick(mlp, data)
    again = quick(mlp, data, rates=first.save(tmp_path / "first") / "report.json")
    assert again.report["verdict"] == "verified"
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_that_was_pruned_from_a_trunk_is_built_through_it_again(mlp, data, tmp_path):
    def weights(**options):
        return quick(mlp, data, distill_steps=30, seed=first.report["spec"]["seed"], **options).model.state_dict()

    jobs = (quick(mlp, data, distill_steps=30, seed=seed) for seed in range(8))
    first = next(each for each in jobs if each.report["trunk"])
    point = next(each for each in first.report["frontier"] if each["trunk"])
    whole = first.save(tmp_path / "first") / "report.json"
    torch.testing.assert_close(weights(rates=whole), first.model.state_dict(), rtol=0, atol=0)

    branch, trunk, direct = (weights(rates=each) for each in (point, point["trunk"], point["rates"]))
    torch.testing.assert_close(weights(rates=point["rates"], trunk=point["trunk"]), branch, rtol=0, atol=0)
    for name in point["rates"]:
        assert not branch[name][trunk[name] == 0].any()
        assert branch[name].count_nonzero() == direct[name].count_nonzero()
    assert not branch["0.weight"].equal(direct["0.weight"])


def test_nothing_is_pruned_from_a_trunk_that_was_cut_short(mlp, data, monkeypatch):
    point = {"rates": {"0.weight": 0.93, "2.weight": 0.96}, "trunk": {"0.weight": 0.92, "2.weight": 0.95}}
    assert quick(mlp, data, rates=point, distill_steps=100).report["trunk"]
    plan = preparation.make_plan
    monkeypatch.setattr(preparation, "make_plan", lambda *given: replace(plan(*given), extra_refit_seconds=1e6))
    report = quick(mlp, data, rates=point, distill_steps=100, time_limit="1h").report
    assert (report["trunk"], report["time_limit_reached"]) == (None, True)
    assert any("cannot be pruned from it" in each for each in report["warnings"])


def test_a_trunk_that_does_not_fit_is_named(mlp, data):
    wanted = {"0.weight": 0.5, "2.weight": 0.5, "4.weight": 0.5}
    report = quick(mlp, data, rates=wanted, trunk=wanted | {"0.weight": 0.9}, distill_steps=5).report
    assert report["trunk"] is None
    assert any("cannot be pruned from it" in each for each in report["warnings"])
    with pytest.raises(SpecError, match=r"trunk: .* Did you mean '0\.weight'"):
        quick(mlp, data, rates=wanted, trunk={"0.wieght": 0.1})
    undistilled = quick(mlp, data, rates=wanted, trunk=dict.fromkeys(wanted, 0.4)).report
    assert any("cannot be pruned from it" in each for each in undistilled["warnings"])
    with pytest.raises(SpecError, match="fraction removed"):
        quick(mlp, data, rates={"rates": wanted, "trunk": {"0.weight": 4}})
    with pytest.raises(SpecError, match="trunk: applies to given rates"):
        quick(mlp, data, trunk=wanted)


def test_rates_that_miss_the_budget_are_built_but_not_called_verified(mlp, data):
    report = quick(mlp, data, rates={"0.weight": 0.99, "2.weight": 0.99}).report
    assert report["verdict"] == "measured"
    assert rates(report) == pytest.approx({"0.weight": 0.99, "2.weight": 0.99, "4.weight": 0}, abs=0.002)
    assert (
        sum("miss the budget accuracy:2pt" in each or "given for 4.weight" in each for each in report["warnings"]) == 2
    )


def test_rounds_lead_up_to_the_rates(mlp, data):
    wanted = {"0.weight": 0.75, "2.weight": 0.9375, "4.weight": 0.5}
    report = quick(mlp, data, rates=wanted, train=blobs(600, seed=2), rounds=2, epochs=2).report
    assert rates(report) == pytest.approx(wanted, abs=0.002)
    assert (len(report["rounds"]), report["search"]["generations"]) == (2, 0)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"0.wieght": 0.5}', "Did you mean '0.weight'"),
        ('{"0.weight": 90}', "fraction removed"),
        ('{"0.weight": 0}', "remove nothing"),
        ("[0.5, 0.5, 0.5]", "one point of a report's frontier"),
        ('{"0.weight": 0.5, "0.weight": 0.9}', "given twice"),
        ("null", "one point of a report's frontier"),
        ('{"0.weight": 0.', "does not read as"),
    ],
)
def test_bad_rates_are_named(mlp, data, tmp_path, content, words):
    (tmp_path / "rates.json").write_text(content)
    with pytest.raises(SpecError, match=f"^rates: .*{words}"):
        prepare(mlp, data, rates=tmp_path / "rates.json")


def test_rates_need_no_budget_and_take_no_target():
    assert JobSpec(model="builtin:mlp", data="d", rates='{"a": 0.5}').rates == {"a": 0.5}
    with pytest.raises(SpecError, match="already set the size"):
        JobSpec(model="builtin:mlp", data="d", rates="point.json", target="2x")


names = st.sampled_from(["rates", "groups", "name", "rate", "a"])
leaves = st.none() | st.booleans() | st.floats() | st.text(max_size=3)


@given(st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3)))
def test_any_document_gives_rates_or_a_clear_error(document):
    try:
        found = rates_in(document)
    except SpecError:
        return
    assert found and all(0 <= rate < 1 for rate in found.values())
