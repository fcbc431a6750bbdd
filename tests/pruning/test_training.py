"""The training loop against torch.optim by hand, and the losses that it is given."""

import copy
import itertools
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from evoprune.pruning.compression.sparsity.methods import GradualMasks
from evoprune.pruning.data.examples import Batch
from evoprune.pruning.runtime.clock import Deadline
from evoprune.pruning.tasks.kinds import Classification, LanguageModel
from evoprune.pruning.training import loop
from evoprune.pruning.training.loop import FixedMasks, Schedule, Step, TrainingRun, adamw, train
from tests.support import blobs


def loss_on(model, x, y, rows):
    return nn.functional.cross_entropy(model(x[rows]), y[rows])


def losses(model):
    for seed in itertools.count():
        yield Step(16, partial(loss_on, model, *blobs(16, seed)))


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.9} | options)


@pytest.fixture
def sparse(mlp):
    for layer in mlp[::2]:
        layer.weight.data *= torch.rand_like(layer.weight) < 0.5
    return mlp


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
def test_training_steps_as_torch_optim_does_by_hand_and_zeros_stay_zeros(sparse, kind):
    ours, theirs = sparse, copy.deepcopy(sparse)
    masks, parameters = [each != 0 for each in theirs.parameters()], list(ours.parameters())
    if kind == "adamw":
        optimizer = adamw([{"params": parameters, "lr": 0.1, "weight_decay": 0.01}], parameters, 0.6)
        reference = torch.optim.AdamW(theirs.parameters(), betas=(0.6, 0.99), eps=1e-12, weight_decay=0.01)
    else:
        optimizer, reference = sgd(ours, weight_decay=0.01), sgd(theirs, weight_decay=0.01)

    reports, schedule = [], Schedule(10, warm_up=0.2, decay_from=0.5)
    run = train(optimizer, losses(ours), schedule, [FixedMasks(parameters)], clip_norm=0.5, on_progress=reports.append)

    for share, batch in zip([0.25, 0.75, 1, 1, 1, 0.9, 0.7, 0.5, 0.3, 0.1], losses(theirs), strict=False):
        reference.zero_grad()
        batch.loss(slice(None)).backward()
        for parameter, mask in zip(theirs.parameters(), masks, strict=True):
            parameter.grad *= mask
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        reference.param_groups[0]["lr"] = 0.1 * share
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)
    assert all((each != 0).equal(mask) and each.grad is None for each, mask in zip(parameters, masks, strict=True))
    assert run == TrainingRun(10, cut_short=False)
    assert reports == pytest.approx([each / 10 for each in range(1, 10)])


@pytest.mark.parametrize("deadline", [Deadline(), Deadline(0)], ids=["in time", "late"])
def test_gradual_masks_end_at_their_counts_and_bring_no_zero_back(sparse, deadline):
    weights = [layer.weight for layer in sparse[::2]]
    before = [weight != 0 for weight in weights]
    masks = GradualMasks(weights, [60, 50, 20])
    train(sgd(sparse), losses(sparse), Schedule(30, 0.1, 0.5), [masks], deadline=deadline)
    assert [int(weight.count_nonzero()) for weight in weights] == [60, 50, 20]
    assert not any(weight[~mask].any() for weight, mask in zip(weights, before, strict=True))


def test_a_deadline_compresses_the_schedule_so_that_it_still_ends_gently(mlp, monkeypatch):
    ticks, optimizer, rates = itertools.count(), sgd(mlp), []
    monkeypatch.setattr(loop, "time", SimpleNamespace(time=lambda: next(ticks)))  # A step takes a second.
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    run = train(optimizer, losses(mlp), Schedule(10**6, 0.1, 0.5), deadline=Deadline(time.time() + 50))
    assert run == TrainingRun(50, cut_short=True)
    assert max(rates) == 0.1 and rates[-10:] == sorted(rates[-10:], reverse=True) and rates[-1] == 0


def test_training_that_diverges_ends_early(mlp):
    run = train(sgd(mlp, lr=1e30), losses(mlp), Schedule(100, 0.1, 0.5))
    assert run.steps <= 11 and not mlp[0].weight.isfinite().all()


def test_an_embedding_with_sparse_gradients_is_trained():
    table = nn.Embedding(5, 3, sparse=True)
    before, optimizer = (
        table.weight.detach().clone(),
        adamw([{"params": [table.weight], "lr": 0.1}], [table.weight], 0.9),
    )
    train(optimizer, 3 * [Step(1, lambda _: table(torch.tensor([1, 3])).sum())], Schedule(3, 0.1, 0.5))
    assert (table.weight != before).all(1).tolist() == [False, True, False, True, False]


@pytest.mark.parametrize(("task", "shape"), [(Classification(5), (7,)), (LanguageModel(5), (7, 3))])
def test_the_gradient_is_that_of_distillation_mixed_with_the_labels(task, shape):
    outputs, dense, y = torch.randn(*shape, 5, requires_grad=True), torch.randn(*shape, 5), torch.randint(5, shape)
    if len(shape) > 1:
        y[0, 1:] = -100
    real, temperature, entropy = y != -100, task.temperature, nn.functional.cross_entropy
    distillation = temperature * entropy(outputs[real] / temperature, (dense[real] / temperature).softmax(1))
    expected = 0.7 * distillation + 0.3 * entropy(outputs[real], y[real])
    loss = 0.7 * task.divergence.loss(outputs, dense, task.mask(Batch(y, y)), temperature) + 0.3 * task.label_loss(
        outputs, y
    )
    torch.testing.assert_close(torch.autograd.grad(loss, outputs), torch.autograd.grad(expected, outputs))


def test_distillation_brings_a_checkpoint_closer_and_keeps_its_masks(start, mlp, data):
    jobs = [start(mlp, data, distill_steps=steps) for steps in (0, 60)]
    refitted, distilled = checkpoints = [job.checkpoint({"0.weight": 0.92, "2.weight": 0.95}) for job in jobs]
    assert distilled.distilled and distilled.validation.divergence < 0.8 * refitted.validation.divergence
    before, after = (job.module(each.path) for job, each in zip(jobs, checkpoints, strict=True))
    for one, other in zip(before[::2], after[::2], strict=True):
        assert (one.weight == 0).equal(other.weight == 0) and one.bias.equal(other.bias)
    late = jobs[1].checkpoint({"0.weight": 0.92, "2.weight": 0.95}, Deadline(0))
    assert late.cut_short and late.sound and late.nonzero == distilled.nonzero
