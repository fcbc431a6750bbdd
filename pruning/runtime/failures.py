"""What the user is told when a call fails on a device."""

import errno
import re

import torch

from evoprune.pruning.runtime.accelerators import held_bytes, memory_bytes
from evoprune.pruning.spec.errors import EvopruneError, JobError, describe

_MISPLACED = re.compile(r"same device|at least two devices|Input type \(.*\) and weight type|is on cpu", re.IGNORECASE)
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_AMOUNT = r"([\d.]+) (bytes|KiB|MiB|GiB)"
_ASKED_FOR, _FREE = re.compile(f"allocate {_AMOUNT}"), re.compile(f"of which {_AMOUNT} is free")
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
    asked_bytes, free_bytes = (_stated_bytes(each, str(error)) for each in (_ASKED_FOR, _FREE))
    if device.type == "cpu":
        amount = f" It needed another {_size(asked_bytes)}." if asked_bytes else ""
        return JobError(f"Memory ran out, even with one row at a time.{amount} Give fewer workers or shorter inputs.")
    total_bytes = memory_bytes(device)
    taken_bytes = held_bytes(device) if free_bytes is None else total_bytes - free_bytes
    return JobError(
        f"{device} ran out of memory, even with one row at a time and the model on the host. It needed at least "
        f"{_size(taken_bytes + (asked_bytes or 0))}, with what other programs hold, and has {_size(total_bytes)}. "
        "Use a larger or an idle GPU, give shorter inputs, or set CUDA_VISIBLE_DEVICES= to use the CPU."
    )


def _stated_bytes(pattern: re.Pattern[str], message: str) -> float | None:
    found = pattern.search(message)
    return float(found[1]) * _UNITS[found[2]] if found else None


def _size(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:.3g} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.3g} MB"
