"""Models and labels on which a job could go wrong without a word."""

import pytest
import torch
from torch import nn

from evoprune import SpecError
from evoprune.pruning.models.inspection import check_behaviour
from tests import models
from tests.exporting import dense_model
from tests.support import quick, rates


def test_a_model_that_takes_time_first_is_refused():
    model, ids = models.TiedLm().eval(), torch.randint(40, (6, 10))
    assert check_behaviour(model, ids, "data") == []
    model.rnn.batch_first = False
    with pytest.raises(SpecError, match="batch_first=True"):
        check_behaviour(model, ids, "data")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: nn.functional.dropout(x, 0.2), "random even in eval"),
        (lambda x: x - x.mean(0), "others in its batch"),
    ],
)
def test_randomness_and_mixed_examples_are_warned_of(mlp, data, change, words):
    mlp.register_forward_pre_hook(lambda _, inputs: change(inputs[0]))
    (warning,) = check_behaviour(mlp, data[0], "data")
    assert words in warning


def test_a_model_without_values_is_refused():
    for model in (nn.LazyLinear(3), nn.Linear(2, 3, device="meta")):
        with pytest.raises(SpecError, match="weight, bias have no values yet"):
            dense_model(model)


def test_a_callable_that_hands_out_one_module_is_copied():
    dense = dense_model("tests.models:the_same_mlp")
    dense.build()[0].weight.zero_()
    assert dense.build()[0].weight.all() and models.the_same_mlp()[0].weight.all()


def test_a_transposed_view_overlaps_and_slices_of_one_buffer_do_not():
    model, memory = nn.Module(), torch.randn(3, 4, 4)
    for name, tensor in {"a": memory[0], "same": memory[0], "b": memory[1], "turned": memory[1].T}.items():
        model.register_parameter(name, nn.Parameter(tensor))
    dense = dense_model(model)
    assert (dense.tied, dense.overlapping) == ([["a", "same"], ["b"], ["turned"]], {"b", "turned"})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [lambda model: torch.compile(model, backend="eager"), torch.jit.script])
def test_a_compiled_model_is_pruned(mlp, data, wrap):
    assert quick(wrap(mlp), data, target="3x", search="rules").report["size"]["compression"] > 2


def test_a_sparse_tensor_in_the_state_is_explained(mlp):
    mlp.register_buffer("stored", torch.eye(4).to_sparse())
    with pytest.raises(SpecError, match="'stored' is not an ordinary tensor"):
        dense_model(mlp)


def test_a_job_prunes_a_rare_branch_keeps_odd_buffers_and_warns_of_mixed_examples(mlp, data):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.common, self.rare = mlp, nn.Linear(12, 4)
            self.register_buffer("graph", torch.eye(4).to_sparse(), persistent=False)
            self.register_buffer("places", torch.arange(5).expand(3, 5), persistent=False)

        def forward(self, x):
            outputs, chosen = self.common(x - 0.5 * x.mean(0)), x[:, 0] > data[0][:, 0].quantile(0.99)
            return outputs.index_put((chosen,), self.rare(x[chosen])) if chosen.any() else outputs

    report = quick(Routed(), data, target="2x", search="rules").report
    assert "rare.weight" in rates(report)
    assert any("others in its batch" in warning for warning in report["warnings"])


def test_a_model_of_rare_events_can_be_protected_by_its_loss():
    x = torch.randn(6000, 12)
    model = nn.Linear(12, 1).requires_grad_(False)
    model.weight *= 0.8 / model.weight.norm()
    model.bias.fill_(-3.5)
    y = torch.bernoulli(model(x).sigmoid())
    assert quick(model, (x, y), "loss:1%", confidence=0.5, search="rules").report["verdict"] == "verified"
    with pytest.raises(SpecError, match="near chance"):
        quick(model, (x, y), "accuracy:1pt")


def test_labels_of_plus_and_minus_one_are_named():
    with pytest.raises(SpecError, match="counted from 0.* from -1 to 1"):
        quick(nn.Linear(12, 1), (torch.randn(50, 12), torch.randn(50).sign()))


def test_a_score_needs_a_direction(mlp, data):
    with pytest.raises(SpecError, match="higher_is_better"):
        quick(mlp, data, "score:2%", score=nn.functional.cross_entropy)
