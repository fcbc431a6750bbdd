import pytest

from evoprune import SpecError
from evoprune.workers.devices import grant, list_devices, local_devices, offered_devices

GPUS = list_devices(gpus=8, cores=64)


def test_gpus_are_used_where_there_are_any():
    assert list_devices(gpus=2, cores=64) == ["cuda:0", "cuda:1"]
    assert list_devices(gpus=0, cores=3) == ["cpu"] * 3
    assert list(offered_devices().values()) == local_devices()


@pytest.mark.parametrize(
    ("free", "workers", "population", "granted"),
    [
        (GPUS, None, None, GPUS),
        (GPUS, 2, None, GPUS[:2]),
        (GPUS, None, 3, GPUS[:3]),
        (GPUS[5:], None, 16, GPUS[5:]),
        (["cpu"] * 2, None, None, ["cpu"] * 2),
        (["cpu"] * 64, None, None, ["cpu"] * 4),
        (["cpu"] * 64, None, 10, ["cpu"] * 10),
        (["cpu"], 2, None, ["cpu"] * 2),
    ],
)
def test_a_job_takes_what_its_members_can_use(free, workers, population, granted):
    assert grant(free, workers, population) == granted


def test_more_gpus_than_there_are_is_refused():
    with pytest.raises(SpecError, match="9 GPUs .* there are 8"):
        grant(GPUS, 9, None)
