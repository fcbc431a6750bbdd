import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    command = [sys.executable, "-P", "-m", "evoprune", "demo", "--out", "pulled"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)

    assert done.returncode == 0, done.stderr
    before, after = re.findall(r"accuracy ([\d.]+)% +([\d,]+) non-zero", done.stdout)
    assert float(after[0]) > float(before[0]) - 3
    assert int(after[1].replace(",", "")) < int(before[1].replace(",", "")) / 5
    assert (tmp_path / "pulled/packed.safetensors").exists()
    for each in (ROOT / "service/dashboard/static").iterdir():
        assert (tmp_path / "site" / each.relative_to(ROOT)).exists()
