"""Today's code on the output folders, reports and packed files of release 71ab13a, and the other way round."""

import json
import re
import runpy
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests import models
from tests.compatibility.stored import STORED, assert_same_rounds, read, unpack
from tests.service.support import invoke
from tests.support import blobs, chains, flags, quick, rates, trained

# The model, its data and the job of each packed file, and the format that the file has.
PACKED = {
    "weights": (models.mlp, blobs(200, seed=0), {"target": "3x"}, 1),
    "tied": (models.TiedLm, chains(60, seed=0), {"target": "10x"}, 1),
    "channels": (models.cnn, blobs(200, seed=0, shape=(1, 8, 8)), {"target": "2x", "structure": "channels"}, 2),
}


@pytest.fixture
def folder(tmp_path, monkeypatch, in_process):
    """The working directory. It holds the inputs of the stored jobs, which ran on a CPU."""
    monkeypatch.setattr("evoprune.service.cli.run.devices_for", lambda *_: ["cpu"])
    monkeypatch.chdir(shutil.copytree(STORED / "inputs", tmp_path / "job"))
    return tmp_path / "job"


def answered(*arguments):
    done = invoke(*arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def keys_in(document, path=""):
    """Every key by its path. The items of a list count as one, and the names of groups are data, not keys."""
    if isinstance(document, list):
        return {key for each in document for key in keys_in(each, f"{path}[]")}
    if not isinstance(document, dict) or path.endswith((".rates", ".trunk")):
        return set()
    found = {f"{path}.{key}" for key in document}
    return found.union(*(keys_in(value, f"{path}.{key}") for key, value in document.items()))


@pytest.mark.parametrize(("name", "finished"), [("search", 0), ("rounds", 2), ("channels", 1)])
def test_a_run_that_was_cut_off_finishes_with_its_rounds_and_every_key_of_the_old_report(name, finished, folder):
    """These jobs began with no `confidence` and must go on so. Under a bound, finished rounds would count as missed."""
    unpack(f"runs/{name}/out.tar.xz", folder)
    unbroken = read(f"runs/{name}/report.json")
    report, progress = answered("run", *flags(**read(f"runs/{name}/job.json"), out="out"))
    assert report["verdict"] == unbroken["verdict"]
    assert (folder / "out/packed.safetensors").exists() and not (folder / "out/.resume").exists()
    assert keys_in(unbroken) - keys_in(report) == set()
    if finished:
        assert_same_rounds(report["rounds"], unbroken["rounds"][:finished])
        trained = {int(number) for number in re.findall(r"Round (\d+) of \d+: retraining", progress)}
        assert trained == {each["round"] for each in report["rounds"][finished:]}


def test_check_prints_every_key_that_it_did(folder):
    then = read("check.json")
    job = {field: then["spec"][field] for field in ("model", "weights", "data", "workers")}
    now, _ = answered("check", *flags(**job, budget="accuracy:3pt"))
    assert keys_in(then) - keys_in(now) == set()
    assert (now["parameters"], now["prunable_parameters"]) == (then["parameters"], then["prunable_parameters"])


@pytest.mark.parametrize("name", ["search", "channels"])
def test_an_old_report_gives_its_rates_to_a_new_job(name, folder):
    old = read(f"runs/{name}/report.json")
    files = {"data": folder / "valid.npz", "weights": folder / "mlp.safetensors"}
    given = {"rates": STORED / "runs" / name / "report.json", "structure": old["spec"]["structure"]}
    report = quick("builtin:mlp", **files, **given).report
    assert rates(report) == pytest.approx(rates(old))
    assert report["size"]["prunable"] == old["size"]["prunable"]


@pytest.mark.parametrize("name", PACKED)
def test_old_and_new_packed_files_open_with_each_others_load_py(name, tmp_path):
    build, data, options, packed_format = PACKED[name]
    result = quick(trained(build, *data), data, search="rules", **options)
    new_file, old_file = result.save(tmp_path) / "packed.safetensors", STORED / f"packed/{name}.safetensors"
    new_load = runpy.run_path(str(tmp_path / "load.py"))["load_pruned"]
    old_load = runpy.run_path(str(STORED / "packed/load.py.txt"))["load_pruned"]
    with safe_open(old_file, "pt") as file:
        assert json.loads(file.metadata()["evoprune"])["format"] == packed_format

    expected, model = load_file(STORED / f"packed/{name}.expected.safetensors"), new_load(build(), old_file).eval()
    torch.testing.assert_close(model(expected["x"]), expected["outputs"], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), old_load(build(), old_file).state_dict(), rtol=0, atol=0)
    for file in (new_file, tmp_path / "model/model.safetensors"):
        torch.testing.assert_close(old_load(build(), file).state_dict(), result.model.state_dict(), rtol=0, atol=0)
