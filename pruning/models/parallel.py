"""Exact work on the host's cores: copies, comparisons, packing and hashing.

A job sets torch to one thread, because a sum must not depend on the number of threads. Work whose answer cannot depend
on it goes through `in_threads`. Torch, numpy, zlib and hashlib release the GIL while they work.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import TypeVar

from evoprune.pruning.models.cores import core_count
from evoprune.pruning.models.standalone import thread_map

T = TypeVar("T")
R = TypeVar("R")
cores = cache(core_count)


def in_threads(function: Callable[[T], R], items: Iterable[T], size_bytes: int | None = None) -> list[R]:
    """The answers in the items' order, with at most one call running per core. The earliest item's error is raised.

    `size_bytes` is that of all the data. Where it is small, the calls run in the caller's thread.
    Each thread has the caller's grad and inference modes, but not its autocast, CUDA device or torch function modes.
    """
    return thread_map(function, list(items), cores(), size_bytes)
