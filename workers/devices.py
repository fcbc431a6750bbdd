"""Which devices there are, and which of them a job gets. Importing this does not import torch."""

import subprocess
import sys
from collections.abc import Sequence

from pruning.errors import JobError, SpecError
from pruning.spec.job import LEAST_POPULATION

CPU = "cpu"
_COUNT_GPUS = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"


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


def devices_without_torch() -> list[str]:
    """`local_devices` for a process that must not import torch itself."""
    asked = subprocess.run([sys.executable, "-P", "-c", _COUNT_GPUS], capture_output=True, text=True, check=False)
    if asked.returncode:
        raise JobError(f"torch does not start: {asked.stderr.strip().splitlines()[-1:]}. Install it again.")
    return list_devices(int(asked.stdout.split()[-1]), core_count())


def grant(free: Sequence[str], workers: int | None, population: int | None) -> list[str]:
    """The devices that a job takes from those that are free. CPU processes may outnumber the cores if it insists."""
    if free[0] == CPU:
        return [CPU] * (workers or min(len(free), max(population or 0, LEAST_POPULATION)))
    if (workers or 0) > len(free):
        raise SpecError(f"workers: {workers} GPUs were asked for, but there are {len(free)}. Ask for fewer.")
    return list(free[: workers or population])


def process_of(member: int, processes: int) -> int:
    """Members beyond the number of devices share them, evenly."""
    return member % processes
