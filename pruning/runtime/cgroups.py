"""The memory that a container, or any other control group, leaves to this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit_bytes() -> int:
    """The machine's, or less where a control group says so."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # It is absent, or says "max".
            limits.append(int(file.read_text()))
    return min(limits)


def free_memory_bytes() -> int:
    """At most: a control group's other processes are not counted."""
    return min(psutil.virtual_memory().available, memory_limit_bytes() - psutil.Process().memory_info().rss)


def _limit_files() -> Iterator[Path]:
    """Of this process's group and all above it. In a container, the top one is the container's own."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:  # version 2
                yield _GROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _GROUPS / "memory" / folder / "memory.limit_in_bytes"
