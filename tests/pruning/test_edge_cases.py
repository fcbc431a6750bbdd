"""Odd outputs and odd models, at which a job once crashed or gave a wrong answer."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from evoprune.pruning.models.outputs import Named, find_other_outputs, forward_all
from evoprune.pruning.tasks.divergences import Disagreement, SquaredError
from evoprune.pruning.tasks.model_divergence import fitted_error
from evoprune.pruning.training import retraining
from tests import models
from tests.support import blobs, quick, trained


class Returning(nn.Module):
    """A model whose `forward` returns what a function makes of another's output."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model(x))


def test_an_output_that_only_seemed_to_have_a_row_for_each_example_is_compared_whole():
    model = Returning(nn.Identity(), lambda y: (y, y[y > 0]))
    others = find_other_outputs(model, torch.tensor([[1.0, -1.0]]))
    assert others == {"1": 0}
    assert forward_all(model, torch.ones(4, 2), others)[1].shape == (4, 8)


def test_a_squeezed_output_keeps_its_row_in_a_batch_of_one():
    model = Returning(nn.Identity(), lambda y: (y, y.squeeze(), y[:, :1].squeeze()))
    outputs = forward_all(model, torch.ones(1, 5), find_other_outputs(model, torch.ones(4, 5)))
    assert [each.shape for each in outputs] == [(1, 5), (1, 5), (1,)]


@pytest.mark.parametrize("divergence", [SquaredError(), Disagreement()])
def test_a_batch_in_which_both_models_find_nothing_has_no_error(divergence):
    nothing = torch.zeros(3, 0, 4)
    assert divergence.per_row(nothing, (nothing,), None).tolist() == [0, 0, 0]
    assert divergence.fisher_sample(nothing, torch.Generator()) == 0


def test_an_output_with_one_value_in_the_whole_sample_is_measured_against_its_size():
    samples = [(torch.ones(1, 2), torch.full((1, 1), 3.0)), (torch.ones(1, 2), torch.ones(1, 0))]
    assert fitted_error([each[1] for each in samples]).variance == pytest.approx(9e-6)


def test_the_first_field_of_a_dataclass_without_logits_is_the_main_output():
    @dataclass
    class Found:
        scores: torch.Tensor
        boxes: torch.Tensor

    model, x = Returning(nn.Identity(), lambda y: Found(y, 2 * y)), torch.ones(2, 1)
    others = find_other_outputs(model, x)
    assert others == {"boxes": 0}
    assert [each.tolist() for each in forward_all(model, x, others)] == [[[1], [1]], [[2], [2]]]


def test_an_output_that_is_sampled_is_compared_on_the_same_draws(mlp):
    model = Returning(mlp, lambda y: (y, y + torch.randn_like(y)))
    report = quick(model, blobs(1200, 1), target="1%", search="rules").report
    assert report["metrics"]["holdout"]["pruned"]["output-error[1]"] < 0.01


class Counting(Returning):
    """It counts its calls in a buffer, and favours the first class once they are many."""

    def __init__(self, model):
        super().__init__(model, None)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.model(x) + 100 * (self.calls > 30) * torch.tensor([1.0, 0, 0, 0])


def test_a_round_is_scored_with_the_buffers_that_its_file_will_have(mlp):
    report = quick(Counting(mlp), blobs(300, 1), target="10%", train=blobs(800, 2), epochs=1, search="rules").report
    assert report["rounds"][0]["search"]["accuracy"] > 0.8


def test_an_output_of_the_whole_batch_is_taught_from_the_same_batch(mlp, monkeypatch):
    known, compute = [], retraining.recorded_outputs
    monkeypatch.setattr(retraining, "recorded_outputs", lambda replica: known.append(compute(replica)))
    model = Returning(mlp, lambda y: (y, y.square().mean()))
    quick(model, blobs(300, 1), target="2x", train=blobs(100, 2), epochs=1, search="rules")
    assert known == [None]


def test_few_rows_cannot_confirm_that_whole_numbers_agree(mlp):
    model = Returning(mlp, lambda y: (y, y.argmax(1)))
    report = quick(model, blobs(100, 1), "accuracy:20pt", confidence=0.9, search="rules").report
    assert report["verdict"] == "unchanged"
    assert any("cannot confirm that output-error[1] is under 18%" in warning for warning in report["warnings"])


@pytest.mark.parametrize(
    ("kind", "others"),
    [("QuestionAnswering", {"end_logits": 0}), ("SequenceClassification", {}), ("MaskedLM", {})],
)
def test_a_transformer_has_its_other_answers_held_and_not_its_workings(kind, others):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=10, output_hidden_states=True, **sizes)
    model = getattr(transformers, f"BertFor{kind}")(config).eval()
    assert find_other_outputs(model, Named({"input_ids": torch.ones(2, 5, dtype=torch.long)}, True)) == others


def test_a_climb_tests_no_checkpoint_twice(mlp):
    options = {"confidence": 0.9, "bounds": (0.5, 0.5), "train": blobs(100, 2), "epochs": 1, "search": "rules"}
    report = quick(mlp, blobs(600, 1), "accuracy:5pt", **options).report
    assert [row["within_budget"] for row in report["ladder"]] == [True]


def test_a_note_names_the_further_output_that_stopped_the_pruning(mlp):
    model = Returning(mlp, lambda y: (y, 2 * y))
    report = quick(model, blobs(600, 1), "accuracy:20pt", confidence=0.9, search="rules").report
    assert "not the budget but output-error[1]" in report["notes"][-1]


def test_a_target_in_macs_is_met_by_a_group_whose_weights_cost_different_amounts():
    x, y = blobs(200, 0, shape=(1, 8, 8))
    options = {"target": "4x", "minimize": "macs", "groups": "single", "method": "magnitude"}
    size = quick(trained(models.cnn, x, y, steps=40), (x, y), **options).report["size"]
    assert size["dense"]["nonzero_macs"] / size["pruned"]["nonzero_macs"] == pytest.approx(4, rel=0.01)
