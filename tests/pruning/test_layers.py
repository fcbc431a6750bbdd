"""Which weights are pruned, and jobs on unusual ones. test_recording.py has each kind of layer by itself."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations

from evoprune import JobSpec, SpecError
from evoprune.pruning.models.inspection import inspect_model
from evoprune.pruning.models.loading import load_model
from evoprune.pruning.models.standalone import load_pruned
from evoprune.pruning.models.weights import select_weights
from tests import models
from tests.support import accuracy, blobs, chains, quick, rates, trained


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(8, 8) if kind.__name__.endswith("Cell") else kind(8, 8, bidirectional=True, batch_first=True)

    def forward(self, x):
        if isinstance(self.rnn, nn.RNNBase):
            return self.rnn(x)[0]
        state = None
        for step in x.unbind(1):
            state = self.rnn(step, state)
        return state[0] if isinstance(state, tuple) else state


class EveryKind(nn.Module):
    """The layers stand side by side, so that the output depends on each of them directly."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Recurrent(kind) for kind in (nn.LSTM, nn.GRUCell))
        self.layers.append(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
        self.layers.append(nn.Conv1d(4, 6, 6))
        self.layers.append(nn.Sequential(nn.Unflatten(2, (2, 4)), nn.Conv2d(4, 4, 3, padding=1, groups=4)))
        self.layers.append(nn.Sequential(nn.Unflatten(2, (2, 4)), nn.Conv2d(4, 6, 2, padding=1, groups=2, dilation=2)))

    def forward(self, x):
        return torch.cat([layer(x).flatten(1) for layer in self.layers], 1)


@torch.no_grad()
def selected(model, x, **options):
    """The names of the weights that a job would prune, and the reasons for the others."""
    spec = JobSpec(model="live", data="live", target="2x", **options)
    dense, _ = load_model(spec, model)
    model = dense.build()
    weights, skipped = select_weights(spec, dense, model, inspect_model(model, [x]), set(), [])
    return [each.name for each in weights], skipped


def imitation(model, *shape):
    """Regression data whose targets are the model's own outputs, with noise."""
    x = 0.3 * torch.randn(400, *shape) + torch.randn(400, *shape[:-1], 2) @ torch.randn(2, shape[-1])
    with torch.no_grad():
        y = model.eval()(x)
    return x, y + 0.1 * y.std(0) * torch.randn_like(y)


def halved(model, data, **options):
    return quick(model, data, target="50%", search="rules", **options)


def test_weights_that_cannot_be_pruned_safely_are_skipped_with_a_reason(mlp, data):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.unused = mlp, nn.Linear(5, 5)
            self.there, self.back = nn.Linear(12, 3), nn.Linear(3, 12)
            self.back.weight = nn.Parameter(self.there.weight.T)
            parametrizations.orthogonal(self.body[4])

        def forward(self, x):
            return {"logits": self.body(x + 0.01 * self.back(self.there(x)))}

    names, reasons = selected(Odd(), data[0])
    assert names == ["body.0.weight", "body.2.weight"]
    assert "did not use it" in reasons["unused.weight"]
    assert "shares memory" in reasons["back.weight"]
    assert "computed from it" in reasons["body.4.parametrizations.weight.original"]


def test_finding_nothing_to_prune_is_an_error(mlp, data):
    with pytest.raises(SpecError, match="nothing to prune.*matches exclude"):
        selected(mlp, data[0], exclude="*")
    with pytest.raises(SpecError, match="nothing to prune"):
        selected(nn.BatchNorm1d(12), data[0])


@pytest.mark.parametrize("method", ["sparsegpt", "admm"])
def test_every_matrix_is_pruned_and_refitted(start, method):
    model = EveryKind()
    data = imitation(model, 4, 8)
    job = start(model, data, method=method)
    result, plain = job.refitted(0.5), start(model, data, method="magnitude").refitted(0.5)
    matrices = {name: weight for name, weight in model.named_parameters() if weight.dim() > 1}
    assert (job.space.names, job.warnings) == (list(matrices), [])
    for name, dense in matrices.items():
        pruned = result.get_parameter(name)
        assert pruned.count_nonzero() == dense.numel() / 2
        assert not torch.equal(pruned, dense * (pruned != 0)), f"{name} was not refitted"
    for layers in zip(model.layers, result.layers, plain.layers, strict=True):
        dense, refitted, masked = (layer(data[0]) for layer in layers)
        assert refitted.dist(dense) < masked.dist(dense), layers[0]


def test_every_kind_of_layer_reloads(tmp_path):
    model, fresh = EveryKind(), EveryKind().eval()
    data = imitation(model, 4, 8)
    result = halved(model, data, method="magnitude")
    fresh.load_state_dict(load_file(result.save(tmp_path) / "model/model.safetensors"))
    with torch.no_grad():
        assert torch.equal(fresh(data[0]), result.model(data[0]))


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    ("wrap", "structure"), [(nn.utils.weight_norm, "weights"), (nn.utils.parametrizations.weight_norm, "channels")]
)
def test_the_report_counts_the_macs_of_a_layer_that_is_not_pruned(mlp, data, wrap, structure):
    wrap(mlp[0])
    result = halved(mlp, data, structure=structure, exclude="0.*")
    width, size = result.model[2].out_features, result.report["size"]
    assert size["dense"]["macs"] == 12 * 48 + 48 * 24 + 24 * 4
    assert size["pruned"]["macs"] == 12 * 48 + 48 * width + width * 4


def test_a_transposed_convolution_is_pruned_by_magnitude_with_a_warning(start):
    model = nn.ConvTranspose2d(4, 4, 3)
    job = start(model, imitation(model, 4, 5, 5))
    assert torch.equal(job.refitted(0.5).weight, model.weight * (model.weight.abs() > model.weight.abs().median()))
    assert "pruned by magnitude" in job.warnings[0]


@pytest.mark.parametrize("same_object", [True, False])
def test_a_tied_weight_has_one_mask_and_is_counted_once(tmp_path, same_object):
    model = trained(models.TiedLm, *chains(2000, seed=0), steps=20)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    if not same_object:
        model.decoder.weight = nn.Parameter(model.encoder.weight)
    result = quick(model, chains(200, seed=1), target="3x", search="rules", distill_steps=10)
    assert list(rates(result.report)) == ["encoder.weight", "rnn.weight_ih_l0", "rnn.weight_hh_l0"]
    assert rates(result.report)["encoder.weight"] > 0
    for name in ("packed.safetensors", "model/model.safetensors"):
        fresh = load_pruned(models.TiedLm(), result.save(tmp_path) / name)
        assert fresh.decoder.weight is fresh.encoder.weight
        assert result.report["size"]["pruned"]["nonzero"] == sum(p.count_nonzero() for p in fresh.parameters())
    assert result.report["size"]["pruned"]["parameters"] == parameters
    assert result.model.decoder.weight is result.model.encoder.weight


def test_a_frozen_model_and_a_call_without_gradients_give_the_same_answer(mlp, data):
    expected = halved(mlp, data, distill_steps=10).model.state_dict()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            result = halved(copy.deepcopy(mlp).requires_grad_(False), data, distill_steps=10)
        torch.testing.assert_close(result.model.state_dict(), expected, rtol=0, atol=0)


def test_a_forward_without_gradients_is_still_pruned(mlp, data):
    class Detached(nn.Sequential):
        @torch.no_grad()
        def forward(self, x):
            return super().forward(x)

    report = halved(Detached(*mlp), data, distill_steps=10).report
    assert report["size"]["prunable"]["nonzero"] == 912
    assert all("gradients could not" in warning for warning in report["warnings"]) and len(report["warnings"]) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_with_large_inputs_keep_their_dtype(mlp, data, dtype, tmp_path):
    mlp[0].weight.data /= 100
    result = quick(mlp.to(dtype), (100 * data[0], data[1]), target="4x", search="rules", distill_steps=10)
    assert result.report["metrics"]["holdout"]["lost"]["accuracy"]["estimate"] < 0.02
    assert not result.report["warnings"]
    assert {each.dtype for each in load_file(result.save(tmp_path) / "model/model.safetensors").values()} == {dtype}


def test_a_half_precision_checkpoint_stays_one_in_a_float_model(mlp, job, tmp_path):
    torch.save(mlp.half().state_dict(), tmp_path / "half.pt")
    result = quick(**job | {"weights": tmp_path / "half.pt", "search": "rules", "budget": None, "target": "4x"})
    saved = load_file(result.save(tmp_path) / "model/model.safetensors")
    assert {each.dtype for each in saved.values()} == {torch.float16}
    assert torch.equal(saved["0.weight"].float(), result.model[0].weight)


@pytest.mark.parametrize("method", ["sparsegpt", "admm"])
def test_four_calibration_rows_are_survived_with_a_warning(start, mlp, data, method):
    train = torch.randn(4, 12)
    train[:, 0], train[:, 1] = 0, train[:, 2]
    job = start(mlp, data, train=train, method=method)
    assert accuracy(job.refitted(0.3), *data) > accuracy(mlp, *data) - 0.02
    assert any("damped more" in warning for warning in job.warnings)


def test_the_scale_of_a_layer_does_not_matter(start, mlp, data):
    def by_lamp():
        job = start(mlp, data, distill_steps=30)
        recipe = job.space.recipe_at(
            job.space.rule_at(job.compression.rules(job.source)["lamp"], job.space.high, 364), 364
        )
        return recipe.rates, job.checkpoint(recipe.options).validation.divergence

    plain_rates, plain = by_lamp()
    for parameter, factor in ((mlp[0].weight, 1e-3), (mlp[0].bias, 1e-3), (mlp[2].weight, 1e3)):
        parameter.data *= factor
    scaled_rates, scaled = by_lamp()
    assert scaled_rates == pytest.approx(plain_rates, abs=0.01)
    assert scaled == pytest.approx(plain, rel=0.1)


def test_batch_norm_statistics_are_exported_as_they_were_scored():
    model = trained(models.cnn, *blobs(1000, seed=0, shape=(1, 8, 8))).train()
    data, held = (blobs(300, seed, shape=(1, 8, 8)) for seed in (1, 2))
    result = quick(model, data, holdout=held, target="3x", search="rules", distill_steps=10)
    torch.testing.assert_close(result.model[1].state_dict(), model[1].state_dict(), rtol=0, atol=0)
    loss = nn.functional.cross_entropy(result.model(held[0]), held[1])
    assert result.report["metrics"]["holdout"]["pruned"]["loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("method", ["auto", "magnitude", "wanda", "sparsegpt"])
def test_zeros_stay_zeros_when_our_output_is_pruned_again(start, mlp, data, method):
    first = start(mlp, data).refitted(0.6)
    job = start(first, data, method=method, distill_steps=10)
    left = sum(int(layer.weight.count_nonzero()) for layer in first[::2])
    assert job.compression.dense_cost == left
    second = job.module(job.checkpoint(job.space.recipe_at(job.space.high, left // 2).options).path)
    for before, after in zip(first[::2], second[::2], strict=True):
        assert not after.weight[before.weight == 0].any()
    assert sum(layer.weight.count_nonzero() for layer in second[::2]) == left // 2
