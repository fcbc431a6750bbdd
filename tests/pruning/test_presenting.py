from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoprune.pruning.job.journal import Journal
from evoprune.pruning.report.comparing import compare_reports
from evoprune.pruning.report.summary import summarize
from evoprune.pruning.report.wording import change
from evoprune.pruning.runtime.events import Event
from evoprune.pruning.runtime.snapshots import Snapshot
from evoprune.service import progress
from tests import hub
from tests.compatibility.stored import read
from tests.support import blobs, quick


def generation(number, most=100, round=1):
    data = {"round": round, "rounds": 1, "generations": most, "member_fitness": [1.0] * 100, "gain": "2x"}
    return Event("search", "generation", "", number, data)


def test_the_headline_and_the_chart_agree_with_the_report(mlp, data):
    report = quick(mlp, data, budget="loss:20%").report
    summary, holdout = summarize(report), report["metrics"]["holdout"]
    lost = 100 * (holdout["pruned"]["loss"] / holdout["dense"]["loss"] - 1)
    assert summary.headline.startswith(f"{report['size']['compression']:.1f}x fewer weights ")
    assert summary.headline.endswith(" loss on 600 held-out examples")
    (result,) = (each for each in summary.charts["points"] if each["kind"] == "result")
    size = summary.charts["plan"]["size"]
    assert result["loss"] == pytest.approx(lost) and summary.charts["plan"]["loss"]["budget"] == 20
    assert size["whole"] / (size["fixed"] + result["cost"]) == pytest.approx(report["size"]["compression"])

    for pruned, words in ((0.893, "for 0.7 points of accuracy"), (0.91, "with no loss of accuracy")):
        report["spec"]["budget"], holdout["dense"]["accuracy"], holdout["pruned"]["accuracy"] = (
            ["accuracy:1pt"],
            0.9,
            pruned,
        )
        holdout["lost"]["accuracy"]["estimate"] = 0.9 - pruned
        assert words in summarize(report).headline


def test_a_score_where_lower_is_better_is_charted_as_a_loss(mlp, data):
    def errors(outputs, y):
        return (outputs.argmax(1) != y).float()

    report = quick(mlp, data, target="30x", score=errors, higher_is_better=False).report
    report["spec"]["budget"] = ["score:0.01abs"]
    assert "more score" in summarize(report).headline


def test_a_miss_names_the_budget_and_a_retrained_point_its_own_size(mlp, data):
    report = quick(mlp, data, budget=["accuracy:30pt", "loss:20%"], train=blobs(600, seed=2), epochs=1).report
    summary = summarize(report)
    assert "misses loss:20%" in [row[-1] for row in summary.tables["frontier"].rows]
    assert [each["size"] for each in summary.charts["points"] if each["kind"] == "result"] == [
        report["size"]["compression"]
    ]


@pytest.mark.parametrize("name", ["search", "rounds", "channels"])
def test_a_report_of_an_earlier_release_is_still_shown(name):
    report = read(f"runs/{name}/report.json")
    summary = summarize(report)
    assert f"{report['size']['compression']:.1f}x fewer weights" in summary.headline
    assert len(summary.tables["groups"].rows) == len(report["groups"])
    assert [each["kind"] for each in summary.charts["points"]].count("result") == 1


@pytest.mark.parametrize(
    ("budget", "confidence", "words"),
    [(["accuracy:3pt"], 0.95, "bound on its held-out loss at 95%"), (["accuracy:3pt"], 0.5, "on both"), ([], 0.9, "")],
)
def test_the_frontier_says_how_its_points_were_judged(budget, confidence, words):
    report = read("runs/search/report.json")
    report["spec"] |= {"budget": budget, "confidence": confidence}
    notes = summarize(report).tables["frontier"].notes
    assert len(notes) == len(budget) and words in "".join(notes)


def test_a_wide_miss_is_a_multiple_of_the_budget_and_no_change_has_no_minus():
    report = read("runs/search/report.json")
    report["verdict"], report["spec"]["budget"] = "measured", ["accuracy:1pt"]
    report["metrics"]["holdout"]["lost"]["accuracy"]["estimate"] = 0.65
    assert summarize(report).budgets[0].words.endswith("allows 1 point, and the loss is 65 times that.")
    assert (change("loss", 1, 0.99999), change("accuracy", 0.9, 0.89999)) == ("+0.0%", "+0.00 points")


def test_a_headline_in_bytes_also_gives_the_onnx_file_that_is_served():
    report = read("runs/search/report.json")
    report["spec"] |= {"minimize": "bytes", "runtime": "onnx"}
    report["size"]["dense"]["bytes"], report["size"]["pruned"]["bytes"] = 15_000, 500
    report["comparison"] = {"dense": {"bytes": 16_000}, "pruned": {"bytes": 4_000}}
    summary = summarize(report)
    assert summary.headline.startswith("30.0x smaller when packed (model.onnx is 4.0x smaller) ")
    assert summary.beside.rows[-1][2] == "4 kB (4.0x smaller)" and summary.beside.notes[-1].endswith("500 bytes.")
    notes = compare_reports({"a": read("runs/search/report.json"), "b": report}).notes
    assert notes[-1].startswith("The size of 2 is the packed file's.")


@pytest.mark.parametrize("structure", ["weights", "channels"])
def test_the_lines_that_load_a_hugging_face_model_work(tmp_path, monkeypatch, structure):
    table = hub.write_table(tmp_path / "valid.csv", hub.reviews(200, seed=1))
    result = quick(
        hub.saved(hub.classifier(), tmp_path / "dense"), table, target="2x", structure=structure, search="rules"
    )
    monkeypatch.chdir(result.save(tmp_path / "out"))
    monkeypatch.syspath_prepend(".")
    exec(summarize(result.report).loading, names := {})
    nonzero = sum(int(each.count_nonzero()) for each in names["model"].parameters())
    assert nonzero == result.report["size"]["pruned"]["nonzero"]


def test_the_time_left_counts_the_generations_to_come(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    free, limited = progress.Progress(), progress.Progress(limit_seconds=60)
    for number in (1, 11):
        now[0] = float(number)
        left = [each.after(generation(number, most=1000))["seconds_left"] for each in (free, limited)]
    assert left == [989, 49]


@pytest.mark.parametrize(
    "options", [{"structure": "channels", "distill_steps": None}, {"epochs": 1, "rounds": 2}], ids=str
)
def test_progress_follows_a_job_through_several_attempts(mlp, data, options, monkeypatch):
    events = []
    monkeypatch.setattr("evoprune.service.library.show_progress", lambda _: nullcontext(events.append))
    quick(mlp, data, train=blobs(200, 2), effort="quick", generations=1, **options)
    followed = progress.Progress()
    done = [followed.after(each)["done"] for each in [*events[:-2], *events]]
    assert any("round" in each.data for each in events) and done == sorted(done) and done[-1] > 0.9


@pytest.mark.parametrize(("gain", "hedge"), [("18.0x smaller file", "about "), ("18.0x fewer weights", "")])
def test_the_best_so_far_is_exact_only_where_the_result_will_agree(gain, hedge):
    event = Event("verify", "rung", "", None, {"cost": 1, "gain": gain, "within_budget": True})
    assert progress.Progress().after(event)["best"] == f"{hedge}{gain}, verified"


@given(st.integers(1, 150), st.integers(1, 3), st.integers(0, 5))
def test_a_long_or_resumed_search_leaves_a_short_history_in_order(generations, rounds, repeated):
    journal = Journal(lambda _: None, Snapshot(), Mock())
    for round in range(1, rounds + 1):
        for number in [*range(1, min(repeated, generations) + 1), *range(1, generations + 1)]:
            journal.tell(generation(number, round=round))
    places = [(row["round"], row["generation"]) for row in journal.history]
    assert places == sorted(set(places)) and len(places) == min(40, generations * rounds)
    assert {(round, number) for round in range(1, rounds + 1) for number in (1, generations)} <= set(places)
