import warnings

import pytest
import torch

from evoprune.pruning.runtime.isolation import isolated
from evoprune.pruning.runtime.pool import InProcessPool
from evoprune.pruning.runtime.scoring import score
from evoprune.workers.processes import ProcessPool
from tests import models, texts
from tests.heads import two_heads, two_labels
from tests.parts import load, prepare
from tests.support import accuracy, blobs, chains, quick, trained

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def placement(member):
    member.become(member.sources.dense, member.compression.recipe((100, 100, 50)))
    for runner in (member.teacher, member.student):
        runner.reset()
    models = member.teacher.model, member.student.model
    tensors = [member.data.batches("search")[0].x, *(each for model in models for each in model.parameters())]
    return {str(each.device) for each in tensors}


def test_each_member_holds_model_and_data_on_its_own_gpu(job, tmp_path):
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    with ProcessPool(devices, tmp_path) as pool:
        load(pool, prepare(**job, device="cuda:0", method="magnitude"), len(devices))
        assert pool.run([placement] * len(devices), range(len(devices))) == [{device} for device in devices]


def test_scoring_waits_for_the_gpu_no_more_often_with_more_batches(mlp, tmp_path):
    def waits(member):
        score(member.student, member.teacher, "search", divergence=True)
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                score(member.student, member.teacher, "search", divergence=True)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing CUDA" in str(each.message) for each in caught)

    counts = []
    for rows in (400, 20_000):
        pool = InProcessPool("cuda:0", tmp_path)
        with isolated():
            load(pool, prepare(mlp, blobs(rows, seed=0), device="cuda:0"))
            counts += pool.run([waits])
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("method", ["auto", "magnitude", "wanda", "sparsegpt"])
def test_what_a_gpu_verified_holds_on_the_cpu(method):
    model, holdout = trained(models.cnn, *blobs(1000, 0, (1, 8, 8))), blobs(2000, 2, (1, 8, 8))
    result = quick(model, blobs(1000, 1, (1, 8, 8)), holdout=holdout, method=method, distill_steps=20, workers=None)
    assert result.report["devices"][0] == "cuda:0"
    assert result.report["size"]["compression"] > 1.2
    assert accuracy(model, *holdout) - accuracy(result.model, *holdout) <= 0.023


def test_a_recurrent_model_on_the_gpu_is_distilled_and_comes_back_there():
    model = trained(models.TiedLm, *chains(2000, seed=0)).cuda()
    result = quick(model, chains(600, seed=1), "perplexity:10%", distill_steps=20)
    assert result.model.encoder.weight.is_cuda
    assert not any("gradients could not" in warning for warning in result.report["warnings"])


def test_batchnorm_is_retrained_on_the_gpu():
    train, data = blobs(1000, 0, (1, 8, 8)), blobs(600, 1, (1, 8, 8))
    model = trained(models.cnn, *train)
    result = quick(model, data, target="20x", train=train, rounds=2, epochs=2)
    assert result.report["rounds"][-1]["returned"]
    assert accuracy(result.model, *data) == pytest.approx(accuracy(model, *data), abs=0.1)


@pytest.mark.parametrize("parallel", [False, True])
def test_text_is_retrained_and_scored_on_the_gpu(tmp_path, parallel):
    if parallel:
        job = texts.parallel_job(tmp_path) | {"train": texts.parallel_files(tmp_path, "train", 600, seed=0)}
    else:
        job = texts.plain_job(tmp_path) | {"train": texts.write(tmp_path / "train", texts.sentences(1500, seed=0))}
    report = quick(**job, epochs=2).report
    assert (report["devices"], report["verdict"]) == (["cuda:0"], "verified")
    assert report["rounds"][0]["status"] != "diverged"


@pytest.mark.parametrize("options", [{"structure": "2:4"}, {"structure": "channels", "minimize": "latency"}], ids=str)
def test_patterns_and_channels_are_searched_and_retrained_on_the_gpu(mlp, data, options):
    result = quick(mlp, data, "accuracy:3pt", train=blobs(1000, seed=0), epochs=1, distill_steps=10, **options)
    assert (result.report["devices"], result.report["verdict"]) == (["cuda:0"], "verified")
    assert accuracy(result.model, *data) > accuracy(mlp, *data) - 0.04


def test_a_second_output_is_held_on_the_gpu():
    model, (x, y, _) = two_heads(), two_labels(1200, seed=1)
    report = quick(model, (x, y), distill_steps=10).report
    assert report["verdict"] == "verified"
    assert [each["metric"] for each in report["budgets"] if each["held"]] == ["accuracy", "output-error[1]"]
