"""What a job on a GPU needs, as far as a CPU can show it."""

import errno
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors import SafetensorError
from torch import nn

from evoprune import JobError
from evoprune.pruning.compression.blocks import finding
from evoprune.pruning.data import examples
from evoprune.pruning.data.examples import NamedInputCollator
from evoprune.pruning.data.text import in_stretches
from evoprune.pruning.export import weight_files
from evoprune.pruning.models.modes import differentiable
from evoprune.pruning.models.named_devices import OnOneDevice
from evoprune.pruning.runtime.failures import member_failure
from evoprune.pruning.runtime.isolation import isolated
from evoprune.pruning.runtime.scoring import score_dense
from tests import residual, texts
from tests.parts import prepare, with_plan
from tests.support import accuracy, blobs, quick

GLOBAL_DEVICE = torch.device("cuda")


class WithGlobalDevice(nn.Sequential):
    def forward(self, x):
        return super().forward(x.cuda() * torch.ones(12, device=GLOBAL_DEVICE)).to(GLOBAL_DEVICE, torch.float32)


@pytest.mark.parametrize("options", [{}, {"structure": "channels", "export": "onnx"}], ids=str)
def test_a_model_that_names_a_device_gives_the_result_of_one_that_does_not(mlp, data, options, older_exporter):
    named, plain = quick(WithGlobalDevice(*mlp), data, **options), quick(mlp, data, **options)
    assert named.report["metrics"] == plain.report["metrics"] and named.report["verdict"] == "verified"
    with OnOneDevice(torch.device("cpu")):
        assert accuracy(named.model, *data) == accuracy(plain.model, *data)


def settings():
    backends = torch.backends
    owners = backends, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    return [torch.get_default_device(), torch.get_default_dtype(), *(each.fp32_precision for each in owners)]


@pytest.fixture
def _restoring_settings():
    yield
    torch.set_default_device(None)
    torch.set_default_dtype(torch.float32)
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True


@pytest.mark.usefixtures("_restoring_settings")
def test_the_callers_settings_neither_affect_a_job_nor_are_changed_by_it(mlp, data, monkeypatch):
    expected = quick(mlp, data, structure="channels", distill_steps=5).model.state_dict()
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda _: pytest.fail("every GPU was reseeded"))
    before = settings()
    found = quick(mlp, data, structure="channels", distill_steps=5).model.state_dict()
    assert settings() == before and torch.get_float32_matmul_precision() == "medium"
    assert all(found[name].equal(expected[name]) for name in expected)


@pytest.mark.usefixtures("_restoring_settings")
def test_tf32_is_off_in_a_job_by_either_of_torchs_switches():
    torch.backends.fp32_precision = "tf32"
    before = settings()
    with torch.device("meta"), isolated():
        assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
        assert "tf32" not in settings() and torch.zeros(1).is_cpu
    assert settings() == before


@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, "No space left on device"), SafetensorError("I/O error: No space left on device (os 28)")],
    ids=repr,
)
def test_a_full_disk_is_called_that(mlp, data, error, monkeypatch):
    def fail(*_):
        raise error

    assert str(member_failure(error, "cuda:0")).startswith("The disk is full.")
    monkeypatch.setattr(weight_files.Packed, "write", fail)
    with pytest.raises(JobError, match=r"The disk is full.*TMPDIR"):
        quick(mlp, data)


def test_only_a_misplaced_tensor_gets_the_hint_for_one():
    misplaced = RuntimeError("Expected all tensors to be on the same device, but found at least two devices")
    hinted = ["input's device" in str(member_failure(each, "cuda:0")) for each in (misplaced, OSError("Bad device"))]
    assert hinted == [True, False]


def test_recurrent_layers_are_differentiated_with_cudnn_and_without_dropout():
    model, x = nn.LSTM(4, 4, 2, dropout=0.5).eval(), torch.randn(5, 3, 4)
    expected = model(x)[0]
    with differentiable(model, []):
        assert torch.backends.cudnn.enabled and model.training  # which cuDNN's backward pass needs
        torch.testing.assert_close(model(x)[0], expected)
    assert (model.training, model.dropout) == (False, 0.5)


def test_running_text_is_scored_in_stretches_that_each_carry_their_state(start, tmp_path):
    job = prepare(**texts.plain_job(tmp_path), window=6, device="cuda:0")
    job = with_plan(job, batch_size=7, held_out_batch_size=7, method="magnitude")
    holdout, member = job.workload.splits["holdout"], start(job).member
    batches, found = member.data.batches("holdout"), score_dense("holdout", member)
    assert sorted(batches.order().tolist()) == list(range(len(holdout)))
    assert [len(batches[end].x) for end in (0, -1 + len(batches))] == [7, 6]

    expected = torch.zeros(len(holdout))
    for rows in torch.arange(len(holdout)).split(len(batches)):  # Each stretch by itself, a row at a time.
        splits = job.workload.splits | {"holdout": holdout.take(rows.tolist())}
        alone = with_plan(replace(job, workload=replace(job.workload, splits=splits)), stretch_rows=0)
        expected[rows] = torch.tensor(score_dense("holdout", start(alone).member).sums["loss"]).float()
    assert found.sums["loss"] == pytest.approx(expected[batches.order()].numpy(), rel=1e-4)


@pytest.mark.parametrize(
    ("rows", "batch_size", "sizes"), [(3, 64, [1] * 3), (20, 64, [3] * 4 + [2] * 4), (40, 2, [2] * 20)]
)
def test_stretches_are_never_short_and_batches_never_too_large(rows, batch_size, sizes):
    assert [len(each) for each in in_stretches(rows, batch_size, least_rows=8)] == sizes


def test_batches_of_named_inputs_count_against_the_cache(monkeypatch):
    monkeypatch.setattr(examples, "_CACHE_BYTES", 2500)
    batches = NamedInputCollator({"a": torch.zeros(100, 25)}).examples(None, "data").batches(10, torch.device("cpu"))
    assert len(list(batches)) == 10 and len(batches._cache) == 3


def test_a_deep_models_blocks_are_tried_together_and_found_as_if_alone(monkeypatch):
    class Odd(residual.Parallel):
        def forward(self, x):
            return super().forward(x) * self.left[0].weight.mean().sign()  # Without that branch it is NaN.

    def blocks_and_trials(layers):
        model, trials, fault = residual.Stack(partial(next, iter(layers)), len(layers)), [], finding._Finder._fault
        with monkeypatch.context() as patch:
            patch.setattr(finding._Finder, "_fault", lambda *each: trials.append(1) or fault(*each))
            job = prepare(model, blobs(16, 0, (6, 16)), structure="blocks", target="10%")
        return [each.name for each in job.compression.decisions], len(trials)

    alike = [residual.Parallel() for _ in range(17)]
    one_odd = [*alike[:5], Odd(), *alike[5:9]]
    (names, trials), (with_odd, _) = blocks_and_trials(alike), blocks_and_trials(one_odd)
    assert len(names) == 34 and trials <= 21
    assert "layers.5.left" not in with_odd and "layers.6.left" in with_odd


def test_a_survey_that_cannot_afford_a_candidate_for_each_decision_is_left_out(mlp, data, monkeypatch):
    job = prepare(mlp, data)
    candidate_macs = job.cost.macs * job.workload.plan.probe_rows
    for candidates, expected in [(1000, 160), (3.5, 3), (2.5, 0)]:
        monkeypatch.setattr("evoprune.pruning.job.planning._SURVEY_MACS", candidates * candidate_macs)
        assert prepare(mlp, data).workload.plan.survey_size == expected
