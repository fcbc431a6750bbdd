import compileall
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
# `python -m evoprune`, with a shorter job. tests/compatibility holds a job at the defaults to its results.
SHORTENED = """
import functools, runpy, evoprune
evoprune.Client.submit = functools.partialmethod(evoprune.Client.submit, workers=1, generations=2, distill_steps=0)
runpy.run_module("evoprune", run_name="__main__")
"""


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    for name in ("evoprune", "service", "workers", "pruning", "migrations"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, tmp_path / "source"]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert [each.name for each in (tmp_path / "site").iterdir() if each.suffix != ".dist-info"] == ["evoprune"]
    compileall.compile_dir(tmp_path / "site", quiet=1)  # as pip does
    command = [sys.executable, "-P", "-c", SHORTENED, "demo", "--out", "pulled"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)

    assert done.returncode == 0, done.stderr
    before, after = re.findall(r"accuracy ([\d.]+)% +([\d,]+) non-zero", done.stdout)
    assert float(after[0]) > float(before[0]) - 3
    assert int(after[1].replace(",", "")) < int(before[1].replace(",", "")) / 5
    assert (tmp_path / "pulled/packed.safetensors").exists()
    for each in (ROOT / "service/dashboard/static").rglob("*"):
        assert (tmp_path / "site/evoprune" / each.relative_to(ROOT)).exists()
