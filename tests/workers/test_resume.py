"""Going on from a snapshot, and getting by with little."""

import json
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from evoprune import JobSpec, SpecError
from evoprune.pruning.job import preparation
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.runtime import snapshots
from evoprune.pruning.runtime.snapshots import REPEATED_SEARCH, SNAPSHOT, Snapshots, read_snapshot
from evoprune.workers.launch import launch
from tests import hub
from tests.compatibility.stored import STORED, read, unpack
from tests.forking import forked_command
from tests.parts import inputs_of
from tests.service.support import invoke
from tests.support import blobs, eventually, flags, quick, rates, troubled

JOBS = {
    "ncs": {"generations": 12},
    "classic": {"generations": 12, "search": "classic", "distill_steps": 0},
    "rounds": {"generations": 4, "rounds": 2, "epochs": 1, "method": "magnitude", "distill_steps": 0},
    "latency": {"generations": 4, "rounds": 2, "epochs": 1, "structure": "channels", "minimize": "latency"},
}


@pytest.mark.parametrize("kind", JOBS)
def test_a_job_ends_the_same_from_any_of_its_snapshots(job, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_PERIOD_SECONDS", 0)
    np.savez(tmp_path / "train.npz", **dict(zip("xy", blobs(600, seed=0), strict=True)))
    spec, copies = JobSpec(**job | JOBS[kind], train=str(tmp_path / "train.npz")), []

    def outcome(name, folder, on_write=lambda: None):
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
    unbroken, work = outcome(
        "unbroken", folder, lambda: copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))
    )
    resumed = [outcome(f"from-{place}", Path(copies[place])) for place in (len(copies) // 3, 2 * len(copies) // 3, -1)]
    assert all(packed == unbroken for packed, _ in resumed)
    assert work > resumed[0][1] > resumed[1][1] > resumed[2][1] == 0
    assert {each.suffix for each in folder.iterdir()} <= {".json", ".safetensors"}


def test_a_run_needs_few_files_resumes_after_sigkill_and_refuses_another_job_meanwhile(job, tmp_path, in_process):
    """It begins with the default number of members, each in a process of its own, and goes on with one."""
    few_files = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"
    spec = job | troubled("slow", marker=str(tmp_path / "slow"))
    spec |= {"generations": 80, "method": "magnitude", "distill_steps": 0}
    arguments, snapshot = ["run", *flags(**spec, out=tmp_path / "out")], tmp_path / "out/.resume/snapshot.json"
    with forked_command(*arguments, first=few_files) as first:
        eventually(lambda: snapshot.exists() and json.loads(snapshot.read_text())["advances"] > 40)
        mapped = Path(f"/proc/{first.pid}/maps").read_text()
    assert "/memfd:evoprune-results" in mapped and "/dev/shm/torch" not in mapped
    other = invoke(*arguments, "--seed=1")
    assert (other.exit_code, "a different job" in other.stderr) == (2, True)
    (tmp_path / "slow.go").touch()
    again = invoke(*arguments, "--workers=1", "--json")
    assert "resume" in again.stderr and "Generation 10:" not in again.stderr
    assert rates(json.loads(again.stdout)) == rates(quick(**spec, confidence=0.9).report)
    assert not snapshot.parent.exists()


class CutOff(BaseException):
    pass


def run(inputs, folder):
    """The report of a job whose snapshot is in that folder."""
    with tempfile.TemporaryDirectory() as out:
        return launch(inputs, ["cpu"], Path(out), lambda _: None, time.time(), True, Snapshots(folder)).report


def begin(inputs, folder):
    """Up to the job's first snapshot."""

    def cut_off():
        raise CutOff

    with pytest.raises(CutOff):
        launch(inputs, ["cpu"], folder, lambda _: None, time.time(), True, Snapshots(folder, cut_off))


def test_a_resumed_job_keeps_the_defaults_and_the_plan_that_it_began_with(job, tmp_path, monkeypatch):
    inputs, plan = inputs_of(**job | {"distill_steps": 0}), preparation.make_plan
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(preparation, "make_plan", lambda *given: replace(plan(*given), probe_rows=77))
        begin(inputs, tmp_path)
    saved = read_snapshot(tmp_path)
    assert saved.defaults["confidence"] == 0.9 and "generations" not in saved.defaults
    saved.defaults |= {"confidence": 0.8, "method": "wanda"}
    saved.plan["method"] = "wanda"
    (tmp_path / SNAPSHOT).write_text(saved.model_dump_json())

    report = run(inputs, tmp_path)
    assert (report["spec"]["confidence"], report["spec"]["method"]) == (0.8, "wanda")
    assert report["plan"]["probe_rows"] == report["search"]["probe_examples"] == 77
    assert report["fingerprint"] == saved.fingerprint == inputs.fingerprints[0]
    assert read_snapshot(tmp_path).defaults == saved.defaults


def test_a_resumed_job_asks_the_hub_for_the_commit_that_it_began_with(tmp_path, monkeypatch):
    folders = {name: hub.saved(hub.classifier(), tmp_path / name) for name in ("c0ffee", "decade")}
    branch = {None: "c0ffee"}
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, revision, **__: folders[branch.get(revision, revision)]
    )
    table = hub.write_table(tmp_path / "valid.csv", hub.reviews(60, seed=1))
    inputs = inputs_of("hf:someone/reviews", table, search="rules", method="magnitude")
    begin(inputs, tmp_path / "snapshot")
    branch[None] = "decade"
    assert run(inputs, tmp_path / "snapshot")["revision"] == "c0ffee"
    assert run(inputs, tmp_path / "another")["revision"] == "decade"


def test_a_snapshot_of_format_1_says_that_its_search_is_repeated_and_keeps_its_confidence(tmp_path, monkeypatch):
    unpack("runs/search/out.tar.xz", tmp_path)
    monkeypatch.chdir(STORED / "inputs")
    inputs, folder = Inputs(JobSpec(**read("runs/search/job.json"))), tmp_path / "out/.resume"
    assert (read_snapshot(folder).format, inputs.spec.confidence) == (1, 0.9)
    begin(inputs, folder)  # It must survive being cut off once more, in today's format.
    assert read_snapshot(folder).format == 2
    report = run(inputs, folder)
    assert report["warnings"].count(REPEATED_SEARCH) == 1
    assert (report["verdict"], report["spec"]["confidence"]) == ("verified", 0.5)


@pytest.mark.parametrize(("text", "words"), [('{"format": 99}', "newer evoprune"), ('{"format": 2, "fil', "damaged")])
def test_a_snapshot_that_cannot_be_read_is_explained(tmp_path, text, words):
    (tmp_path / SNAPSHOT).write_text(text)
    with pytest.raises(SpecError, match=words):
        read_snapshot(tmp_path)
