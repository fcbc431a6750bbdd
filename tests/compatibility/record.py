"""Writes `71ab13a/`: what that release stored, and what it let users name. Run it in a checkout of that commit:

    PYTHONPATH=$PWD:PATH/TO/THIS/REPOSITORY .venv/bin/python -m tests.compatibility.record

It imports that release's modules, so it does not run on today's code. A job is cut off by copying its folders right
after a snapshot, which leaves what a power cut would. The job itself goes on, and its report is kept too.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import tarfile
import tempfile
import typing
from pathlib import Path
from unittest import mock

import httpx
import numpy as np
import torch
from pruning.resuming import snapshots
from safetensors.torch import save_file

import evoprune
from service.cli import run
from service.scheduler.attempt import Attempt
from service.server import Server
from service.settings import Settings
from service.storage.keys import Keys
from tests import models
from tests.compatibility import surface
from tests.support import COMMAND, blobs, chains, flags, quick, trained

STORED = Path(__file__).with_name("71ab13a")
JOB = {"model": "builtin:mlp", "weights": "mlp.safetensors", "data": "valid.npz", "workers": 1, "generations": 4}
ROUNDS = JOB | {"train": "train.npz", "rounds": 3, "epochs": 2}


def write_json(name, value):
    (STORED / name).write_text(json.dumps(value, indent=1) + "\n")


def write_archive(name, folder, inner_name):
    """An archive keeps empty folders, and a database or a snapshot is much smaller in it."""

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    (STORED / name).parent.mkdir(parents=True)
    with tarfile.open(STORED / name, "w:xz") as archive:
        archive.add(folder, inner_name, filter=anonymous)


def finished_rounds(snapshot):
    return sum("training" in step for step in snapshot["steps"])


def in_mid_search(snapshot):
    searches = [saved for step, saved in snapshot["steps"].items() if "generations" in step]
    return any(each["members"]["generation"] >= 6 for each in searches)


def record_inputs():
    save_file(trained(models.mlp, *blobs(2000, seed=0)).state_dict(), "mlp.safetensors")
    for name, rows, seed in (("valid.npz", 800, 1), ("train.npz", 500, 0)):
        x, y = blobs(rows, seed)
        np.savez_compressed(name, x=x.half().float().numpy(), y=y.numpy())  # Rounded, they compress to half.
    shutil.copytree(".", STORED / "inputs")


def record_run(name, spec, is_cut):
    write, cut = snapshots.Snapshots.write, Path(f"{name}-cut")

    def write_and_copy(self):
        write(self)
        if not cut.exists() and is_cut(snapshots.read_snapshot(Path(name, ".resume"))):
            shutil.copytree(name, cut)

    with (
        mock.patch.object(snapshots.Snapshots, "write", write_and_copy),
        mock.patch.object(snapshots, "_PERIOD_SECONDS", 0),  # A search takes less than the usual second.
    ):
        run.run(out=Path(name), **spec)
    write_archive(f"runs/{name}/out.tar.xz", cut, "out")
    write_json(f"runs/{name}/job.json", spec)
    shutil.copyfile(Path(name, "report.json"), STORED / "runs" / name / "report.json")


def record_packed():
    (folder := STORED / "packed").mkdir()
    pictures = blobs(600, seed=0, shape=(1, 8, 8))
    for name, build, data, options in (
        ("weights", models.mlp, blobs(600, seed=0), {"target": "3x"}),
        ("tied", models.TiedLm, chains(200, seed=0), {"target": "10x"}),
        ("channels", models.cnn, pictures, {"target": "2x", "structure": "channels"}),
    ):
        result = quick(trained(build, *data), data, **options)
        out = result.save(f"packed-{name}")
        shutil.copyfile(out / "packed.safetensors", folder / f"{name}.safetensors")
        x = data[0][:4].contiguous()
        save_file({"x": x, "outputs": result.model(x).detach()}, folder / f"{name}.expected.safetensors")
    shutil.copyfile(out / "load.py", folder / "load.py.txt")  # Under that name no formatter touches it.


def copy_home(home, copy):
    shutil.copytree(home / "store", copy / "store")
    for held in (home / "evoprune-work").iterdir():  # By this folder the next scheduler knows that the last one died.
        (copy / "evoprune-work" / held.name).mkdir(parents=True)
    with (
        contextlib.closing(sqlite3.connect(home / "evoprune.db")) as source,
        contextlib.closing(sqlite3.connect(copy / "evoprune.db")) as target,
    ):
        source.backup(target)


def record_server():
    home, copy, answers = Path("home").absolute(), Path("copy").absolute(), {}
    save_snapshot, store = Attempt._save_snapshot, Attempt._store

    def save_and_copy(self, folder):
        save_snapshot(self, folder)
        if not copy.exists() and finished_rounds(json.loads(self._snapshot.state)) >= 2:
            copy_home(home, copy)
            answers["finished_rounds"] = finished_rounds(json.loads(self._snapshot.state))
            answers["files"] = http.get("/v1/files").json()["data"]
            answers["jobs"] = {job["name"]: job for job in http.get("/v1/jobs").json()["data"]}
            answers["events"] = {
                name: http.get(f"/v1/jobs/{job['id']}/events", params={"limit": 1000}).json()["data"]
                for name, job in answers["jobs"].items()
            }

    def store_a_short_page(self, folder):
        os.truncate(folder / "report.html", 200)  # The rest is 5 MB of Plotly.
        store(self, folder)

    with (
        mock.patch.object(Attempt, "_save_snapshot", save_and_copy),
        mock.patch.object(Attempt, "_store", store_a_short_page),
        mock.patch("socket.gethostname", return_value="example"),
        Server(home, "127.0.0.1", 0, False, Settings(), devices=["cpu"]) as server,
    ):
        keys = Keys(server.backends.engine)
        with mock.patch("service.storage.keys.secrets") as secrets:  # Nobody should take these keys for real ones.
            secrets.token_hex.side_effect = [digit * 48 for digit in "123"]
            key, other, revoked = (keys.create(owner)[1] for owner in ("team", "other-team", "team"))
        keys.revoke(revoked)
        answers["keys"] = {"owner": key, "other owner": other, "revoked": revoked}
        http = httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {key}"}, trust_env=False)
        with http, evoprune.Client(server.url, key) as client:
            client.submit(**JOB, name="succeeded", budget="accuracy:3pt")
            client.submit(**JOB, name="failed", budget="accuracy:3pt", include="no.such.weight")
            cut = client.submit(**ROUNDS | {"rounds": 4, "epochs": 4}, name="cut off", target="20x")
            client.submit(**JOB, name="queued", budget="accuracy:5pt", distill_steps=20)
            answers["rounds"] = client.wait(cut).report["rounds"][: answers["finished_rounds"]]
            openapi = http.get("/openapi.json").json()
    assert answers.pop("finished_rounds") < 4, "The job was not cut off in time. Run this again."
    write_archive("server/home.tar.xz", copy, "home")
    write_json("server/answers.json", answers)
    return openapi


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [value for inner in typing.get_args(annotation) for value in choices(inner)]


def record_surface(openapi):
    fields = evoprune.JobSpec.model_fields
    recorded = {
        "python": list(surface.python_names()),
        "commands": list(surface.commands("service")),
        "settings": surface.settings("service"),
        "routes": list(surface.routes(openapi)),
        "choices": {name: choices(field.annotation) for name, field in fields.items() if choices(field.annotation)},
    }
    write_json("surface.json", recorded)


def main():
    torch.set_num_threads(1)
    shutil.rmtree(STORED, ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # Relative paths name no machine.
        record_inputs()
        budget = {"budget": "accuracy:3pt"}
        record_run("search", JOB | budget | {"generations": 12, "distill_steps": 20}, in_mid_search)
        record_run("rounds", ROUNDS | budget, lambda snapshot: finished_rounds(snapshot) == 2)
        channels = ROUNDS | {"structure": "channels", "target": "8x"}
        record_run("channels", channels, lambda snapshot: finished_rounds(snapshot) == 1)
        check = subprocess.run([*COMMAND, "check", "--json", *flags(**JOB | budget)], capture_output=True, check=True)
        (STORED / "check.json").write_bytes(check.stdout)
        record_packed()
        record_surface(record_server())


if __name__ == "__main__":
    main()
