"""Going on from a snapshot, and getting by with little."""

import json
import resource
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from evoprune import JobSpec
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.runtime import snapshots
from evoprune.pruning.runtime.snapshots import Snapshots
from evoprune.workers.launch import launch
from tests.support import COMMAND, blobs, command, eventually, flags, quick, rates, troubled

JOBS = {
    "ncs": {"generations": 12},
    "classic": {"generations": 12, "search": "classic", "distill_steps": 0},
    "rounds": {"generations": 4, "rounds": 2, "epochs": 1},
    "latency": {"generations": 4, "rounds": 2, "epochs": 1, "structure": "channels", "minimize": "latency"},
}


@pytest.mark.parametrize("kind", JOBS)
def test_a_job_ends_the_same_from_any_of_its_snapshots(job, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_PERIOD_SECONDS", 0)
    np.savez(tmp_path / "train.npz", **dict(zip("xy", blobs(600, seed=0), strict=True)))
    spec, copies = JobSpec(**job | JOBS[kind], train=str(tmp_path / "train.npz")), []

    def run(name, folder, on_write=lambda: None):
        (tmp_path / name).mkdir()
        launch(
            Inputs(spec),
            ["cpu"],
            tmp_path / name,
            (events := []).append,
            time.time(),
            True,
            Snapshots(folder, on_write),
        )
        work = sum(each.kind in ("generation", "training") for each in events)
        return (tmp_path / name / "packed.safetensors").read_bytes(), work

    folder = tmp_path / "snapshot"
    unbroken, work = run("unbroken", folder, lambda: copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}")))
    resumed = [run(f"from-{place}", Path(copies[place])) for place in (len(copies) // 3, 2 * len(copies) // 3, -1)]
    assert all(packed == unbroken for packed, _ in resumed)
    assert work > resumed[0][1] > resumed[1][1] > resumed[2][1] == 0
    assert {each.suffix for each in folder.iterdir()} <= {".json", ".safetensors"}


def test_run_resumes_after_sigkill_and_refuses_another_job_meanwhile(job, tmp_path):
    spec = job | troubled("slow", marker=str(tmp_path / "slow")) | {"generations": 200}
    arguments, snapshot = ["run", *flags(**spec, out=tmp_path / "out")], tmp_path / "out/.resume/snapshot.json"
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL) as first:
        try:
            eventually(lambda: snapshot.exists() and json.loads(snapshot.read_text())["advances"] > 12)
        finally:
            first.kill()
    other = command(*arguments, "--seed=1")
    assert (other.returncode, "a different job" in other.stderr) == (2, True)
    (tmp_path / "slow.go").touch()
    again = command(*arguments, "--workers=1", "--json")
    assert "resume" in again.stderr and "Generation 10:" not in again.stderr
    assert rates(json.loads(again.stdout)) == rates(quick(**spec).report)
    assert not snapshot.parent.exists()


def test_a_job_needs_few_open_files_and_no_named_shared_memory(job, tmp_path):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    arguments, mapped = flags(**job | {"generations": 60}, out=tmp_path), set()
    with subprocess.Popen([*COMMAND, "run", *arguments], preexec_fn=few_files, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            mapped |= set(Path(f"/proc/{process.pid}/maps").read_text().split())
            time.sleep(0.1)
    assert process.returncode == 0
    assert "/memfd:evoprune-results" in mapped and not any(each.startswith("/dev/shm/torch") for each in mapped)
