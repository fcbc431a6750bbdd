import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from evoprune.service.cli.summary import print_summary
from tests import texts
from tests.service.support import invoke
from tests.support import MODELS, blobs, command, flags, quick

pytestmark = pytest.mark.usefixtures("in_process")


def test_a_job_file_with_flags_on_top_prints_one_json_document(job, tmp_path):
    spec = job | {"model": f"{MODELS}:Troubled", "model_args": {"trouble": "print"}, "data": "valid.npz", "workers": 1}
    spec |= {"search": "rules", "distill_steps": 0}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(spec))
    (tmp_path / "valid.npz").write_bytes(Path(job["data"]).read_bytes())
    budgets = ["--budget", "accuracy:3pt", "--budget", "loss:20%"]
    done = command("run", tmp_path / "job.yaml", *budgets, "--out", tmp_path / "out", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads((tmp_path / "out/report.json").read_text())
    assert json.loads(done.stdout)["spec"]["budget"] == ["accuracy:3pt", "loss:20%"]
    assert "[verify]" in done.stderr
    left = sorted(str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*.*"))
    assert left == ["load.py", "model/model.safetensors", "packed.safetensors", "report.html", "report.json"]

    other = invoke("run", tmp_path / "job.yaml", "--seed", "1", "--out", tmp_path / "out")
    assert (other.exit_code, "already holds" in other.stderr) == (2, True)


def test_nothing_within_budget_ends_with_3_after_an_early_warning(job, tmp_path):
    np.savez(tmp_path / "few.npz", **dict(zip("xy", blobs(200, seed=1), strict=True)))
    changes = {"data": tmp_path / "few.npz", "budget": "accuracy:0.1pt", "confidence": 0.95}
    done = invoke("run", *flags(**job | changes, out=tmp_path / "out"))
    assert (done.exit_code, "unchanged" in done.stdout) == (3, True)
    assert done.stderr.index("cannot resolve") < done.stderr.index("[search]")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": "missing.npz"}, "'missing.npz' does not exist"),
        ({"budget": "accuracy:1"}, "needs a unit"),
        ({"model_args": {"hidden": 9}}, "0.weight is [48, 12] but the model needs [9, 12]"),
        ({"out": MODELS}, "cannot write to"),
    ],
)
def test_bad_input_ends_with_2_and_names_the_cause(job, tmp_path, monkeypatch, change, words):
    monkeypatch.chdir(tmp_path)
    done = invoke("run", *flags(**job | change), "--json")
    assert done.exit_code == 2
    assert words in done.stderr and words in json.loads(done.stdout)["error"]
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_the_closing_table_shows_a_name_as_text(mlp, data, capsys):
    report = quick(mlp, data, name="[red]net[/] \x1b[2J").report
    print_summary(report)
    printed = capsys.readouterr().out
    assert printed.startswith("[red]net[/] ?[2J: ")
    assert f"{report['size']['pruned']['nonzero']:,}" in printed
    assert f"{report['metrics']['holdout']['pruned']['accuracy']:.2%}" in printed


def test_help_does_not_import_torch():
    done = command("run", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "COLUMNS": "200"})
    assert "--model-args" in done.stdout
    assert "typer" in done.stderr and "torch" not in done.stderr


def test_a_users_modules_may_have_the_names_of_our_folders(tmp_path):
    for name in ("workers", "pruning", "service", "migrations"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    script = [sys.executable, "-c", "import evoprune, service; evoprune.Client; assert service.MINE"]
    assert subprocess.run(script, cwd=tmp_path).returncode == 0
    assert command("--version", cwd=tmp_path).returncode == 0


def test_parallel_text_comes_from_a_job_file_or_repeated_flags_and_rounds_are_shown(tmp_path):
    spec = texts.parallel_job(tmp_path) | {"data": ["valid.en", "valid.xx"], "search": "rules", "distill_steps": 0}
    spec |= {"budget": None, "target": "2x", "method": "magnitude"}
    spec |= {"groups": {"words": "*_embedding.*"}, "max_examples": 32}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(spec))
    train = [f"--train={path}" for path in texts.parallel_files(tmp_path, "train", 64, seed=0)]
    done = invoke("run", tmp_path / "job.yaml", *train, "--epochs=1", "--rounds=2", "--out", tmp_path / "out")
    assert done.exit_code == 0, done.stderr
    assert "[retrain] Round 2 of 2" in done.stderr
    assert "bleu, search data" in done.stdout and "words" in done.stdout


def test_check_says_what_a_job_would_do_without_a_budget(job):
    spec = {name: value for name, value in job.items() if name != "budget"} | {
        "exclude": "4.*",
        "classes": "a,b,c,[d]e",
    }
    done, preview = invoke("check", *flags(**spec)), json.loads(invoke("check", *flags(**spec), "--json").stdout)
    assert done.exit_code == 0, done.stderr
    for words in ("3 = [d]e", "4.weight: it matches exclude", "resolves: accuracy:", "Rough estimate"):
        assert words in " ".join(done.stdout.split())
    assert preview["dense"]["accuracy"] > 0.95 and preview["spec"]["target"] is None
    assert [group["name"] for group in preview["groups"]] == ["0.weight", "2.weight"]
