"""Which devices there are, and which of them a job gets. Importing this does not import torch."""

import json
import os
import re
import socket
import subprocess
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from evoprune.pruning.models.cores import core_count
from evoprune.pruning.spec.errors import JobError, SpecError
from evoprune.pruning.spec.job import LEAST_POPULATION, JobSpec
from evoprune.workers.cluster.connecting import cluster_capacity, ray_address
from evoprune.workers.lifeline import child_command, describe_exit

CPU = "cpu"
RAY, RAY_GPU = "ray", "ray:gpu"  # whatever the cluster has when the job starts; a GPU, even if it has none just then
Report = Callable[[str], None]
_DEVICE_FILES = Path("/dev")
_PROBE_SECONDS = 300  # A cold import of torch and a context on each of many GPUs take a small part of that.
_OTHER_BUILD = "https://pytorch.org/get-started/locally lists the builds"
_NATIVE_JIT_LOCK = threading.RLock()


@dataclass(frozen=True)
class Gpu:
    device: str  # as in cuda:2
    id: str  # by UUID, since containers number the same GPU differently
    description: str


@dataclass(frozen=True)
class GpuSurvey:
    usable: list[Gpu] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # each with the cause and the way out


_clean_surveys: dict[str | None, GpuSurvey] = {}  # by CUDA_VISIBLE_DEVICES


def local_devices(warn: Report = warnings.warn) -> list[str]:
    """One entry for each GPU that works or, without any, for each core. `warn` is told why a GPU is left out."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # The survey gives the same reason, with the way out.
        may_have_gpus = _has_nvidia_devices() or torch.cuda.is_available()
    gpus = _usable_gpus(warn) if may_have_gpus else []
    return [gpu.device for gpu in gpus] or [CPU] * core_count()


def devices_for(spec: JobSpec, warn: Report = warnings.warn) -> list[str]:
    """For a job that needs to ask no scheduler."""
    free = [RAY] * cluster_capacity(address, warn)[1] if (address := ray_address()) else local_devices(warn)
    return grant(free, spec.workers, spec.population)


def offered_devices(note: Report = lambda _: None, warn: Report = warnings.warn) -> dict[str, str]:
    """For a scheduler, which must not import torch. Each has an id by which other schedulers know it too.

    `note` is told what was found, and `warn` why a GPU is left out.
    """
    if address := ray_address():
        kind, size = cluster_capacity(address, warn)
        note(f"Found {size} {kind}s in the Ray cluster at {address}")
        return {f"ray://{address}/{index}": RAY_GPU if kind == "GPU" else RAY for index in range(size)}
    if gpus := _usable_gpus(warn):
        for gpu in gpus:
            note(f"Found {gpu.device} ({gpu.description})")
        return {gpu.id: gpu.device for gpu in gpus}
    cores = core_count()
    note(f"Found {cores} CPU cores, and {'CUDA_VISIBLE_DEVICES hides any GPU' if _gpus_hidden() else 'no usable GPU'}")
    return identified([CPU] * cores)


def is_on_ray(device: str) -> bool:
    return device in (RAY, RAY_GPU)


def identified(devices: list[str], ids: Sequence[str] = ()) -> dict[str, str]:
    return dict(zip(ids or (f"{socket.gethostname()}/{index}" for index in range(len(devices))), devices, strict=True))


def grant(free: Sequence[str], workers: int | None, population: int | None) -> list[str]:
    """The devices that a job takes from those that are free. CPU processes may outnumber the cores if it insists."""
    if free[0] == CPU:
        return [CPU] * (workers or min(len(free), max(population or 0, LEAST_POPULATION)))
    if (workers or 0) > len(free):
        raise SpecError(f"{workers} GPUs were asked for, but there are {len(free)}. Ask for fewer.", field="workers")
    return list(free[: workers or population])


@contextmanager
def without_native_jit() -> Iterator[None]:
    """Torch's precompiled CUDA kernels in place of those that it builds at first use, which needs a C compiler.

    This is TORCH_DISABLE_NATIVE_JIT for a process that has imported torch already. The caller's choice is restored.
    """
    import torch

    def enable(kernels: Any) -> None:
        with warnings.catch_warnings(action="ignore"):  # Torch warns that it replaces its own registration.
            kernels.enable()

    native = getattr(torch.backends, "python_native", None)  # Older versions lack it.
    # The switch is global, so a job that ends must not turn it back on under another thread's job.
    with _NATIVE_JIT_LOCK, ExitStack() as stack:
        for name in ("triton", "cutedsl"):
            kernels = getattr(native, name, None)
            if kernels is not None and kernels.enabled:
                kernels.disable()
                stack.callback(enable, kernels)
        yield


def _usable_gpus(warn: Report) -> list[Gpu]:
    if _gpus_hidden():
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    survey = _clean_surveys.get(visible) or _survey()
    if survey.usable and not survey.problems:  # A survey takes seconds, but a problem may pass.
        _clean_surveys[visible] = survey
    for problem in survey.problems:
        warn(problem)
    if survey.problems and not survey.usable:
        warn("No GPU can be used, so jobs run on the CPU. Set CUDA_VISIBLE_DEVICES= to choose that without a warning.")
    return survey.usable


def _gpus_hidden() -> bool:
    """CUDA reads the list up to its first entry that is no index or UUID, such as an empty one or -1."""
    return not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))


def _has_nvidia_devices() -> bool:
    """By the driver's device files. A container has only those of the GPUs that it was given."""
    return any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _survey() -> GpuSurvey:
    """In another process, since a kernel leaves a context of some hundred MB on its GPU until the process ends."""
    if version("torch").endswith("+cpu"):
        return _without_cuda(version("torch"))
    try:
        asked = subprocess.run(child_command(__name__, []), capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise JobError(
            f"The GPUs did not answer within {_PROBE_SECONDS} seconds. "
            "Check them with nvidia-smi, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        ) from None
    if asked.returncode:
        cause = "".join(asked.stderr.strip().splitlines()[-1:]) or f"it {describe_exit(asked.returncode)}"
        raise JobError(
            f"torch failed while it looked for GPUs ({cause}). "
            "Install it again, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    found = json.loads(asked.stdout.splitlines()[-1])
    return GpuSurvey([Gpu(**each) for each in found["usable"]], found["problems"])


def _without_cuda(torch_version: str) -> GpuSurvey:
    if not _has_nvidia_devices():
        return GpuSurvey()
    cause = f"This machine has NVIDIA GPUs, but torch {torch_version} is a CPU build."
    return GpuSurvey(problems=[f"{cause} Install a CUDA build: {_OTHER_BUILD}."])


def _probe() -> GpuSurvey:
    import torch

    if not torch.backends.cuda.is_built():
        return _without_cuda(torch.__version__)
    try:
        torch.cuda.init()  # It raises the reason, where is_available() would only say no.
    except Exception as error:
        if "too old" in str(error):
            cause = f"The NVIDIA driver is too old for torch {torch.__version__}, which needs CUDA {torch.version.cuda}"
            way_out = f"Update it, or install a build for the CUDA version that nvidia-smi shows: {_OTHER_BUILD}"
            return GpuSurvey(problems=[f"{cause}. {way_out}."])
        if _has_nvidia_devices():
            way_out = "Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
            return GpuSurvey(problems=[f"CUDA does not start ({_first_line(error)}). {way_out}."])
        return GpuSurvey()
    survey = GpuSurvey()
    for index in range(torch.cuda.device_count()):
        _try_gpu(index, survey)
    return survey


def _try_gpu(index: int, survey: GpuSurvey) -> None:
    """A kernel decides, since the driver may compile for an architecture that the build does not list."""
    import torch

    device, facts = f"cuda:{index}", torch.cuda.get_device_properties(index)
    description = f"{facts.name}, {facts.total_memory / 2**30:.0f} GiB, sm_{facts.major}{facts.minor}"
    gpu = Gpu(device, f"gpu-{facts.uuid}", description)
    try:
        torch.ones(8, device=device).sum().item()
    except Exception as error:
        cause = _first_line(error)
        if "out of memory" in cause or "busy" in cause:
            # It works, but another scheduler's job or the caller itself holds it for now.
            survey.usable.append(gpu)
            problem = f"is taken ({cause}), so a job may fail on it. Free it, or hide it with CUDA_VISIBLE_DEVICES"
        elif "no kernel image" in cause:
            built = f"torch {torch.__version__} has kernels only for {', '.join(torch.cuda.get_arch_list())}"
            problem = f"is not used: {built}. Install a build for this GPU: {_OTHER_BUILD}"
        else:
            problem = f"is not used: a small kernel failed on it ({cause}). Check it with nvidia-smi"
        survey.problems.append(f"{device} ({description}) {problem}.")
    else:
        survey.usable.append(gpu)


def _first_line(error: Exception) -> str:
    """The rest of a CUDA error is advice on debugging."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def main() -> None:
    print(json.dumps(asdict(_probe())))
