"""Bounded caches of tensors, files that devices share, and keeping a process's resident memory low."""

import ctypes
import os
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from cachetools import LRUCache

if TYPE_CHECKING:  # A member's process reads HUGE_PAGES before it may spend seconds on importing torch.
    from torch import Tensor

T = TypeVar("T")
_TUNABLES, _OUR_CHOICE = "GLIBC_TUNABLES", "_HUGE_PAGES_BY_DEFAULT"
HUGE_PAGES = {  # for a new process's environment. The user's own tunables stand.
    _TUNABLES: os.environ.get(_TUNABLES, "glibc.malloc.hugetlb=1"),
    _OUR_CHOICE: os.environ.get(_OUR_CHOICE, "no" if _TUNABLES in os.environ else "yes"),
}
_LIBC = ctypes.CDLL(None)
_PR_SET_THP_DISABLE = 41


class Cache:
    """Keeps the most recently used values, up to so many bytes of the tensors in them."""

    def __init__(self, capacity_bytes: int) -> None:
        self._values = LRUCache[Hashable, Any](capacity_bytes, lambda value: 1 + tensor_bytes(value))

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key in self._values:
            return self._values[key]
        value = compute()
        with suppress(ValueError):  # It is larger than the whole cache.
            self._values[key] = value
        return value

    def clear(self) -> None:
        self._values.clear()


def tensor_bytes(value: Any) -> int:
    """Of the tensors in nested containers and plain objects."""
    if hasattr(value, "nbytes"):
        return value.nbytes
    if isinstance(value, tuple | list):
        return sum(map(tensor_bytes, value))
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(map(tensor_bytes, fields.values()))


def runs_within(sizes: Mapping[T, float], room_bytes: float) -> list[list[T]]:
    """The keys in their order, cut into runs whose bytes fit the room. One that is larger stands alone."""
    runs: list[list[T]] = []
    left_bytes = 0.0
    for key, size_bytes in sizes.items():
        if not runs or size_bytes > left_bytes:
            runs.append([])
            left_bytes = room_bytes
        runs[-1].append(key)
        left_bytes -= size_bytes
    return runs


def write_tensors(tensors: "dict[str, Tensor]", path: Path) -> None:
    """Whole or not at all, since other devices may be looking."""
    from safetensors.torch import save_file

    unfinished = path.with_name(f"{path.name}.{os.getpid()}.part")
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, unfinished)
    unfinished.replace(path)


def trim_heap() -> None:
    """Batches of ever new shapes leave holes in glibc's heap, which count as resident until they are released."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def forgo_huge_pages() -> None:
    """In a process that we started with them. Where the heap is trimmed, they cost memory and save no time."""
    if os.environ.get(_OUR_CHOICE) == "yes" and hasattr(_LIBC, "prctl"):
        _LIBC.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
