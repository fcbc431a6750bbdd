import copy
import gc
import os
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import settings
from safetensors.torch import save_file

from evoprune.pruning.export import onnx
from evoprune.pruning.runtime import timing
from evoprune.pruning.runtime.isolation import isolated
from evoprune.workers.launch import launch
from tests import models
from tests.parts import Started, prepare
from tests.support import MODELS, blobs, trained

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
torch.set_num_threads(1)
gc.set_threshold(50_000)  # Imports and traces make many objects and little garbage.
timing._MOST_TURNS = 8  # Timing the result would take most of a small job.
for name in [name for name in os.environ if name.startswith("EVOPRUNE_")]:
    del os.environ[name]


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no xdist worker is left with one at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_ray.py", "test_resume.py", "test_wheel.py"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def _mlp():
    return trained(models.mlp, *blobs(2000, seed=0))


@pytest.fixture
def mlp(_mlp):
    return copy.deepcopy(_mlp)


@pytest.fixture
def data():
    return blobs(1200, seed=1)


@pytest.fixture(scope="session")
def _job_files(_mlp, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    save_file(_mlp.state_dict(), folder / "weights.safetensors")
    x, y = blobs(1200, seed=1)
    np.savez(folder / "valid.npz", x=x.numpy(), y=y.numpy())
    return folder


@pytest.fixture
def job(_job_files):
    """The spec of a short job on files."""
    return {
        "model": f"{MODELS}:mlp",
        "weights": str(_job_files / "weights.safetensors"),
        "data": str(_job_files / "valid.npz"),
        "budget": "accuracy:2pt",
        "generations": 3,
        "distill_steps": 10,
    }


@pytest.fixture
def start(tmp_path):
    """Gives a `Started` job, from a prepared one or from the arguments of `evoprune.prune`."""

    def start(model, data=None, budget=None, **options):
        return Started(model if data is None else prepare(model, data, budget, **options), tmp_path)

    with isolated():
        yield start


@pytest.fixture
def in_process(monkeypatch):
    """`evoprune run` starts no members, each of which would import torch."""
    monkeypatch.setattr("evoprune.workers.devices.core_count", lambda: 1)
    monkeypatch.setattr("evoprune.workers.launch.launch", partial(launch, in_process=True))


@pytest.fixture
def older_exporter(monkeypatch):
    """It takes a tenth of the time, so tests of what both exporters share use it."""
    monkeypatch.setattr(onnx, "_by_export", Mock(side_effect=RuntimeError("it is switched off")))
