"""An API and schedulers as processes of their own, and a small job to give them."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from benchmarks.backends import free_ports, wait_for_http
from benchmarks.service.requests import Api
from evoprune.service.settings import Settings
from evoprune.service.storage.backends import Backends, backends_at


def examples(rows: int, seed: int) -> tuple[Tensor, Tensor]:
    """Four overlapping classes."""
    centres = torch.randn(4, 12, generator=torch.Generator().manual_seed(0)) * 0.8
    generator = torch.Generator().manual_seed(1000 + seed)
    y = torch.randint(4, (rows,), generator=generator)
    return centres[y] + torch.randn(rows, 12, generator=generator), y


def small_model() -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 4))
    optimizer, (x, y) = torch.optim.Adam(model.parameters(), 1e-2), examples(4000, -1)
    for rows in torch.randint(len(x), (150, 128)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


class Cluster:
    def __init__(self, home: Path, variables: dict[str, str]) -> None:
        self.home, self._environment = home, os.environ | variables | {"EVOPRUNE_HOME": str(home)}
        self.port, self.processes = free_ports(1)[0], list["subprocess.Popen[bytes]"]()
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False, timeout=600)

    @contextmanager
    def backends(self) -> Iterator[Backends]:
        """The same database and store, in this process."""
        with patch.dict(os.environ, self._environment), backends_at(self.home, Settings()) as backends:
            yield backends

    def start(self, *arguments: str) -> "subprocess.Popen[bytes]":
        with (self.home / "log").open("ab") as log:
            command = [sys.executable, "-P", "-m", "evoprune", *arguments]
            self.processes.append(subprocess.Popen(command, env=self._environment, stderr=log))
        return self.processes[-1]

    def serve(self, *flags: str) -> "subprocess.Popen[bytes]":
        wait_for_http(f"{self.http.base_url}/readyz", server := self.start("serve", f"--port={self.port}", *flags))
        return server

    def small_job(self) -> dict[str, Any]:
        spec = {"model": "builtin:mlp", "distill_steps": 0}
        pairs = {
            field: dict(zip("xy", examples(600, seed), strict=True)) for seed, field in enumerate(("data", "train"))
        }
        for field, tensors in {"weights": small_model().state_dict(), **pairs}.items():
            save_file(tensors, path := self.home / f"{field}.safetensors")
            spec[field] = Api(self.http).upload(path)
        return spec

    def jobs(self) -> list[dict[str, Any]]:
        """Oldest first."""
        return self.http.get("/v1/jobs?limit=1000").json()["data"][::-1]


@contextmanager
def cluster(variables: dict[str, str]) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as home:
        running = Cluster(Path(home), variables)
        try:
            yield running
        finally:
            for process in running.processes:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(20)
                process.kill()
