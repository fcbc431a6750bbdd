"""What a whole job promises."""

import json
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from evoprune import SpecError
from evoprune.pruning.job.builder import Builder
from evoprune.pruning.runtime import clock
from evoprune.pruning.runtime.batching import DeviceData
from evoprune.pruning.runtime.scoring import score_dense
from tests import models
from tests.parts import checked, prepare
from tests.support import MODELS, accuracy, blobs, chains, quick, rates, trained


@pytest.mark.parametrize("search", ["ncs", "classic", "rules"])
def test_the_reports_figures_are_those_of_the_files(mlp, data, search, tmp_path):
    holdout, test = blobs(1500, seed=2), blobs(4000, seed=3)
    result = quick(mlp, data, holdout=holdout, test=test, search=search, distill_steps=20)
    report = json.loads((result.save(tmp_path) / "report.json").read_text())
    state = load_file(tmp_path / "model/model.safetensors")
    fresh = models.mlp()
    fresh.load_state_dict(state)

    assert report == result.report
    assert (report["format"], report["verdict"]) == (1, "verified")
    for split, examples in {"search": data, "holdout": holdout, "test": test}.items():
        assert report["metrics"][split]["dense"]["accuracy"] == pytest.approx(accuracy(mlp, *examples))
        assert report["metrics"][split]["pruned"]["accuracy"] == pytest.approx(accuracy(fresh, *examples))
    lost = accuracy(mlp, *holdout) - accuracy(fresh, *holdout)
    low, high = report["metrics"]["holdout"]["lost"]["accuracy"]["interval"]
    assert low < lost < high
    assert lost <= 0.02 + 1e-9
    assert accuracy(mlp, *test) - accuracy(fresh, *test) < 0.035
    size = report["size"]["pruned"]
    assert size["nonzero"] == sum(each.count_nonzero() for each in state.values()) < size["parameters"] / 2
    assert size["bytes"] == (tmp_path / "packed.safetensors").stat().st_size
    assert (size["macs"], size["latency_ms"] > 0) == (1824, True)
    assert rates(report) == pytest.approx({name: (state[name] == 0).double().mean().item() for name in rates(report)})
    assert report["baselines"][0]["nonzero"] == size["nonzero"]
    assert size["nonzero"] in [point["nonzero"] for point in report["frontier"]]


def test_load_py_needs_nothing_of_evoprune(mlp, data, tmp_path):
    result = quick(mlp, data, target="4x", search="rules")
    script = (
        "import runpy, sys, torch; sys.modules.update(evoprune=None); from load import load_pruned; "
        "model = load_pruned(runpy.run_path(sys.argv[1])['mlp'](), 'packed.safetensors'); "
        "torch.save(model.state_dict(), 'again.pt')"
    )
    subprocess.run([sys.executable, "-c", script, MODELS], cwd=result.save(tmp_path), check=True)
    torch.testing.assert_close(torch.load(tmp_path / "again.pt"), result.model.state_dict(), rtol=0, atol=0)


def test_refitting_beats_the_classic_search_and_distilling_helps(mlp, data):
    def divergence(**options):
        return quick(mlp, data, target="8x", train=blobs(2000, seed=4)[0], **options).report["frontier"][0][
            "divergence"
        ]

    assert divergence(distill_steps=200) < divergence() < 0.5 * divergence(method="magnitude")


def test_the_search_finds_what_no_rule_knows_and_is_never_worse():
    class Lopsided(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = nn.Linear(30, 30), nn.Linear(30, 30)

        def forward(self, x):
            return self.loud(x) + 0.1 * self.quiet(x)

    model, x = Lopsided().requires_grad_(False), torch.randn(600, 30)
    report = quick(model, (x, model(x)), target="50%", generations=25, method="magnitude").report
    assert report["search"]["rates_from"] == "ncs"
    assert rates(report)["quiet.weight"] > 0.7 > 0.3 > rates(report)["loud.weight"]
    assert report["frontier"][0]["divergence"] < 0.4 * report["baselines"][0]["divergence"]


def test_neither_test_nor_held_out_data_steers_the_search(mlp, data):
    def run(holdout_seed, test_seed):
        return quick(
            mlp, data, target="4x", holdout=blobs(300, holdout_seed), test=blobs(300, test_seed), distill_steps=9
        )

    torch.testing.assert_close(run(2, 3).model.state_dict(), run(4, 5).model.state_dict(), rtol=0, atol=0)
    x, y = blobs(300, seed=3)
    right, wrong = (quick(mlp, data, test=test, method="magnitude") for test in ((x, y), (-x, y.flip(0))))
    assert rates(right.report) == rates(wrong.report)


def test_the_held_out_half_is_first_scored_after_the_search_and_the_test_data_last(mlp, data, monkeypatch):
    order, batches, build = [], DeviceData.batches, Builder.build
    monkeypatch.setattr(DeviceData, "batches", lambda self, split: order.append(split) or batches(self, split))
    monkeypatch.setattr(Builder, "build", lambda self, each: order.append("checkpoint") or build(self, each))
    quick(mlp, data, test=blobs(100, seed=3), method="wanda")
    assert order.index("checkpoint") < order.index("holdout")
    assert "checkpoint" not in order[order.index("test") :]


def test_half_of_one_small_layer_is_reported_as_a_share_of_the_whole_model():
    model = trained(lambda: models.TiedLm(vocabulary=900), *chains(2000, seed=0))
    result = quick(model, chains(300, seed=1), target="50%", include="rnn.weight_ih*")
    report, parameters = result.report, sum(each.numel() for each in model.parameters())
    assert (report["verdict"], rates(report)) == ("measured", {"rnn.weight_ih_l0": 0.5})
    assert report["size"]["sparsity"] == pytest.approx(864 / parameters)
    assert [each["name"] for each in report["skipped"]] == ["encoder.weight", "rnn.weight_hh_l0"]
    changed = [name for name, each in result.model.state_dict().items() if not each.equal(model.state_dict()[name])]
    assert changed == ["rnn.weight_ih_l0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "0"}, r"'0' matches no weight. Did you mean '0\.\*'"),
        ({"exclude": "head.*"}, "exclude: 'head.*' matches no weight"),
        ({"initial_rate": {"0.wieght": 0.5}}, "Did you mean '0.weight'"),
        ({"target": "10x", "bounds": [0, 0.5]}, "At most 2x"),
        ({"budget": "score:1%"}, "your own function"),
    ],
)
def test_a_spec_that_does_not_fit_the_model_is_explained(mlp, data, options, message):
    with pytest.raises(SpecError, match=message):
        prepare(mlp, data, **options)


@pytest.mark.parametrize("search", ["ncs", "classic"])
def test_the_search_settings_are_followed(mlp, data, search):
    options = {
        "method": "wanda",
        "population": 3,
        "generations": 7,
        "bounds": (0.2, 0.6),
        "initial_rate": {"0.weight": 0.3},
    }
    report = quick(mlp, data, "accuracy:5pt", search=search, **options).report
    assert all(0.2 <= rate <= 0.6 for rate in rates(report).values())
    assert (report["search"]["generations"], report["spec"]["population"]) == (7, 3)


def test_regression_is_never_broadcast():
    x = torch.randn(2600, 12)
    y = x[:, 0] * x[:, 1].tanh() + 0.3 * torch.randn(2600)
    model = trained(lambda: models.mlp(outputs=1), x[:2000], y[:2000], steps=300)
    result = quick(model, (x[2000:2300], y[2000:2300]), "mse:10%", holdout=(x[2300:], y[2300:]))
    holdout = result.report["metrics"]["holdout"]
    assert holdout["pruned"]["mse"] == pytest.approx((result.model(x[2300:])[:, 0] - y[2300:]).square().mean().item())
    assert holdout["pruned"]["mse"] <= 1.1 * holdout["dense"]["mse"]
    assert result.report["size"]["compression"] > 2
    with pytest.raises(SpecError, match="near chance.*answering the mean"):
        checked(model, (x, y.flip(0)), "mse:10%")


def test_a_model_that_ends_in_a_softmax_is_scored_like_one_that_does_not(start, mlp, data):
    jobs = start(mlp, data), start(nn.Sequential(*mlp, nn.Softmax(1)), data)
    plain, softmax = (job.workload.values(score_dense("holdout", job.member)) for job in jobs)
    assert softmax == pytest.approx(plain, rel=1e-4)


def test_a_broken_baseline_stops_the_job(mlp, data):
    x, y = data
    constant = models.mlp()
    constant[4].bias.data[0] = 99
    for model, labels in ((mlp, (y + 1) % 4), (mlp, y.flip(0)), (constant, (y == 3).long())):
        with pytest.raises(SpecError, match="near chance"):
            checked(model, (x, labels))
    assert (
        "verifies little"
        in quick(mlp, data, holdout=(-x, y.flip(0)), target="2x", search="rules").report["warnings"][-1]
    )


def test_a_time_limit_ends_the_search_with_a_verified_result(mlp, data, monkeypatch):
    class Ticking:
        """A clock on which each reading takes a second."""

        now = time.time()

        def time(self):
            self.now += 1
            return self.now

    monkeypatch.setattr(clock, "time", Ticking())
    report = quick(mlp, data, generations=10**6, time_limit="4m").report
    assert (report["verdict"], report["time_limit_reached"]) == ("verified", True)
    assert report["search"]["generations"] > 0 and report["seconds"] < 240


def test_a_generous_time_limit_changes_nothing(mlp, data):
    report = quick(mlp, data, time_limit="5h", distill_steps=10).report
    assert not report["time_limit_reached"]
    assert rates(report) == rates(quick(mlp, data, distill_steps=10).report)


def test_a_callable_that_always_returns_one_module_is_judged_like_any_other(job):
    same, fresh = (
        quick(**job | {"model": f"{MODELS}:{name}"}, method="magnitude").report for name in ("the_same_mlp", "mlp")
    )
    assert same["metrics"] == fresh["metrics"]


def test_a_rule_that_collapses_does_not_lure_the_search_further_out(mlp, data):
    """This model loses a class at about 20x. Past that, the least bad rule is one that is useless within budget."""
    mlp[0].weight.data /= 100
    report = quick(mlp, (100 * data[0], data[1]), distill_steps=10).report
    assert report["size"]["compression"] > 5
