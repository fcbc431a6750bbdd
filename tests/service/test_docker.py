"""The compose file, with plain processes in the place of its containers."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx

from benchmarks.backends import free_ports, wait_for_http
from benchmarks.service.requests import Api
from evoprune.service.settings import Settings, variable
from tests.support import COMMAND, command, needs, pull

DOCKER = Path(__file__).parents[2] / "docker"


def services(*files):
    needs(shutil.which("docker-compose"), "docker-compose")
    arguments = ["docker-compose", *(f"--file={DOCKER / each}" for each in files), "config", "--format=json"]
    return json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)["services"]


def test_the_override_gives_the_scheduler_the_gpus_and_no_image_runs_as_root():
    merged, stages = (
        services("compose.yaml", "compose.gpu.yaml"),
        (DOCKER / "Dockerfile").read_text().split("FROM base"),
    )
    assert merged["scheduler"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert [f" AS {merged[name]['build']['target']}" for name in ("api", "scheduler")] == [
        stage.partition("\n")[0] for stage in stages[1:]
    ]
    assert all("\nUSER 10001\n" in stage for stage in stages[1:])


def test_the_cuda_image_takes_torch_from_the_given_index_and_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("TORCH_INDEX_URL", "cuda-builds")
    monkeypatch.setenv("API_TORCH_INDEX_URL", "cpu-builds")
    merged = services("compose.yaml", "compose.gpu.yaml")
    indexes = [merged[name]["build"]["args"]["TORCH_INDEX_URL"] for name in ("api", "scheduler")]
    assert indexes == ["cpu-builds", "cuda-builds"]
    stage = (DOCKER / "Dockerfile").read_text().partition(" AS cuda\n")[2]
    assert stage.index("ARG TORCH_INDEX_URL") < stage.index('--index-url "$TORCH_INDEX_URL"} torch')
    assert "ENV TORCH_DISABLE_NATIVE_JIT=1" in stage


def test_every_setting_and_limit_is_passed_on_and_hub_caches_are_kept(monkeypatch):
    names = [variable(name) for name in (*Settings.model_fields, "allow_code") if not name.endswith("_url")]
    for name in names:
        monkeypatch.setenv(name, "given")
    monkeypatch.setenv("SCHEDULER_MEMORY", "2g")
    composed, image = services("compose.yaml"), (DOCKER / "Dockerfile").read_text()
    for service in ("api", "scheduler"):
        assert [name for name in names if composed[service]["environment"].get(name) != "given"] == []
    assert int(composed["scheduler"]["mem_limit"]) == 2 << 30
    assert [Path(each["target"]).name for each in composed["scheduler"]["volumes"]] == [".evoprune", ".cache"]
    assert image.count(',vision]"') == image.count(" torch torchvision\n") == 2  # from one index, so that they match


def test_its_commands_and_settings_run_a_job(new_database, s3, uploaded, tmp_path):
    composed, (port,) = services("compose.yaml"), free_ports(1)
    addresses = {"EVOPRUNE_DATABASE_URL": new_database(), "AWS_ENDPOINT_URL": s3["AWS_ENDPOINT_URL"]}
    here = {"0.0.0.0": "127.0.0.1", "8000": str(port)}

    def environment(name):
        assert addresses.keys() <= composed[name]["environment"].keys()
        given = {key: value for key, value in composed[name]["environment"].items() if value is not None}
        return os.environ | given | addresses | {"EVOPRUNE_HOME": str(tmp_path / name)}

    key = command("keys", "create", "team", env=environment("api")).stdout.strip()
    with ExitStack() as stack:
        for name in ("scheduler", "api"):
            arguments = [*COMMAND, *(here.get(word, word) for word in composed[name]["command"])]
            log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
            process = stack.enter_context(subprocess.Popen(arguments, env=environment(name), stderr=log))
            stack.callback(process.terminate)
        wait_for_http(f"{(url := f'http://127.0.0.1:{port}')}/readyz", process)
        http = stack.enter_context(
            httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, trust_env=False, timeout=60)
        )
        client = Api(http)
        job = client.wait(client.submit(**uploaded(http, model="builtin:mlp", workers=1, distill_steps=0)))
        pull(http, job["id"], tmp_path / "out")
    assert json.loads((tmp_path / "out/report.json").read_text())["verdict"] == "verified"
    lines = [json.loads(line) for line in (tmp_path / "scheduler.log").read_text().splitlines()]
    assert any(line.get("job") == job["id"] for line in lines)
    assert key not in (tmp_path / "api.log").read_text()
