"""Child processes that cannot outlive their parent, even when that is killed with SIGKILL.

The parent holds the only writing end of the child's standard input. However the parent ends, the system closes it.
"""

import gc
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any


def child_command(module: str, arguments: Sequence[str]) -> list[str]:
    # -P keeps the working directory off the import path: a job's holds the user's files, which could hide a library.
    return [sys.executable, "-P", "-c", f"from {module} import main; main()", *arguments]


def start_child(module: str, arguments: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Run `module.main()` in a new interpreter. It is started afresh, so the parent may have used CUDA or threads,
    and its script is not imported again. Ctrl-C goes to the parent alone, which then ends its children.
    """
    return subprocess.Popen(child_command(module, arguments), stdin=subprocess.PIPE, process_group=0, **options)


def stop_child(child: "subprocess.Popen[bytes]") -> None:
    """End the child and whatever it started in its process group."""
    with suppress(ProcessLookupError, PermissionError):  # All have ended already.
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    if child.stdin:
        child.stdin.close()


def end_with_parent(last_act: Callable[[], None] = lambda: None, patience_seconds: float | None = None) -> None:
    """Call this first in the child. With `patience_seconds`, it also ends unless the parent writes that often."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a model's code never waits on it
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It is in a background group, but may write to the terminal.

    def watch() -> None:
        while select.select([lifeline], [], [], patience_seconds)[0] and os.read(lifeline, 4096):
            pass
        try:
            last_act()
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def collect_garbage_less_often() -> None:
    """Call this before a process of ours imports torch. At the default rate, the collector takes a seventh of that."""
    gc.set_threshold(50_000)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    hint = "; it may have run out of memory" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"
