import copy
import subprocess
import sys
import threading

import pytest
import torch
from sklearn.metrics import f1_score
from torch.utils.data import DataLoader, TensorDataset

import evoprune
from tests.forking import fork_children
from tests.support import blobs, quick, rates

two_processes = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs CPU processes or two GPUs")


def test_the_public_surface():
    assert evoprune.__all__ == ["Client", "EvopruneError", "Job", "JobError", "JobSpec", "Result", "SpecError", "prune"]
    assert all(getattr(evoprune, name).__name__ == name for name in evoprune.__all__)


def test_the_callers_model_and_torch_are_left_untouched(mlp, data):
    before, random_state = copy.deepcopy(mlp.train()), torch.get_rng_state()
    torch.set_num_threads(2)
    try:
        result = quick(mlp, data, distill_steps=10)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(mlp.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert mlp.training and torch.is_grad_enabled() and torch.equal(torch.get_rng_state(), random_state)
    assert all(each.requires_grad and each.grad is None for each in (*mlp.parameters(), *result.model.parameters()))


def test_a_shuffling_loader_gives_the_same_answer_each_time(mlp, data):
    loader = DataLoader(TensorDataset(*data), batch_size=50, shuffle=True)
    assert rates(quick(mlp, loader).report) == rates(quick(mlp, loader).report)


@pytest.mark.parametrize(
    ("score", "higher_is_better"),
    [
        (lambda outputs, y: f1_score(y, outputs.argmax(1), average="macro"), True),
        (lambda outputs, y: -outputs.softmax(1)[range(len(y)), y], False),
    ],
)
def test_the_users_own_score_is_held_within_budget(mlp, data, score, higher_is_better):
    x, y = blobs(600, seed=2)
    result = quick(mlp, data, "score:3%", holdout=(x, y), score=score, higher_is_better=higher_is_better)
    with torch.no_grad():
        dense, pruned = (float(torch.as_tensor(score(each(x), y)).mean()) for each in (mlp, result.model))
    assert result.report["metrics"]["holdout"]["pruned"]["score"] == pytest.approx(pruned, rel=1e-4)
    assert abs(pruned - dense) <= 0.03 * abs(dense)
    assert result.report["size"]["compression"] > 2


def test_the_users_own_score_gets_y_as_it_was_given():
    model, x = torch.nn.Sequential(torch.nn.Linear(30, 1), torch.nn.Flatten(0)), torch.randn(300, 30)
    y = model(x).detach() + 0.1 * torch.randn(300)
    report = quick(model, (x, y), "score:20%", score=lambda out, y: (out - y).square().mean(), higher_is_better=False)
    pruned = report.report["metrics"]["holdout"]["pruned"]
    assert pruned["score"] == pytest.approx(pruned["mse"], rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"target": "12x", "distill_steps": 30}, {"target": "12x", "epochs": 1}])
def test_the_callers_autocast_does_not_reach_the_job(mlp, data, monkeypatch, options):
    for module in ("job.preparation", "training.distillation", "compression.calibration", "models.precision"):
        monkeypatch.setattr(f"evoprune.pruning.{module}.has_bfloat16", lambda _: True)
    options = options | ({"train": blobs(300, seed=5), "rounds": 1} if "epochs" in options else {})
    with torch.autocast("cpu"):
        inside = quick(mlp, data, **options).report
    assert inside["metrics"] == quick(mlp, data, **options).report["metrics"]


def test_warnings_reach_the_caller(mlp):
    with pytest.warns(UserWarning, match="cannot resolve"):
        evoprune.prune(mlp, blobs(200, seed=1), "accuracy:0.1pt", search="rules", method="wanda", workers=1)


def test_saving_never_overwrites_other_files(mlp, data, tmp_path):
    result = quick(mlp, data)
    assert result.save(tmp_path / "a") == result.save(tmp_path / "a")
    with pytest.raises(evoprune.SpecError, match="not from this job"):
        quick(result.model, data).save(tmp_path / "a")
    (tmp_path / "load.py").write_text("mine")
    with pytest.raises(evoprune.SpecError, match="already holds load.py"):
        result.save(tmp_path)
    assert (tmp_path / "load.py").read_text() == "mine"


@two_processes
def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch, evoprune\n"
        "class Net(torch.nn.Linear): pass\n"
        "model, x = Net(20, 5), torch.randn(200, 20)\n"
        "result = evoprune.prune(model, (x, model(x)), target='2x', workers=2, search='rules', distill_steps=0)\n"
        "print(len(result.report['devices']))\n"
    )
    assert subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True).stdout == "2\n"


@two_processes
def test_what_cannot_travel_runs_in_this_process(mlp, data, monkeypatch):
    fork_children(monkeypatch)
    lock = threading.Lock()
    report = quick(
        mlp, data, "score:3%", score=lambda out, y: lock and out.argmax(1) == y, higher_is_better=True, workers=2
    ).report
    assert (report["verdict"], len(report["devices"])) == ("verified", 1)
