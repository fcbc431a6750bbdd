"""Jobs on a stand-in accelerator, which refuses to mix devices and counts its bytes."""

import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.workers.standin_jobs import DEEP_BYTES, JOBS


@pytest.fixture(scope="module")
def on_standin():
    """Runs a job there, with the arguments of `on_standin.run`."""
    command, root = [sys.executable, "-m", "tests.workers.on_standin"], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        @cache
        def run(job, **arguments):
            print(json.dumps({"job": job, **arguments}), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield run


def report_of(answer):
    assert "error" not in answer, answer["trace"]
    assert answer["left_bytes"] == 0
    return answer["report"]


def relief(report):
    return [each.partition(", so ")[2][:24] for each in report["warnings"] if each.startswith("Memory ran out")]


@pytest.mark.parametrize("job", [name for name in JOBS if not name.startswith("deep")])
def test_a_job_keeps_to_its_device_and_its_estimate_and_leaves_nothing(on_standin, job):
    answer = on_standin(job)
    report = report_of(answer)
    assert report["devices"] == ["standin:0"] and report["verdict"] != "unchanged"
    assert 0 < answer["peak_bytes"] == report["usage"]["peak_device_bytes"][0] <= report["plan"]["expected_peak_bytes"]
    assert not [each for each in report["warnings"] if "could not" in each or "Memory" in each]


@pytest.mark.parametrize("job", ["causal-lm-bfloat16", "latency", "retraining"])
def test_models_on_the_host_give_the_answer_of_those_on_the_device(on_standin, job):
    resident, offloaded = on_standin(job), on_standin(job, resident_models=0, training_activation_bytes=0)
    assert offloaded["peak_bytes"] <= resident["peak_bytes"]
    if job == "latency":  # Timings choose its rates.
        assert report_of(offloaded)["verdict"] == "measured"
    else:
        assert report_of(offloaded)["metrics"] == report_of(resident)["metrics"]


@pytest.mark.parametrize("job", ["deep", "deep-bfloat16"])
def test_a_model_of_24_blocks_takes_under_three_times_its_bytes(on_standin, job):
    model_bytes = DEEP_BYTES // (2 if job == "deep-bfloat16" else 1)
    answer = on_standin(job, capacity_bytes=8 * model_bytes)
    assert 2 * model_bytes < answer["peak_bytes"] <= report_of(answer)["plan"]["expected_peak_bytes"] < 3 * model_bytes


def test_a_device_that_is_fuller_than_planned_shrinks_batches_and_then_offloads(on_standin):
    roomy = on_standin("deep", capacity_bytes=8 * DEEP_BYTES)
    tight = on_standin("deep", capacity_bytes=8 * DEEP_BYTES, taken_bytes=int(6.6 * DEEP_BYTES))
    assert relief(report_of(tight)) == ["batches were made smalle", "the dense model was kept"]
    found, expected = (each["report"]["metrics"]["holdout"]["pruned"] for each in (tight, roomy))
    assert found == pytest.approx(expected, rel=0.1)


def test_a_model_too_large_to_train_whole_is_trained_by_blocks(on_standin):
    answer = on_standin("deep-distilled", capacity_bytes=8 * DEEP_BYTES, taken_bytes=4 * DEEP_BYTES)
    untrained = report_of(on_standin("deep", capacity_bytes=8 * DEEP_BYTES))
    assert "fewer layers were traine" in relief(report_of(answer))
    errors = [each["metrics"]["holdout"]["pruned"]["output-error"] for each in (answer["report"], untrained)]
    assert errors[0] < 0.97 * errors[1]


def test_a_device_that_nothing_fits_says_how_much_was_needed(on_standin):
    answer = on_standin("deep", capacity_bytes=DEEP_BYTES // 10)
    needed, has = map(float, re.search(r"needed at least ([\d.]+) MB.* has ([\d.]+) MB", answer["error"]).groups())
    assert needed > has == pytest.approx(DEEP_BYTES / 1e7, rel=0.01)
    assert answer["left_bytes"] == 0
