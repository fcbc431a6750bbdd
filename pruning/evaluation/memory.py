"""Handing freed memory back to the system."""

import ctypes

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


def release_freed() -> None:
    """Batches of ever new shapes leave holes in glibc's heap, which count as resident until they are released."""
    if _TRIM:
        _TRIM(0)
