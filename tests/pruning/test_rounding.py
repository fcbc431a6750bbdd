"""Training uses bfloat16 only where the model can bear it."""

from functools import partial

import pytest
import torch

from evoprune.pruning.job import planning
from evoprune.pruning.training import distillation
from tests.support import blobs

RATES = {"0.weight": 0.92, "2.weight": 0.95}


class Centring(torch.nn.Sequential):
    """Takes inputs that lie around `offset`."""

    def __init__(self, model, offset):
        super().__init__(torch.nn.Linear(12, 12), *model)
        self[0].load_state_dict({"weight": torch.eye(12), "bias": torch.full((12,), -offset)})


class Wrapped(torch.nn.Sequential):
    def __init__(self, model):
        super().__init__(*model)


class OnlyFp32(Wrapped):
    def forward(self, x):
        outputs = super().forward(x)
        assert outputs.dtype == torch.float32
        return outputs


class Scattering(Wrapped):
    """Like a mixture of experts, it needs its layers' outputs in the dtype of its input."""

    def forward(self, x):
        outputs = super().forward(x)
        return x.new_zeros(outputs.shape).index_add(0, torch.arange(len(x)), outputs)


class NoBfloat16Gradient(Wrapped):
    def forward(self, x):
        x = self[1](self[0](x))
        if x.requires_grad and x.dtype == torch.bfloat16:
            x.register_hook(self.refuse)
        for layer in list(self)[2:]:
            x = layer(x)
        return x

    def refuse(self, _):
        raise RuntimeError("not implemented for 'BFloat16'")


@pytest.fixture
def distilled(monkeypatch, start, data):
    def run(model, bfloat16, offset=0, rates=RATES, steps=30):
        monkeypatch.setattr(distillation, "has_bfloat16", lambda _: bfloat16)
        train = blobs(2000, seed=0)[0] + offset  # On fewer rows, distillation can overfit and be thrown away.
        job = start(model, (data[0] + offset, data[1]), train=train, distill_steps=steps)
        checkpoint = job.checkpoint(rates)
        assert not any("not distilled" in each for each in job.warnings)
        return torch.cat([each.flatten() for each in job.module(checkpoint.path).parameters()])

    return run


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("wrap", "offset", "rounded"),
    [
        (Wrapped, 0, True),
        (partial(Centring, offset=2000.0), 2000, False),
        (OnlyFp32, 0, False),
        (NoBfloat16Gradient, 0, False),
        (lambda model: Scattering(model).bfloat16(), 0, False),
    ],
)
def test_a_model_that_cannot_bear_bfloat16_is_distilled_in_fp32(
    distilled, monkeypatch, mlp, large, wrap, offset, rounded
):
    if large:
        monkeypatch.setattr(planning, "_SLOW_REFIT_MACS", 0)
    run = partial(distilled, wrap(mlp), offset=offset, rates={"1.weight": 0.92, "3.weight": 0.95} if offset else RATES)
    exact = run(bfloat16=False)
    assert not exact.equal(run(bfloat16=False, steps=0))
    assert run(bfloat16=True).equal(exact) != rounded


def test_slight_damage_is_repaired_in_fp32(distilled, mlp):
    run = partial(distilled, mlp, rates={"2.weight": 0.2})
    assert run(bfloat16=True).equal(run(bfloat16=False))


def test_a_large_model_in_fp16_is_distilled(distilled, monkeypatch, mlp):
    monkeypatch.setattr(planning, "_SLOW_REFIT_MACS", 0)
    run = partial(distilled, torch.nn.Sequential(*mlp, torch.nn.LayerNorm(4)).half(), bfloat16=True)
    assert not run().equal(run(steps=0))
