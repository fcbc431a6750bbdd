"""What the user is told when a call fails on a device."""

import errno
import re

import torch

from evoprune.pruning.runtime.accelerators import held_bytes, memory_bytes
from evoprune.pruning.spec.errors import EvopruneError, JobError, describe

_MISPLACED = re.compile(r"same device|at least two devices|Input type \(.*\) and weight type|is on cpu", re.IGNORECASE)
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_ASKED_FOR = re.compile(r"allocate ([\d.]+) (bytes|KiB|MiB|GiB)")
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
DISK_FULL = "The disk is full. Free some of it, or point TMPDIR at one with room for about ten copies of the model."


def member_failure(error: BaseException, device: str) -> EvopruneError:
    if isinstance(error, EvopruneError):
        return error
    if is_disk_full(error):
        return JobError(DISK_FULL)
    hint = ""
    if device != "cpu" and _MISPLACED.search(str(error)):
        hint = " Make the model create its tensors on its input's device, or set CUDA_VISIBLE_DEVICES= to use the CPU."
    return JobError(f"A member on {device} raised {describe(error)}.{hint}")


def is_disk_full(error: BaseException) -> bool:
    """safetensors raises a kind of its own, with the system's words in it."""
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or bool(_DISK_FULL.search(str(error)))


def out_of_memory(error: BaseException, device: torch.device) -> JobError:
    """For when nothing else can be tried. Call it while the error still holds the tensors of the call that failed."""
    asked = _ASKED_FOR.search(str(error))
    asked_bytes = float(asked[1]) * _UNITS[asked[2]] if asked else 0
    if device.type == "cpu":
        amount = f" It needed another {_size(asked_bytes)}." if asked else ""
        return JobError(f"Memory ran out, even with one row at a time.{amount} Give fewer workers or shorter inputs.")
    return JobError(
        f"{device} ran out of memory, even with one row at a time and the model on the host. It needed at least "
        f"{_size(held_bytes(device) + asked_bytes)}, and has {_size(memory_bytes(device))}, some of which other "
        "programs may hold. Use a larger or an idle GPU, give shorter inputs, or set CUDA_VISIBLE_DEVICES= for the CPU."
    )


def _size(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:.3g} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.3g} MB"
