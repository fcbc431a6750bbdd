"""Keeping a member's resident memory low."""

import ctypes
import os

HUGE_PAGES = "glibc.malloc.hugetlb=1"
_LIBC = ctypes.CDLL(None)
_TRIM = getattr(_LIBC, "malloc_trim", None)
_PR_SET_THP_DISABLE = 41


def release_freed() -> None:
    """Batches of ever new shapes leave holes in glibc's heap, which count as resident until they are released."""
    if _TRIM:
        _TRIM(0)


def forgo_huge_pages() -> None:
    """In a process that was started with them. For a large model they cost memory and save no time."""
    if os.environ.get("GLIBC_TUNABLES") == HUGE_PAGES and hasattr(_LIBC, "prctl"):
        _LIBC.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
