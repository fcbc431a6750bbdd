import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil
import pytest

from benchmarks.backends import free_ports, wait_for_http
from benchmarks.service.requests import Api
from evoprune.workers.cluster import mirror
from evoprune.workers.cluster.mirror import Mirror, pieces
from tests import hub
from tests.support import COMMAND, eventually, flags, needs, quick, rates, troubled

# The command, with a planner for which any model is worth training on several devices.
_EAGER = "from evoprune.pruning.job import planning; planning._rows_per_trainer = lambda *_: 1"
IN_TEAMS = [sys.executable, "-P", "-c", f"{_EAGER}; from evoprune.__main__ import main; main()"]


@pytest.fixture
def cluster():
    """Its process, and the environment in which to join it."""
    needs(find_spec("ray") and version("ray") == "2.61.0", "Ray 2.61.0")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # A socket's path must be short.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        # Without all of these, Ray contacts other hosts.
        quiet = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        environment = os.environ | quiet | {"HOME": home, "RAY_TMPDIR": home}
        arguments = [sys.executable, "-P", Path(__file__).with_name("ray_cluster.py"), home]
        with subprocess.Popen(
            arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        ) as it:
            yield it, environment | {"EVOPRUNE_RAY_ADDRESS": it.stdout.readline().strip()}


def actors(cluster):
    found = []
    for each in psutil.Process(cluster.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [each] * "".join(each.cmdline()).startswith("ray::Actor")
    return found


def test_actors_give_the_same_answer_though_one_is_killed_with_its_node(cluster, job, tmp_path):
    process, environment = cluster
    images = {"model": hub.saved(hub.image_classifier(), tmp_path / "vit"), "structure": "channels", "target": "1.3x"}
    images |= {"data": hub.write_pictures(tmp_path / "images", 48, seed=1), "search": "rules", "distill_steps": 3}
    arguments = ["run", *flags(**images, out=tmp_path / "out"), "--json"]
    done = subprocess.run([*IN_TEAMS, *arguments], capture_output=True, text=True, timeout=300, env=environment)
    assert done.returncode == 0, done.stderr
    on_ray, alone = json.loads(done.stdout), quick(**images).report
    assert len(on_ray["devices"]) == 2 and on_ray["usage"]["trained_in_teams"]
    (pretend_gpus,) = set(on_ray["warnings"]) - set(alone["warnings"])
    assert "torch cannot use it" in pretend_gpus and rates(on_ray) == rates(alone)
    assert on_ray["metrics"]["holdout"]["pruned"] == pytest.approx(alone["metrics"]["holdout"]["pruned"], rel=1e-3)

    spec, (port,) = job | troubled("slow", marker=str(tmp_path / "slow")) | {"generations": 30}, free_ports(1)
    arguments = [*COMMAND, "serve", "--home", tmp_path / "home", f"--port={port}", "--allow-code"]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(arguments, env=environment) as server, httpx.Client(base_url=url, trust_env=False) as http:
        try:
            wait_for_http(f"{url}/readyz", server)
            client, (path, _, name) = Api(http), spec["model"].rpartition(":")
            ids = {field: client.upload(Path(spec[field])) for field in ("weights", "data")}
            job_id = client.submit(**spec | ids | {"model": f"{client.upload(Path(path))}:{name}"})

            def generations():
                return sum(
                    each["kind"] == "generation" for each in http.get(f"/v1/jobs/{job_id}/events").json()["data"]
                )

            eventually(lambda: generations() > 3)
            assert len(actors(process)) == 2
            print(file=process.stdin, flush=True)
            eventually(lambda: http.get(f"/v1/jobs/{job_id}").json()["attempt"] == 2)
            (tmp_path / "slow.go").touch()
            ended = client.wait(job_id)
            eventually(lambda: not actors(process))
        finally:
            server.terminate()
    assert (ended["status"], len(ended["report"]["devices"])) == ("succeeded", 1)
    assert rates(ended["report"]) == rates(quick(**spec, confidence=0.9).report)


def test_paths_and_files_reach_a_mirror_with_another_root(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "PIECE_BYTES", 4)
    here, there, outside = Mirror(tmp_path / "here"), Mirror(tmp_path / "there"), tmp_path / "images"
    outside.mkdir()
    for name in ("a", "unused"):
        (outside / name).write_bytes(b"12345678")
    here.attach(outside, [outside / "a"])
    for name in here.stamps(inputs=True):
        for start, piece in pieces(lambda start, name=name: here.read(name, start)):
            there.write(name, start, piece)
    rung, folder, other = there.loads(here.dumps([here.root / "rung", outside, Path("/other")]))
    assert (rung, other) == (there.root / "rung", Path("/other"))
    assert folder.is_relative_to(there.root) and [each.read_bytes() for each in folder.iterdir()] == [b"12345678"]
