"""The GPUs here are mocks of the few calls that the survey makes."""

import io
import json
import logging
import os
import subprocess
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
import torch

import evoprune
from evoprune import JobError, SpecError
from evoprune.service import library
from evoprune.service.server import Server
from evoprune.service.settings import Settings
from evoprune.workers import devices
from evoprune.workers.devices import grant, local_devices, offered_devices
from evoprune.workers.messages import ENVIRONMENT
from tests.service.support import invoke
from tests.support import flags, quick

GPUS = [f"cuda:{index}" for index in range(8)]
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nFor debugging consider passing"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Takes what a kernel raises on each GPU, or None where it works. Gives the list of the surveys that were run."""

    def machine(*kernel_errors, at_start=None, build="2.13.0"):
        (device_files := tmp_path / "dev").mkdir()
        for index in range(len(kernel_errors)):
            (device_files / f"nvidia{index}").touch()
        surveys = []

        def start():
            if at_start:
                raise RuntimeError(at_start)

        def ones(size, device):
            if error := kernel_errors[torch.device(device).index]:
                raise RuntimeError(error)
            return torch.zeros(size)

        def properties(index):
            return SimpleNamespace(name="V100", total_memory=16 << 30, major=7, minor=0, uuid=f"u{index}")

        def run(command, **_):
            """Only the survey's own process sees CUDA."""
            surveys.append(command)
            with monkeypatch.context() as child, redirect_stdout(io.StringIO()) as printed:
                child.setattr(torch.backends.cuda, "is_built", lambda: "cpu" not in build)
                child.setattr(torch, "ones", ones)
                child.setattr(torch.cuda, "init", start)
                child.setattr(torch.cuda, "device_count", lambda: len(kernel_errors))
                child.setattr(torch.cuda, "get_device_properties", properties)
                child.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
                devices.main()
            return subprocess.CompletedProcess(command, 0, printed.getvalue(), "")

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(devices, "subprocess", SimpleNamespace(run=run, TimeoutExpired=subprocess.TimeoutExpired))
        monkeypatch.setattr(devices, "version", lambda _: build)
        monkeypatch.setattr(devices, "core_count", lambda: 3)
        monkeypatch.setattr(devices, "_DEVICE_FILES", device_files)
        monkeypatch.setattr(devices, "_clean_surveys", {})
        return surveys

    return machine


def test_a_scheduler_and_a_local_job_find_the_same_devices():
    assert list(offered_devices().values()) == local_devices()


def test_gpus_are_used_where_there_are_any_and_are_surveyed_once(machine):
    surveys = machine(None, None)
    assert local_devices(pytest.fail) == ["cuda:0", "cuda:1"]
    assert offered_devices(warn=pytest.fail) == {"gpu-u0": "cuda:0", "gpu-u1": "cuda:1"}
    assert len(surveys) == 1


def test_a_machine_without_gpus_uses_its_cores_with_no_warning(machine):
    surveys = machine(at_start="Found no NVIDIA driver on your system.")
    assert (local_devices(pytest.fail), surveys) == (["cpu"] * 3, [])
    assert list(offered_devices(warn=pytest.fail).values()) == ["cpu"] * 3


@pytest.mark.parametrize(
    ("kernel_error", "options", "words"),
    [
        (None, {"at_start": OLD_DRIVER}, "driver is too old"),
        (None, {"at_start": "Error 802: system not yet initialized"}, "CUDA does not start (Error 802"),
        (None, {"build": "2.13.0+cpu"}, "is a CPU build"),
        (None, {"build": "2.13.0.cpu_mkl"}, "is a CPU build"),
        (NO_KERNEL, {}, "has kernels only for sm_75, sm_80"),
        (
            "CUDA error: uncorrectable ECC error\nFor debugging",
            {},
            "failed on it (CUDA error: uncorrectable ECC error)",
        ),
    ],
)
def test_the_cpu_takes_the_place_of_a_gpu_with_the_reason(machine, kernel_error, options, words):
    machine(kernel_error, **options)
    assert local_devices((said := []).append) == ["cpu"] * 3
    assert words in said[0] and "jobs run on the CPU" in said[1]


@pytest.mark.parametrize("visible", ["", "-1"])
def test_gpus_that_the_user_hid_get_no_warning(machine, monkeypatch, visible):
    surveys = machine(None, at_start=OLD_DRIVER)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (local_devices(pytest.fail), surveys) == (["cpu"] * 3, [])


def test_a_gpu_that_is_only_full_is_still_offered(machine):
    machine("CUDA error: out of memory")
    assert local_devices((said := []).append) == ["cuda:0"]
    assert "is taken" in said[0]


def test_a_server_logs_its_gpus_and_offers_those_that_work_under_their_own_numbers(machine, tmp_path, caplog):
    machine(NO_KERNEL, None)
    caplog.set_level(logging.INFO, "evoprune")
    with Server(tmp_path / "home", "127.0.0.1", 0, False, Settings()):
        (reason, found) = [(each.levelname, each.message) for each in caplog.records if "cuda:" in each.message]
    assert reason[0] == "WARNING" and reason[1].startswith("cuda:0 (V100, 16 GiB, sm_70) is not used")
    assert found == ("INFO", "Found cuda:1 (V100, 16 GiB, sm_70)")
    assert offered_devices(warn=lambda _: None) == {"gpu-u1": "cuda:1"}


def test_run_check_and_prune_say_why_they_use_the_cpu(machine, job, tmp_path, in_process):
    machine(None, at_start=OLD_DRIVER)
    job |= {"search": "rules", "distill_steps": 0, "workers": 1, "budget": "accuracy:9pt"}
    assert "Warning: The NVIDIA driver is too old" in invoke("run", *flags(**job, out=tmp_path / "out")).stderr
    assert "too old" in json.loads(invoke("check", *flags(**job), "--json").stdout)["warnings"][0]
    with pytest.warns(UserWarning) as warned:
        evoprune.prune(**job)
    assert "too old" in str(warned[0].message)


@pytest.mark.parametrize(
    ("code", "words"),
    [("import sys; sys.exit('no libcudart')", "no libcudart"), ("import time; time.sleep(9)", "answer")],
)
def test_a_survey_that_fails_or_hangs_is_an_error_with_the_way_out(monkeypatch, code, words):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_clean_surveys", {})
    monkeypatch.setattr(devices, "version", lambda _: "2.13.0")
    monkeypatch.setattr(devices, "child_command", lambda *_: [sys.executable, "-c", code])
    if "sleep" in code:
        monkeypatch.setattr(devices, "_PROBE_SECONDS", 0.1)
    with pytest.raises(JobError, match=f"{words}.*CUDA_VISIBLE_DEVICES="):
        offered_devices()


def test_no_job_needs_a_c_compiler_and_the_caller_keeps_its_own_choice(mlp, data, monkeypatch):
    native = pytest.importorskip("torch.backends.python_native")
    before, launch, during = dict(os.environ), library.launch, []

    def watched(*arguments, **options):
        during.append([getattr(native, name).enabled for name in ("triton", "cutedsl")])
        return launch(*arguments, **options)

    monkeypatch.setattr(library, "launch", watched)
    with native.cutedsl.disabled():
        quick(mlp, data, search="rules")
        assert (during, native.triton.enabled, native.cutedsl.enabled) == ([[False, False]], True, False)
    assert os.environ.get("TORCH_DISABLE_NATIVE_JIT") == before.get("TORCH_DISABLE_NATIVE_JIT")
    assert ENVIRONMENT["TORCH_DISABLE_NATIVE_JIT"] == "1"  # for members, Ray actors and a scheduler's jobs


@pytest.mark.parametrize(
    ("free", "workers", "population", "granted"),
    [
        (GPUS, None, None, GPUS),
        (GPUS, 2, None, GPUS[:2]),
        (GPUS, None, 3, GPUS[:3]),
        (GPUS[5:], None, 16, GPUS[5:]),
        (["cpu"] * 2, None, None, ["cpu"] * 2),
        (["cpu"] * 64, None, None, ["cpu"] * 4),
        (["cpu"] * 64, None, 10, ["cpu"] * 10),
        (["cpu"], 2, None, ["cpu"] * 2),
    ],
)
def test_a_job_takes_what_its_members_can_use(free, workers, population, granted):
    assert grant(free, workers, population) == granted


def test_more_gpus_than_there_are_is_refused():
    with pytest.raises(SpecError, match="9 GPUs .* there are 8"):
        grant(GPUS, 9, None)
