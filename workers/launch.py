"""Running a job on its devices."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from evoprune.pruning.compression.member import Member
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.job.pipeline import Finished, run_job
from evoprune.pruning.models.cores import core_count
from evoprune.pruning.runtime.events import Listener
from evoprune.pruning.runtime.failures import DISK_FULL, is_disk_full
from evoprune.pruning.runtime.pool import InProcessPool, Pool
from evoprune.pruning.runtime.snapshots import Snapshots
from evoprune.pruning.spec.errors import EvopruneError, JobError
from evoprune.workers.cluster.connecting import ray_address
from evoprune.workers.devices import CPU, RAY, RAY_GPU, is_on_ray
from evoprune.workers.folders import scratch_folder
from evoprune.workers.processes import ProcessPool


def launch(
    inputs: Inputs,
    devices: list[str],
    folder: Path,
    emit: Listener,
    started: float,
    in_process: bool = False,
    snapshots: Snapshots | None = None,
    heartbeat: Callable[[], None] = lambda: None,
) -> Finished:
    """Run the job with one worker per device, or in this process on the first. Artifacts go to `folder`.

    `heartbeat` is called whenever a worker has answered.
    """
    cores = {CPU: min(len(devices), core_count()), RAY: 1, RAY_GPU: 1}.get(devices[0], core_count())
    with _naming_a_full_disk(), scratch_folder() as scratch, _pool(devices, scratch, in_process, heartbeat) as pool:
        (artifacts := scratch / "artifacts").mkdir()  # Workers on other machines see only the scratch folder.
        finished = run_job(inputs, pool, artifacts, emit, started, cores, snapshots or Snapshots())
        for each in artifacts.iterdir():
            shutil.move(each, folder)
    return finished


@contextmanager
def _naming_a_full_disk() -> Iterator[None]:
    """This process writes files too."""
    try:
        yield
    except EvopruneError:
        raise
    except Exception as error:
        if is_disk_full(error):
            raise JobError(DISK_FULL) from error
        raise


def _pool(
    devices: list[str], scratch: Path, in_process: bool, heartbeat: Callable[[], None]
) -> AbstractContextManager[Pool[Member]]:
    if is_on_ray(devices[0]) and (address := ray_address()):
        from evoprune.workers.cluster.pool import RayPool

        return RayPool(address, len(devices), devices[0] == RAY_GPU, scratch, heartbeat)
    if in_process:
        return closing(InProcessPool[Member](devices[0], scratch, heartbeat))
    return ProcessPool(devices, scratch, heartbeat)
