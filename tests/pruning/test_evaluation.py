import pytest
import torch

from evoprune import JobSpec
from evoprune.pruning.compression.sparsity.admm import Admm
from evoprune.pruning.compression.sparsity.base import IllConditionedError
from evoprune.pruning.evaluation.calibrating import calibrate
from evoprune.pruning.evaluation.candidates import Candidate, Evaluator
from evoprune.pruning.evaluation.sparse import SparseLevels
from evoprune.pruning.job.check import check_job
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.runtime.pool import InProcessPool
from evoprune.pruning.runtime.replica import isolated
from evoprune.pruning.search import thresholds
from evoprune.pruning.tasks.kinds import Classification
from evoprune.pruning.tasks.language import LanguageModel
from tests import models
from tests.support import blobs, chains, quick


@pytest.fixture
def evaluator_for(tmp_path):
    def build(model, data):
        spec = JobSpec(model="live", data="live", target="2x")
        workload = check_job(Inputs(spec, model.train(), {"data": data}), gpu=False).workload
        pool = InProcessPool("cpu", tmp_path)
        pool.load(workload, population=2)
        calibrate(pool, workload, None, Deadline())
        return Evaluator(pool, workload)

    with isolated():
        yield build


@pytest.fixture
def evaluator(evaluator_for):
    return evaluator_for(models.cnn(), blobs(300, seed=0, shape=(1, 8, 8)))


def test_a_score_does_not_depend_on_what_was_scored_before(evaluator):
    a, b = Candidate((), (40, 200, 512)), Candidate((), (72, 30, 100))
    first, other, again = (scores.mean("loss") for scores in evaluator.scores([a, b, a], "search"))
    assert first == again != other


def test_the_divergence_is_kullback_leiblers_even_with_classes_ruled_out():
    task, dense, outputs = Classification(5), torch.randn(50, 5), torch.randn(50, 5)
    expected = torch.nn.functional.kl_div(outputs[:, 1:].log_softmax(1), dense[:, 1:].softmax(1), reduction="none")
    dense[:, 0] = outputs[:, 0] = -torch.inf
    torch.testing.assert_close(task.divergence(outputs, task.reference(dense), None), expected.sum(1))
    assert not task.divergence(dense, task.reference(dense), None).any()


@pytest.mark.parametrize("rule", ["lamp", "global"])
def test_rules_from_a_sample_of_the_weights_are_near_those_from_all(evaluator_for, monkeypatch, rule):
    model = torch.nn.Sequential(torch.nn.Linear(12, 3000), torch.nn.Linear(3000, 40), torch.nn.Linear(40, 4))
    model[1].weight.data[::2] = 0
    workload = (evaluator := evaluator_for(model, blobs(100, seed=0))).workload
    space = workload.structure.space(workload, JobSpec(model="live", data="live", target="2x"))
    exact = thresholds.WeightRules(workload, space, evaluator.folder).point(rule, 60_000)
    monkeypatch.setattr(thresholds, "_SAMPLED_FROM", 20_000)
    monkeypatch.setattr(thresholds, "_SAMPLE", 10_000)
    sampled = thresholds.WeightRules(workload, space, evaluator.folder).point(rule, 60_000)
    assert sampled == pytest.approx(exact, abs=0.05)
    assert (sampled != exact).any()


def test_the_divergence_is_the_same_in_pieces_and_with_gradients(monkeypatch):
    task, (dense, outputs) = LanguageModel(7), torch.randn(2, 3, 5, 7, generator=torch.Generator().manual_seed(0))
    dense[0, 0] = outputs[0, 0] = -torch.inf
    monkeypatch.setattr("evoprune.pruning.tasks.classification._PIECE", 2 * 3 * 7)
    in_pieces = task.divergence(outputs, task.reference(dense), None)
    assert (in_pieces > 0).all()
    torch.testing.assert_close(in_pieces, task.divergence(outputs.requires_grad_(), task.reference(dense), None))


def test_distilling_only_the_kept_weights_gives_what_stepping_all_does(mlp, data, monkeypatch):
    def weights(share, steps):
        monkeypatch.setattr("evoprune.pruning.compression.sparsity.distillation._GATHERED_BELOW", share)
        return quick(mlp, data, rates={"0.weight": 0.92, "2.weight": 0.95}, distill_steps=steps).model.state_dict()

    torch.testing.assert_close(gathered := weights(1, 100), weights(0, 100))
    assert not gathered["0.weight"].equal(weights(1, 0)["0.weight"])


def test_a_rate_of_zero_changes_no_bit(evaluator):
    evaluator.scores([Candidate((), (5, 5, 5)), Candidate((), evaluator.workload.dense_keeps)], "search")
    (state,) = evaluator.pool.run([lambda replica: dict(replica.model.state_dict())])
    torch.testing.assert_close(state, evaluator.workload.dense.state, rtol=0, atol=0)


def test_the_cache_stays_within_its_bound_and_does_not_change_a_level(evaluator, tmp_path):
    levels = SparseLevels(evaluator.workload, torch.device("cpu"), tmp_path, [])
    levels.capacity_bytes = 5000
    first = levels.get(1, 200)
    assert levels.get(1, 200) is first
    for keep in range(201, 210):
        levels.get(1, keep)
        assert levels.size_bytes <= 5000
    again = levels.get(1, 200)
    assert again is not first
    assert torch.equal(again.values, first.values)


def test_perplexity_is_weighted_by_token_and_ignores_padding(evaluator_for):
    model, (x, y) = models.TiedLm(), chains(200, seed=0)
    y = y.where(torch.arange(10) <= torch.randint(10, (200, 1)), -100)
    evaluator = evaluator_for(model, (x, y))
    search = evaluator.workload.splits["search"]
    (scores,) = evaluator.scores([Candidate((), evaluator.workload.dense_keeps)], "search")
    expected = torch.nn.functional.cross_entropy(model(search.x).flatten(0, 1), search.y.flatten()).exp()
    assert evaluator.workload.metrics["perplexity"].value(scores) == pytest.approx(float(expected), rel=1e-5)


def test_a_refit_that_cannot_be_solved_falls_back_with_a_note(mlp, data, monkeypatch):
    def fail(self, layer):
        raise IllConditionedError

    monkeypatch.setattr(Admm, "__init__", fail)
    report = quick(mlp, data, target="2x").report
    assert report["size"]["prunable"]["nonzero"] == 912
    assert "determine no refit" in report["warnings"][0]
