"""What passes between a pool and its workers, beside calls."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from evoprune.pruning.runtime.memory import HUGE_PAGES
from evoprune.pruning.spec.errors import EvopruneError

SETUP_FILE = "setup.pt"
ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    # glibc would hand each freed activation back to the system and fault it in again for the next batch.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    # Where the kernel offers them, huge pages make the faults that remain far fewer.
    **HUGE_PAGES,
    # Batches of text come in ever new shapes, and oneDNN would keep a thousand kernels with their buffers, twice.
    **dict.fromkeys(("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "192"),
    # Torch would build some CUDA kernels with Triton at first use, which needs a C compiler. It is read at the import.
    "TORCH_DISABLE_NATIVE_JIT": "1",
}


@dataclass(frozen=True)
class Partway:
    """Sent in place of an answer by a call that is still running."""

    done: float | None  # None where it only says that it moves


@dataclass(frozen=True)
class Reply:
    answer: Any
    warnings: list[str] = field(default_factory=list)
    failure: tuple[EvopruneError, str] | None = None  # with its traceback as text


def reply_to(work: Callable[[], tuple[Any, list[str]]], device: str) -> Reply:
    """`work` gives the answer, and the warnings that have gathered. Those are emptied."""
    from evoprune.pruning.runtime.failures import member_failure

    try:
        answer, warnings = work()
    except BaseException as error:
        return Reply(None, failure=(member_failure(error, device), traceback.format_exc()))
    reply = Reply(answer, list(warnings))
    warnings.clear()
    return reply
