"""A Ray cluster whose GPUs are scaled to zero. Ray itself is a stand-in."""

from unittest import mock

import pytest

from evoprune import JobError, SpecError
from evoprune.workers import launch
from evoprune.workers.cluster import connecting, pool
from evoprune.workers.devices import offered_devices


@pytest.fixture
def ray(monkeypatch):
    ray = mock.MagicMock()
    ray.cluster_resources.return_value = {"CPU": 4.0}
    ray.wait.return_value = [], []
    monkeypatch.setenv("EVOPRUNE_RAY_ADDRESS", "stand-in")
    monkeypatch.setattr(connecting, "_ask_capacity", lambda _: connecting.capacity(ray))
    monkeypatch.setattr(pool, "connect", lambda _: ray)
    return ray


def asked_for(ray, devices, scratch):
    """How many actors, and how many GPUs for each."""
    ray.remote.reset_mock()
    with pytest.raises(JobError, match="Ray had no free"), launch._pool(devices, scratch, False, lambda: None):
        pass
    return ray.remote.return_value.return_value.remote.call_count, ray.remote.call_args.kwargs["num_gpus"]


@pytest.mark.parametrize(
    ("stated", "actors", "warned"), [("", (4, 0), True), ("0", (4, 0), False), ("2", (2, 1), False)]
)
def test_cores_are_taken_with_a_warning_unless_the_gpus_are_stated(ray, tmp_path, monkeypatch, stated, actors, warned):
    monkeypatch.setenv("EVOPRUNE_RAY_GPUS", stated)
    warnings = []
    devices = list(offered_devices(warn=warnings.append).values())
    assert (asked_for(ray, devices, tmp_path), "EVOPRUNE_RAY_GPUS" in "".join(warnings)) == (actors, warned)


def test_a_scheduler_that_found_gpus_waits_for_them_once_they_are_gone(ray, tmp_path):
    ray.cluster_resources.return_value = {"CPU": 4.0, "GPU": 2.0}
    devices = list(offered_devices().values())
    ray.cluster_resources.return_value = {"CPU": 4.0}
    assert asked_for(ray, devices, tmp_path) == (2, 1)


def test_a_bad_number_is_refused(ray, monkeypatch):
    monkeypatch.setenv("EVOPRUNE_RAY_GPUS", "many")
    with pytest.raises(SpecError, match="EVOPRUNE_RAY_GPUS"):
        offered_devices()
