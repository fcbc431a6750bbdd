"""A model's outputs beside the one that the labels score."""

import math
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch

from evoprune import SpecError
from evoprune.pruning.export.onnx import onnx_module
from evoprune.pruning.runtime.scoring import score
from tests.heads import two_heads, two_labels
from tests.parts import prepare
from tests.support import quick

DATA = two_labels(1200, seed=1)[:2]
Pair = namedtuple("Pair", "label colour")


@dataclass
class Answer:
    logits: torch.Tensor
    colour: torch.Tensor


def nested(first, second):
    return {"label": first, "more": [second, {"turned": second.T}]}


def second_accuracy(model):
    x, _, y = two_labels(4000, seed=2)
    return float((model.heads(x)[1].argmax(1) == y).float().mean())


def error(dense, pruned):
    return float(((pruned - dense).square().mean() / dense.var(0).mean()).sqrt())


@pytest.mark.parametrize(
    "options",
    [
        {"confidence": 0.9},
        {"structure": "channels", "distill_steps": 20},
        {"train": two_labels(1000, 0)[:2], "epochs": 2},
    ],
    ids=["bound", "channels", "retraining"],
)
def test_a_second_output_is_held(options):
    model, (x, _, _) = two_heads(), two_labels(4000, seed=2)
    result = quick(model, DATA, "accuracy:3pt", **options)
    assert result.report["verdict"] == "verified" and result.report["size"]["compression"] > 1.3
    _, budget = result.report["budgets"]
    assert (budget["metric"], budget["allowed"], budget["held"]) == ("output-error[1]", 0.1, True)
    assert error(model(x)[1], result.model(x)[1]) == pytest.approx(budget["used"], rel=0.15)
    assert second_accuracy(result.model) > second_accuracy(model) - 0.01


def test_a_wider_limit_prunes_further_and_an_ignored_output_is_given_up():
    settings = {}, {"max_output_error": "30%"}, {"ignore_outputs": "1"}
    held, wider, ignored = (quick(two_heads(), DATA, "accuracy:3pt", generations=0, **each) for each in settings)
    sizes = [each.report["size"]["compression"] for each in (held, wider, ignored)]
    assert sizes[0] < sizes[1] < sizes[2]
    assert 0.1 < wider.report["budgets"][1]["used"] <= wider.report["budgets"][1]["allowed"] == 0.3
    assert [each["metric"] for each in ignored.report["budgets"]] == ["accuracy"]
    assert second_accuracy(ignored.model) < second_accuracy(held.model) - 0.1


@pytest.mark.parametrize(
    ("wrap", "axes"),
    [
        (lambda first, second: [first, second], {"1": 0}),
        (Pair, {"colour": 0}),
        (Answer, {"colour": 0}),
        (lambda first, second: {"colour": second, "logits": first}, {"colour": 0}),
        (nested, {"more.0": 0, "more.1.turned": 1}),
        (lambda first, second: (first, None, "text", second.argmax(1)), {"3": 0}),
        (lambda first, second: (first, second.square().mean()), {"1": None}),
    ],
    ids=["list", "named tuple", "dataclass", "dict", "nested", "classes", "scalar"],
)
def test_each_output_is_found_and_counts_in_the_divergence(start, wrap, axes):
    job = start(two_heads(wrap), DATA, "accuracy:3pt")
    assert job.workload.divergence.axes == axes
    names = [f"output-error[{name}]" for name in axes]
    assert [budget.metric for budget in job.workload.budgets] == ["accuracy", *names]
    same, harmed = job.evaluator.scores([job.recipe(0), job.recipe({"second.0.weight": 0.998})])
    assert same.mean("loss") == harmed.mean("loss") and same.divergence < 1e-6 < 0.05 < harmed.divergence
    assert all(job.workload.values(same)[name] == 0 and job.workload.values(harmed)[name] > 0.1 for name in names)


def test_an_outputs_error_is_relative_to_its_spread(start):
    model = two_heads(lambda first, second: (first, 1000 * second + 5))
    job = start(model, DATA)
    pruned, x = job.refitted(0.7), job.workload.splits["holdout"].x
    job.member.student.load(pruned.state_dict())
    values = job.workload.values(score(job.member.student, job.member.teacher, "holdout"))
    assert values["output-error[1]"] == pytest.approx(error(model(x)[1], pruned(x)[1]), rel=0.06)


def test_outputs_are_ignored_by_name_or_glob_and_a_wrong_name_is_explained(mlp, data):
    for glob, left in (("more.0", ["more.1.turned"]), ("more.*", [])):
        assert list(prepare(two_heads(nested), DATA, ignore_outputs=glob).workload.divergence.axes) == left
    with pytest.raises(SpecError, match="no output 'color'. Did you mean 'colour'"):
        prepare(two_heads(Pair), DATA, ignore_outputs="color")
    with pytest.raises(SpecError, match="It has only one"):
        prepare(mlp, data, ignore_outputs="1")


def test_an_output_that_is_not_a_number_must_be_ignored():
    model = two_heads(lambda first, second: (first, second * math.nan))
    with pytest.raises(SpecError, match="output '1' is NaN.*ignore_outputs"):
        prepare(model, DATA)
    assert prepare(model, DATA, ignore_outputs="1").workload.divergence.axes == {}


@pytest.mark.parametrize("ignored", [["more.0"], ["more.*"]], ids=str)
def test_onnx_carries_every_output_whether_it_is_held_or_not(tmp_path, older_exporter, ignored):
    options = {"target": "1.2x", "search": "rules", "export": "onnx", "ignore_outputs": ignored}
    result, x = quick(two_heads(nested), DATA, **options), DATA[0][:7]
    first, second = result.model.heads(x)
    for name, tolerance in (("model.onnx", 1e-4), ("model.int8.onnx", 0.1)):
        session = onnx_module("onnxruntime").InferenceSession(str(result.save(tmp_path) / name))
        assert [each.name for each in session.get_outputs()] == ["output", "output.more.0", "output.more.1.turned"]
        for found, expected in zip(session.run(None, {"input": x.numpy()}), (first, second, second.T), strict=True):
            assert expected.dist(torch.from_numpy(found)) < tolerance * expected.norm()


def test_int8_that_misses_the_budget_is_not_delivered(mlp, data, tmp_path, older_exporter):
    """One huge feature leaves the others no bits, since the inputs of a layer share one scale."""
    x = torch.cat([data[0], torch.full((1200, 1), 3000.0)], 1)
    model = torch.nn.Sequential(torch.nn.Linear(13, 12), *mlp)
    model[0].load_state_dict({"weight": torch.eye(12, 13), "bias": torch.zeros(12)})
    result = quick(model, (x, data[1]), "accuracy:5pt", search="rules", exclude="0.*", export="onnx")
    onnx = result.report["onnx"]
    assert [(onnx[name]["delivered"], onnx[name]["budgets"][0]["held"]) for name in ("pruned", "pruned_int8")] == [
        (True, True),
        (False, False),
    ]
    assert [each.name for each in result.save(tmp_path).glob("*.onnx*")] == ["model.onnx"]
    assert any("int8.onnx was not delivered" in each and "accuracy" in each for each in result.report["warnings"])
