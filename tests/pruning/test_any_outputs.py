"""Jobs with no labels, on any module."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from evoprune import JobSpec, SpecError
from evoprune.pruning.job.preview import preview_job
from evoprune.pruning.report.summary import summarize
from tests.encoders import scores_of, write_lines
from tests.parts import checked, inputs_of, prepare
from tests.support import blobs, quick

X, Y = blobs(600, seed=1)
EXTRA = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Found:
    loss: torch.Tensor
    boxes: torch.Tensor
    more: dict


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(12, 32), nn.Linear(3, 32)
        self.boxes, self.depth = nn.Linear(32, 4), nn.Linear(32, 2)

    def forward(self, image, extra):
        hidden = (self.left(image) + self.right(extra)).relu()
        return Found(self.boxes(hidden).mean(), self.boxes(hidden), {"depth": self.depth(hidden), "name": "found"})


class FixedLength(nn.Module):
    """It takes six positions only, and leaves huge values at padding. Its output is six wide by chance."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 8, padding_idx=0), nn.Parameter(torch.randn(6, 8))
        self.layer = nn.Linear(8, 6)

    def forward(self, ids):
        states = self.layer(self.words(ids) + self.places)
        return torch.where(ids.unsqueeze(2) > 0, states, 1e4 * states)


def error_of(dense, pruned):
    dense, pruned = dense.detach(), pruned.detach()
    return float((pruned - dense).square().mean().sqrt() / dense.var(0).mean().sqrt())


def test_a_job_with_no_labels_holds_its_bound_on_new_inputs(mlp):
    result = quick(mlp, blobs(3000, seed=1)[0], "agreement:3pt", confidence=0.9, test=blobs(500, seed=2))
    report, x = result.report, blobs(20_000, seed=3)[0]
    (budget,) = report["budgets"]
    assert report["verdict"] == "verified" and report["size"]["compression"] > 1.2
    assert budget["metric"] == "agreement" and budget["used"] < budget["bound"] <= budget["allowed"] == 0.03
    assert (result.model(x).argmax(1) != mlp(x).argmax(1)).double().mean() < 0.035
    assert (
        "accuracy" in report["metrics"]["test"]["pruned"] and "accuracy" not in report["metrics"]["holdout"]["pruned"]
    )
    summary = summarize(report)
    assert "of the answers unchanged" in summary.headline
    assert "accuracy, test" in [row[0] for row in summary.tables["comparison"].rows]


@pytest.mark.parametrize(
    "options",
    [
        {"structure": "channels", "runtime": "onnx", "bits": 8, "minimize": "macs", "round_to": 1},
        {"structure": "2:4", "bits": 4, "target": "2x"},
        {"train": (X, EXTRA), "epochs": 1, "holdout": (-X, EXTRA)},
    ],
    ids=["onnx", "pattern", "retraining"],
)
def test_every_output_is_held_to_the_budget(options, older_exporter):
    model, budget = TwoInputs(), None if "target" in options else "output-error:20%"
    result = quick(model, {"image": X, "extra": EXTRA}, budget, ignore_outputs="loss", **options)
    report, before, after = result.report, model(X, EXTRA), result.model(X, EXTRA)
    assert report["spec"]["task"] == "outputs" and "output error" in summarize(report).headline
    errors = error_of(before.boxes, after.boxes), error_of(before.more["depth"], after.more["depth"])
    assert errors[0] == pytest.approx(report["metrics"]["holdout"]["pruned"]["output-error"], rel=0.3)
    if budget:
        allowed = {each["metric"]: each["allowed"] for each in report["budgets"]}
        assert allowed == {"output-error": 0.2, "output-error[more.depth]": 0.2} and 0 < max(errors) < 0.23


@pytest.mark.parametrize("options", [{"outputs": "more.*"}, {"ignore_outputs": ["boxes", "loss"]}])
def test_the_first_output_need_not_count(start, options):
    model = TwoInputs()
    started = start(model, (X, EXTRA), "output-error:20%", test=(X, EXTRA), **options)
    assert scores_of(started, {"boxes.weight": 0.9})[0] == {"output-error": 0}
    found, pruned = scores_of(started, {"depth.weight": 0.9})
    expected = error_of(model(X, EXTRA).more["depth"], pruned(X, EXTRA).more["depth"])
    assert found["output-error"] == pytest.approx(expected, rel=0.1)


def test_several_inputs_may_come_in_any_form(tmp_path):
    np.savez(tmp_path / "named.npz", extra=EXTRA.numpy(), image=X.numpy())
    loader = DataLoader(TensorDataset(X, EXTRA), batch_size=64)
    forms = [(X, EXTRA), (X, EXTRA, Y), ((X, EXTRA), Y), loader, str(tmp_path / "named.npz")]
    for form in forms:
        held = prepare(TwoInputs(), form, "output-error:5%").workload.splits["holdout"]
        x = held.collator.batch(held, slice(None)).x
        assert x.arrays["image"].equal(X[held.x]) and x.arrays["extra"].equal(EXTRA[held.x])


def test_padding_never_counts(start):
    model, ids = FixedLength(), torch.randint(1, 9, (400, 6))
    ids *= torch.arange(6) < torch.randint(3, 7, (400, 1))
    found, pruned = scores_of(start(model, ids, ["output-error:20%", "agreement:5pt"], test=ids), {"layer.weight": 0.5})
    before, after = model(ids)[ids > 0], pruned(ids)[ids > 0]
    assert found["output-error"] == pytest.approx(error_of(before, after), rel=0.1)
    assert found["agreement"] == pytest.approx(float((before.argmax(1) == after.argmax(1)).double().mean()))


class Tagger(nn.Module):
    """`blank` says what it leaves at padding, and `mask` is true there, against its name."""

    def __init__(self, blank):
        super().__init__()
        self.words, self.layer, self.blank = nn.Embedding(9, 8), nn.Linear(8, 4), blank

    def forward(self, ids, mask=None):
        scores = self.layer(self.words(ids))
        return scores if mask is None else self.blank(scores, mask.unsqueeze(2))


BLANKS = {
    "zeros": lambda scores, mask: scores * ~mask,
    "nan": lambda scores, mask: scores.masked_fill(mask, torch.nan),
    "probabilities": lambda scores, mask: scores.softmax(2) * ~mask,
    "trimmed": lambda scores, mask: scores[:, : (~mask).sum(1).max()],
    "one score": lambda scores, mask: (scores * ~mask)[..., 0],
}


@pytest.mark.parametrize("blank", BLANKS)
def test_padding_is_found_however_a_model_treats_it(start, blank):
    model, mask = Tagger(BLANKS[blank]), torch.arange(8) >= torch.randint(3, 7, (300, 1))
    x = torch.randint(1, 9, (300, 8)) * ~mask, mask
    found, pruned = scores_of(start(model, x, "kl:0.1abs", test=x, method="magnitude"), {"layer.weight": 0.5})
    before, after = (each(x[0])[~mask].detach() for each in (model, pruned))
    if blank == "one score":
        before, after = (nn.functional.pad(each[:, :1], (1, 0)) for each in (before, after))
    kl = nn.functional.kl_div(after.log_softmax(1), before.log_softmax(1), reduction="batchmean", log_target=True)
    assert found["kl"] == pytest.approx(float(kl), rel=1e-3)


def test_labels_of_test_that_do_not_fit_steer_nothing(mlp):
    jobs = [prepare(mlp, (X, Y), "agreement:3pt", test=(X, y)).workload.splits for y in (Y, -1 + 0 * Y)]
    assert jobs[0]["holdout"].x.equal(jobs[1]["holdout"].x) and jobs[1]["test"].y is None


def test_a_metric_names_its_task():
    assert prepare(nn.Conv2d(1, 3, 1), X.view(-1, 1, 3, 4), "mask-agreement:5pt").workload.task.name == "segmentation"
    ids, tags = torch.randint(1, 9, (200, 6)) * (torch.arange(6) < 4), ["O", "B-A", "I-A", "B-B", "I-B", "B-C"]
    task = prepare(FixedLength(), ids, "entity-agreement:5pt", classes=tags).workload.task
    assert task.name == "token-classification" and task.padding


@pytest.mark.parametrize(
    "options", [{}, {"runtime": "onnx", "structure": "channels", "minimize": "macs", "round_to": 1}]
)
def test_an_own_score_gets_the_outputs_as_the_model_gave_them(options, older_exporter):
    model = TwoInputs()
    y = model(X, EXTRA).more["depth"].detach()

    def score(outputs, y):
        assert isinstance(outputs, Found) and outputs.more["name"] == "found" and outputs.boxes.shape == (len(y), 4)
        return (outputs.more["depth"] - y).abs().mean(1)

    own = {"score": score, "higher_is_better": False, "task": "outputs", "max_output_error": "90%"}
    report = quick(model, ((X, EXTRA), y), "score:0.05abs", **own, **options).report
    scores = report["metrics"]["holdout"]
    assert scores["dense"]["score"] < 1e-6 < scores["pruned"]["score"] <= 0.05


def test_unlabelled_files_are_read_whole(mlp, tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    np.savez(tmp_path / "x.npz", X.numpy())
    rows = [";".join(map(str, row)) for row in X.round().tolist()]  # Each column has few values, as labels do.
    write_lines(tmp_path / "x.csv", [";".join("abcdefghijkl"), *rows])
    for name, x in {"x.npy": X, "x.npz": X, "x.csv": X.round()}.items():
        test = prepare(mlp, str(tmp_path / name), test=str(tmp_path / name)).workload.splits["test"]
        assert test.y is None and test.x.equal(x)
        with pytest.raises(SpecError, match=rf"accuracy:2pt needs labels, and data '.*{name}' has none.*agreement:2pt"):
            prepare(mlp, str(tmp_path / name), "accuracy:2pt")
    rows = [";".join(map(str, row)) for row in X.tolist()]
    lines = [";".join("abcdefghijklm"), *(f"{row};{'wxyz'[label]}" for row, label in zip(rows, Y, strict=True))]
    assert prepare(mlp, write_lines(tmp_path / "x.csv", lines), "agreement:2pt").settled["label_column"] == "m"


def test_with_no_train_most_rows_are_distilled_on(mlp):
    splits = prepare(mlp, blobs(9000, seed=1)[0], "cosine:0.02abs", structure="channels").workload.splits
    rows = {name: {tuple(row) for row in splits[name].x.tolist()} for name in ("calibration", "search", "holdout")}
    assert len(rows["calibration"]) > 6000 and len(set.union(*rows.values())) == sum(map(len, rows.values()))


@pytest.mark.parametrize(
    ("data", "budget", "task", "suggested"),
    [
        ((X, Y), None, "classification", "accuracy:1pt"),
        (X, None, "outputs", "output-error:5%"),
        (X, "kl:0.1abs", "classification", "agreement:1pt"),
        ((X, Y), "recall@5:10pt", "embedding", "cosine:0.02abs"),
    ],
)
def test_check_suggests_a_budget(mlp, data, budget, task, suggested):
    preview = preview_job(inputs_of(mlp, data, budget), ["cpu"])
    assert (preview["spec"]["task"], preview["suggested_budget"]) == (task, suggested)


@pytest.mark.parametrize(
    ("budget", "options", "words"),
    [
        ("mse:5%", {}, "such as output-error:5%"),
        ("loss:5%", {}, "such as kl:0.05abs"),
        ("kl:5%", {}, "needs the unit abs"),
        ("cosine:2pt", {}, "write cosine:2abs"),
        ("recall@900:5pt", {}, "any model would meet"),
        ("recall@0:5pt", {}, "unknown metric"),
        ("agreement:1pt", {"task": "ranking"}, "queries and passages"),
        ("agreement:1pt", {"task": "segmentation"}, "does not fit"),
        ("output-error:5%", {"outputs": "boxes"}, "no output 'boxes'"),
    ],
)
def test_what_cannot_work_says_what_would(mlp, budget, options, words):
    with pytest.raises(SpecError, match=words):
        prepare(mlp, X, budget, **options)


def test_agreement_that_guards_little_is_warned_of(mlp):
    assert any("differ from its commonest" in each for each in checked(mlp, X, "agreement:30pt"))
    mlp[-1].bias.data[0] += 100
    assert any("nearly always gives" in each for each in checked(mlp, X, "kl:0.1abs"))


def test_budgets_are_read_as_people_type_them():
    spec = JobSpec(model="m.py:f", data="x", budget="Recall @ 10: 5 pt, NDCG:1pt, Output_Error:5%, mean-IoU:1pt")
    assert spec.budget == ["recall@10:5pt", "ndcg@10:1pt", "output-error:5%", "miou:1pt"]


def test_a_tight_budget_begins_with_a_mild_cut_and_tests_only_what_is_in_doubt():
    model = nn.Sequential(nn.Linear(12, 96), nn.Tanh(), nn.Linear(96, 24))
    options = {"structure": "channels", "effort": "quick", "distill_steps": None, "confidence": 0.9, "round_to": 1}
    costs = []
    for budget in ("output-error:0.1%", "output-error:30%"):
        report = quick(model, blobs(1500, seed=1)[0], budget, generations=0, **options).report
        costs.append(report["frontier"][-1]["cost"])
    assert costs[0] > 2 * costs[1]
    assert report["verdict"] == "verified" and len(report["ladder"]) < len(report["frontier"])
