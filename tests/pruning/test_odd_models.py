"""Models and labels on which a job could go wrong without a word."""

import pytest
import torch
from torch import nn

from evoprune import SpecError
from tests import models
from tests.support import chains, quick, rates, trained


def test_a_model_that_takes_time_first_is_refused():
    model = trained(models.TiedLm, *chains(2000, seed=0))
    model.rnn.batch_first = False
    with pytest.raises(SpecError, match="batch_first=True"):
        quick(model, chains(200, seed=1), "perplexity:5%")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: nn.functional.dropout(x, 0.2), "random even in eval"),
        (lambda x: x - x.mean(0), "others in its batch"),
    ],
)
def test_randomness_and_mixed_examples_are_warned_of(mlp, data, change, words):
    mlp.register_forward_pre_hook(lambda _, inputs: change(inputs[0]))
    assert words in quick(mlp, data).report["warnings"][0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [lambda model: torch.compile(model, backend="eager"), torch.jit.script])
def test_a_compiled_model_is_pruned(mlp, data, wrap):
    assert quick(wrap(mlp), data).report["size"]["compression"] > 2


def test_buffers_that_are_sparse_or_expanded_are_kept_or_explained(mlp, data):
    mlp.register_buffer("graph", torch.eye(4).to_sparse(), persistent=False)
    mlp.register_buffer("places", torch.arange(5).expand(3, 5), persistent=False)
    assert quick(mlp, data).report["verdict"] == "verified"
    mlp.register_buffer("stored", torch.eye(4).to_sparse())
    with pytest.raises(SpecError, match="'stored' is not an ordinary tensor"):
        quick(mlp, data)


def test_a_branch_that_few_examples_take_is_pruned_too(mlp, data):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.common, self.rare = mlp, nn.Linear(12, 4)

        def forward(self, x):
            outputs, chosen = self.common(x), x[:, 0] > data[0][:, 0].quantile(0.99)
            return outputs.index_put((chosen,), self.rare(x[chosen])) if chosen.any() else outputs

    assert "rare.weight" in rates(quick(Routed(), data).report)


def test_a_model_of_rare_events_can_be_protected_by_its_loss():
    x = torch.randn(6000, 12)
    model = nn.Linear(12, 1).requires_grad_(False)
    model.weight *= 0.8 / model.weight.norm()
    model.bias.fill_(-3.5)
    y = torch.bernoulli(model(x).sigmoid())
    assert quick(model, (x, y), "loss:1%").report["verdict"] == "verified"
    with pytest.raises(SpecError, match="near chance"):
        quick(model, (x, y), "accuracy:1pt")


def test_a_budget_that_a_constant_answer_meets_is_warned_of(mlp, data):
    assert "Always giving the same answer" in quick(mlp, data, "accuracy:80pt").report["warnings"][0]


def test_labels_of_plus_and_minus_one_are_named():
    with pytest.raises(SpecError, match="counted from 0.* from -1 to 1"):
        quick(nn.Linear(12, 1), (torch.randn(50, 12), torch.randn(50).sign()))


def test_a_score_needs_a_direction(mlp, data):
    with pytest.raises(SpecError, match="higher_is_better"):
        quick(mlp, data, "score:2%", score=nn.functional.cross_entropy)
