"""The result tensor in shared memory.

It lies in a file that has no name, which members inherit, so nothing is left behind however a job ends.
"""

import mmap
import os
import tempfile

import torch

from evoprune.pruning.runtime.pool import ResultTensor


def create_memory() -> int:
    """The descriptor of an empty piece of shared memory."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("evoprune-results")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def map_results(descriptor: int, members: int, decisions: int) -> ResultTensor:
    size_bytes = members * (1 + decisions) * torch.float64.itemsize
    if os.fstat(descriptor).st_size != size_bytes:
        os.ftruncate(descriptor, size_bytes)
    return ResultTensor(torch.frombuffer(mmap.mmap(descriptor, size_bytes), dtype=torch.float64).view(members, -1))
