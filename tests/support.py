"""Data, training and waiting, for all tests."""

import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import evoprune

MODELS = Path(__file__).with_name("models.py")
COMMAND = [sys.executable, "-P", "-m", "evoprune"]


def blobs(rows, seed, shape=(12,)):
    """Four overlapping classes."""
    centres = (
        torch.randn(4, *shape, generator=torch.Generator().manual_seed(99)) * (12 / torch.Size(shape).numel()) ** 0.5
    )
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(4, (rows,), generator=generator)
    return centres[y] + torch.randn(rows, *shape, generator=generator), y


def chains(rows, seed, vocabulary=40, length=10):
    """Windows of text in which each token has two likely successors."""
    generator = torch.Generator().manual_seed(seed)
    tokens = [torch.randint(vocabulary, (rows,), generator=generator)]
    for _ in range(length):
        tokens.append((3 * tokens[-1] + (torch.rand(rows, generator=generator) < 0.3)) % vocabulary)
    text = torch.stack(tokens, 1)
    return text[:, :-1], text[:, 1:]


@torch.enable_grad()
def trained(build, x, y, steps=120):
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        rows = torch.randint(len(x), (64,))
        optimizer.zero_grad()
        outputs = model(x[rows])
        if y.is_floating_point():
            nn.functional.mse_loss(outputs.reshape(y[rows].shape), y[rows]).backward()
        else:
            nn.functional.cross_entropy(outputs.flatten(0, -2), y[rows].flatten()).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval()


def accuracy(model, x, y):
    with torch.no_grad():
        return float((model(x).argmax(-1) == y).double().mean())


def quick(model, data, budget=None, **options):
    """A short job in this process. Its warnings are in the report.

    The budget is on the estimate, since a bound needs more data than a test can afford.
    """
    defaults = {"workers": 1, "generations": 3, "distill_steps": 0}
    if budget is None and "target" not in options:
        budget = "accuracy:2pt"
    if budget is not None:
        defaults["confidence"] = 0.5
    with warnings.catch_warnings(action="ignore"):
        return evoprune.prune(model, data, budget, **defaults | options)


def rates(report):
    return {group["name"]: group["rate"] for group in report["groups"]}


def flags(**values):
    return [f"--{name.replace('_', '-')}={json.dumps(v) if isinstance(v, dict) else v}" for name, v in values.items()]


def command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.15)
    return value


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def needs(found, what):
    """CI allows no skip for want of a server."""
    if not found:
        (pytest.fail if os.environ.get("REQUIRE_SERVICES") else pytest.skip)(f"{what} is not installed")


def assert_problem(response, status, words):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status
    assert words in response.json()["detail"]


def pull(http, job_id, folder):
    with evoprune.Client(str(http.base_url), http.headers.get("authorization", "").removeprefix("Bearer ")) as client:
        client.pull(job_id, folder)


def troubled(trouble, **arguments):
    return {"model": f"{MODELS}:Troubled", "model_args": {"trouble": trouble, **arguments}}
