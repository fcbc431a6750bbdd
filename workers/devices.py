"""Which devices there are, and which of them a job gets. Importing this does not import torch."""

import socket
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version

from evoprune.pruning.spec.errors import JobError, SpecError
from evoprune.pruning.spec.job import LEAST_POPULATION, JobSpec
from evoprune.workers.cluster.connecting import cluster_size, ray_address

CPU, RAY = "cpu", "ray"
# By UUID, since containers number the same GPU differently.
_LIST_GPUS = """
from torch import cuda
for index in range(cuda.device_count() if cuda.is_available() else 0):
    print(f"gpu-{cuda.get_device_properties(index).uuid}")
"""


def core_count() -> int:
    """The cores that this process may use, given its affinity and any container quota."""
    from joblib import cpu_count

    return int(cpu_count())


def list_devices(gpus: int, cores: int) -> list[str]:
    """One entry per process that the machine can keep busy: each GPU, or without any, each core."""
    return [f"cuda:{index}" for index in range(gpus)] or [CPU] * cores


def local_devices() -> list[str]:
    import torch

    return list_devices(torch.cuda.device_count() if torch.cuda.is_available() else 0, core_count())


def devices_for(spec: JobSpec) -> list[str]:
    """For a job that needs to ask no scheduler."""
    free = [RAY] * cluster_size(address) if (address := ray_address()) else local_devices()
    return grant(free, spec.workers, spec.population)


def offered_devices() -> dict[str, str]:
    """For a scheduler, which must not import torch. Each has an id by which other schedulers know it too."""
    if address := ray_address():
        return {f"ray://{address}/{index}": RAY for index in range(cluster_size(address))}
    gpus = []
    if not version("torch").endswith("+cpu"):
        asked = subprocess.run([sys.executable, "-P", "-c", _LIST_GPUS], capture_output=True, text=True, check=False)
        if asked.returncode:
            raise JobError(f"torch does not start: {asked.stderr.strip().splitlines()[-1:]}. Install it again.")
        gpus = [word for word in asked.stdout.split() if word.startswith("gpu-")]
    return identified(list_devices(len(gpus), core_count()), gpus)


def identified(devices: list[str], ids: Sequence[str] = ()) -> dict[str, str]:
    return dict(zip(ids or (f"{socket.gethostname()}/{index}" for index in range(len(devices))), devices, strict=True))


def grant(free: Sequence[str], workers: int | None, population: int | None) -> list[str]:
    """The devices that a job takes from those that are free. CPU processes may outnumber the cores if it insists."""
    if free[0] == CPU:
        return [CPU] * (workers or min(len(free), max(population or 0, LEAST_POPULATION)))
    if (workers or 0) > len(free):
        raise SpecError(f"workers: {workers} GPUs were asked for, but there are {len(free)}. Ask for fewer.")
    return list(free[: workers or population])
