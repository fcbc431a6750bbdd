"""What a result says first: held or missed, and how it stands beside the dense model and plain int8."""

import copy

import pytest
import torch

from evoprune.pruning.job import plain_int8
from evoprune.pruning.job.journal import Journal
from evoprune.pruning.report.summary import summarize
from evoprune.pruning.runtime.events import Event
from evoprune.pruning.search.context import share_of_budget
from evoprune.service.cli.summary import print_summary
from evoprune.service.progress import Progress
from tests.compatibility.stored import read
from tests.support import accuracy, blobs, quick

RATES = {"0.weight": 0.9, "2.weight": 0.95, "4.weight": 0.75}


@pytest.fixture
def events(monkeypatch):
    told, tell = [], Journal.tell
    monkeypatch.setattr(Journal, "tell", lambda journal, event: (told.append(event), tell(journal, event)))
    return told


def test_a_built_point_that_misses_one_bound_names_that_one_everywhere(mlp, data, capsys):
    report = quick(mlp, data, ["accuracy:20pt", "loss:10%"], confidence=0.95, rates=RATES).report
    summary, holdout = summarize(report), report["metrics"]["holdout"]
    used, bound = (100 * holdout["lost"]["loss"][key] / holdout["dense"]["loss"] for key in ("estimate", "bound"))
    assert (report["verdict"], summary.outcome) == ("measured", "missed")
    assert [(each.budget, each.held) for each in summary.budgets] == [("accuracy:20pt", True), ("loss:10%", False)]
    assert summary.budgets[1].share == pytest.approx(bound / 10)
    assert summary.budgets[1].words.startswith(
        f"It raises loss by {used:.0f}%, with a bound of {bound:.0f}% at 95% confidence. The budget allows 10%"
    )
    (warning,) = (each for each in summary.warnings if "miss" in each)
    assert "accuracy" not in warning and "loss:10%" in warning and f"95% confidence is {bound:.0f}%" in warning
    assert report["ladder"][0]["missed"] == ["loss:10%"]
    assert [each["misses"] for each in summary.charts["points"] if each["kind"] == "result"] == [True]

    print_summary(report)
    printed = capsys.readouterr().out
    parts = "Missed a budget", "HELD accuracy:20pt", "MISSED loss:10%", "plain int8", "load_pruned", "non-zero"
    places = [printed.index(each) for each in parts]
    assert places == sorted(places)


def test_a_miss_on_the_search_data_alone_is_a_miss(mlp):
    x, _ = blobs(400, seed=3)
    given = {"rates": RATES, "method": "magnitude"}  # With no refit, other data gives the same weights.
    pruned = quick(mlp, blobs(400, seed=1), **given).model
    with torch.no_grad():  # Only the dense model is right on the search data, and only the pruned one on the rest.
        search, holdout = (x, mlp(x).argmax(1)), (x + 0.01, pruned(x + 0.01).argmax(1))
    report = quick(mlp, search, "accuracy:0.1pt", holdout=holdout, **given).report
    (line,) = summarize(report).budgets
    assert report["budgets"][0]["held"] and report["budgets"][0]["missed_elsewhere"]["on"] == "search"
    assert not line.held and line.share > 1 and line.words.startswith("It loses no accuracy. On the search data")
    assert any("on the search data, the loss is" in each for each in report["warnings"])
    del report["budgets"], report["ladder"][0]["missed"]  # as the first release wrote it
    assert summarize(report).budgets == [line]


def test_a_target_is_met_or_missed_in_plain_words():
    report = read("runs/channels/report.json")
    summary = summarize(report)
    assert (summary.outcome, summary.budgets) == ("measured", [])
    assert summary.headline.startswith("Met the target of 8x on the prunable layers: 8.8x fewer MACs")
    assert summary.beside.rows[2][-1] == "none (0.5 points better)"
    assert summary.figures[1].detail == "was 97.25%; at 95%, between 2.1 points better and 1.1 points worse"
    assert "MACs" in summary.glossary and "LAMP" not in summary.glossary
    for target, outcome in (("0.19ms", "measured"), ("0.18ms", "missed"), ("1.5kB", "missed"), ("20x", "missed")):
        report["spec"]["target"] = target
        assert summarize(report).outcome == outcome


def test_a_report_of_an_earlier_release_has_its_budget_and_no_invented_figure():
    report = read("runs/search/report.json")
    report["warnings"] = ["Twice.", "Twice."]
    summary = summarize(report)
    (line,) = summary.budgets
    assert line.words == "It loses 2 points of accuracy. The budget allows 3 points, and the loss takes 67% of that."
    assert summary.beside.rows[1] == ["plain int8", *["not measured"] * 3]
    assert summary.warnings == ["Twice."] and {"LAMP", "member", "search data"} <= summary.glossary.keys()


@pytest.mark.parametrize(
    ("used", "words", "share"),
    [
        (-0.0066, "It loses no accuracy. The budget allows 3 points.", 0),
        (0.03004, "It loses 3.004 points of accuracy. The budget allows 3 points, and the loss takes just over", 1.001),
        (None, "It has no accuracy that is a number.", None),
    ],
)
def test_a_gain_a_near_miss_and_no_number_are_worded_as_such(used, words, share):
    row = {"metric": "accuracy", "allowed": 0.03, "used": used, "bound": None, "held": share == 0}
    (line,) = summarize(read("runs/search/report.json") | {"budgets": [row]}).budgets
    assert line.words.startswith(words) and line.share == pytest.approx(share, abs=1e-3)
    assert share_of_budget(-0.22) == "none of the budget"


def test_every_kind_of_file_has_its_own_description():
    report = read("runs/search/report.json")
    words = {
        "model.onnx": "the result in fp32",
        "model.int8.onnx": "the result in int8",
        "model.onnx.data": "the weights of model.onnx",
        "model/config.json": "the architecture",
        "model/tokenizer_config.json": "tokenizer",
        "model/preprocessor_config.json": "how inputs are prepared",
        "model/1_Pooling/config.json": "sentence-transformers",
        "model/README.md": "Hugging Face folder",
    }
    files = summarize(report, words).files
    assert [name for name, each in words.items() if each not in files[name]] == []
    report["search"]["rates_from"], report["spec"]["runtime"] = "plain-int8", "onnx"
    files = summarize(report, ["packed.safetensors", "model.onnx"]).files
    assert [each.partition(" in ")[0] for each in files.values()] == [
        "plain int8, for onnxruntime",
        "the input's weights",
    ]


def test_plain_int8_is_scored_beside_any_result_and_only_sized_where_that_would_take_long(mlp, data, monkeypatch):
    holdout, rounded = blobs(3000, seed=5), copy.deepcopy(mlp)
    for weight in (each.data for each in rounded.parameters() if each.dim() == 2):
        step = weight.abs().amax(1, keepdim=True) / 127
        weight.copy_((weight / step).round() * step)
    scored = quick(mlp, data, holdout=holdout, rates=RATES).report["comparison"]["plain_int8"]
    lost = accuracy(mlp, *holdout) - accuracy(rounded, *holdout)
    assert scored["lost"]["holdout"]["accuracy"] == pytest.approx(lost, abs=1e-9)
    assert scored["lost"]["holdout"]["loss"] != 0 and scored["latency_ms"] is None

    monkeypatch.setattr(plain_int8, "_MOST_MODEL_BYTES", 1000)
    monkeypatch.setattr(plain_int8, "PlainInt8Weights", None)  # Nothing is rounded or written.
    report = quick(mlp, data, rates=RATES).report
    sized, table = report["comparison"]["plain_int8"], summarize(report).beside
    assert sized["bytes"] == report["size"]["dense"]["bytes"] - 3 * 1824 + 4 * (48 + 24 + 4) and sized["lost"] == {}
    assert table.rows[1][1::2] == ["not timed", "not measured"] and "bits: 8" in " ".join(table.notes)


@pytest.mark.parametrize("options", [{}, {"structure": "channels"}], ids=["weights", "macs"])
def test_the_best_so_far_the_frontier_and_the_headline_give_one_factor(mlp, data, events, options):
    summary, progress = summarize(quick(mlp, data, search="rules", **options).report), Progress()
    best = [progress.after(event)["best"] for event in events][-1]
    frontier = summary.tables["frontier"]
    gain = f"{frontier.rows[frontier.result_row][1]} {frontier.columns[1]}"
    assert best == f"{gain}, verified" and summary.headline.startswith(gain)


def test_the_best_so_far_is_never_one_that_has_been_ruled_out():
    def event(kind, cost, **data):
        data |= {"cost": cost, "gain": f"{100 // cost}x", "round": 2, "rounds": 3, "generations": 9}
        return Event("verify" if kind == "rung" else "search", kind, "", 1 if kind == "generation" else None, data)

    steps = [
        (event("generation", 4), "about 25x, not yet verified"),
        (event("round", 4, status="missed"), None),
        (event("round", 20, status="recovered"), "5x, not yet verified"),
        (event("round", 10, status="recovered"), "10x, not yet verified"),
        (event("round", 25, status="recovered"), "10x, not yet verified"),
        (event("rung", 10, within_budget=False), "5x, not yet verified"),
        (event("rung", 20, within_budget=True), "5x, verified"),
        (event("rung", 50, within_budget=True), "5x, verified"),
    ]
    progress = Progress()
    assert [progress.after(each)["best"] for each, _ in steps] == [best for _, best in steps]
