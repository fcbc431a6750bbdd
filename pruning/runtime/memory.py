"""Keeping a member's resident memory low."""

import ctypes
import os

_TUNABLES, _OUR_CHOICE = "GLIBC_TUNABLES", "_HUGE_PAGES_BY_DEFAULT"
HUGE_PAGES = {  # for a new process's environment. The user's own tunables stand.
    _TUNABLES: os.environ.get(_TUNABLES, "glibc.malloc.hugetlb=1"),
    _OUR_CHOICE: os.environ.get(_OUR_CHOICE, "no" if _TUNABLES in os.environ else "yes"),
}
_LIBC = ctypes.CDLL(None)
_TRIM = getattr(_LIBC, "malloc_trim", None)
_PR_SET_THP_DISABLE = 41


def release_freed() -> None:
    """Batches of ever new shapes leave holes in glibc's heap, which count as resident until they are released."""
    if _TRIM:
        _TRIM(0)


def forgo_huge_pages() -> None:
    """In a process that we started with them. For a large model they cost memory and save no time."""
    if os.environ.get(_OUR_CHOICE) == "yes" and hasattr(_LIBC, "prctl"):
        _LIBC.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
