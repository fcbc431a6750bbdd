"""Starting a job's process, listening to it, and holding it to its limits."""

import json
import logging
import os
import re
import select
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from evoprune.pruning.spec.errors import MemberLostError, SpecError
from evoprune.service.settings import Settings
from evoprune.workers.lifeline import describe_exit, start_child, stop_child
from evoprune.workers.messages import ENVIRONMENT

log = logging.getLogger(__name__)
_POLL_SECONDS, _MEMORY_SECONDS, _KILL_SECONDS = 0.1, 0.5, 3.0
_LONGEST_LINE = 4096
_WITHHELD = re.compile(r"EVOPRUNE_(?!RAY_ADDRESS$|DEBUG$).*|AWS_.*|PG[A-Z]+|POSTGRES.*|DATABASE_URL")


class JobProcess:
    """It runs from entering until leaving, and only for as long as `feed` is called within every lease."""

    def __init__(self, job_id: str, folder: Path, settings: Settings) -> None:
        self._job_id, self._folder, self._settings = job_id, folder, settings

    def __enter__(self) -> Self:
        environment = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
        options = {"cwd": self._folder, "env": environment | ENVIRONMENT | {"TMPDIR": str(self._folder)}}
        with ExitStack() as stack:
            self._channel, theirs = os.pipe()
            stack.callback(os.close, self._channel)
            try:
                options |= {"pass_fds": [theirs], "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
                self._process = start_child("evoprune.service.scheduler.job_process", [str(theirs)], **options)
            finally:
                os.close(theirs)
            self._parent = psutil.Process(self._process.pid)
            self._known = {self._parent}
            stack.callback(self._stop)
            threading.Thread(target=self._log_output, name="output", daemon=True).start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def feed(self) -> None:
        with suppress(OSError, ValueError):  # It has ended.
            assert self._process.stdin
            if select.select([], [self._process.stdin], [], 0)[1]:
                os.write(self._process.stdin.fileno(), b".")

    def messages(self, used_seconds: float) -> Iterator[dict[str, Any] | None]:
        """None now and then while there is none. Raises at a limit, and if the process ends without a last word."""
        pending, poller = b"", select.poll()
        poller.register(self._channel, select.POLLIN)
        started = heard = weighed = time.monotonic()
        while True:
            ended = self._process.poll() is not None
            if poller.poll(_POLL_SECONDS * 1000):
                if not (chunk := os.read(self._channel, 1 << 16)):
                    break
                *lines, pending = (pending + chunk).split(b"\n")
                yield from map(json.loads, lines)
                heard = time.monotonic()
            elif ended:
                break
            yield None
            self._check_times(started - used_seconds, heard)
            if time.monotonic() - weighed > _MEMORY_SECONDS:
                self._check_memory()
                weighed = time.monotonic()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._stop()
        raise MemberLostError(f"The job's process {describe_exit(self._process.returncode)}.")

    def _check_times(self, started: float, heard: float) -> None:
        settings, now = self._settings, time.monotonic()
        if now - started > settings.max_job_seconds:
            raise SpecError(
                f"The job ran for too many seconds: {settings.limit('max_job_seconds')}. Give a time_limit."
            )
        if now - heard > settings.progress_seconds:
            raise MemberLostError(
                f"The job made no progress for too many seconds: {settings.limit('progress_seconds')}."
            )

    def _check_memory(self) -> None:
        """Mapped files are left out, since the system can drop them."""
        used_bytes = 0
        for each in self._family():
            with suppress(psutil.Error):
                memory = each.memory_info()
                used_bytes += memory.rss - getattr(memory, "shared", 0)
        if used_bytes > self._settings.max_job_memory_bytes:
            raise SpecError(
                f"The job took {used_bytes:,} bytes of memory: {self._settings.limit('max_job_memory_bytes')}. "
                "Give fewer workers or a smaller model."
            )

    def _family(self) -> set[psutil.Process]:
        """Also the members that a killed process has left. psutil tells a process from a later one with its id."""
        with suppress(psutil.Error):
            self._known = self._known | set(self._parent.children(recursive=True))
        return self._known

    def kill(self) -> None:
        """From any thread. Members end by themselves, but a frozen one would keep its device."""
        family, deadline = self._family(), time.monotonic() + _KILL_SECONDS
        for each in family:
            with suppress(psutil.Error):
                each.kill()
        for each in family:
            with suppress(psutil.Error):
                while each.is_running() and each.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.01)

    def _stop(self) -> None:
        self.kill()
        stop_child(self._process)

    def _log_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            while line := output.readline(_LONGEST_LINE):
                log.info("%s", line.decode(errors="replace").rstrip(), extra={"job": self._job_id, "output": True})
