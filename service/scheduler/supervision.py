"""Starting a job's process, listening to it, and holding it to its limits."""

import logging
import os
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
from evoprune.service.scheduler.channel import Lines, Message, parse_message
from evoprune.service.settings import Settings
from evoprune.workers.lifeline import describe_exit, start_child, stop_child

log = logging.getLogger(__name__)
_POLL_SECONDS, _MEMORY_SECONDS, _KILL_SECONDS = 0.1, 0.5, 3.0
_LONGEST_LINE, _MOST_LINES = 4096, 100_000  # of what a job prints
_SHORTEST_TOKEN = 8  # Blanking a placeholder such as "0" would garble every message.
_JOB_MODULE = "evoprune.service.scheduler.job_process"


class JobProcess:
    """It runs from entering until leaving, and only for as long as it is sent a heartbeat within every lease."""

    def __init__(self, job_id: str, folder: Path, environment: dict[str, str], settings: Settings) -> None:
        self._job_id, self._folder, self._environment, self._settings = job_id, folder, environment, settings
        self._hub_token = environment.get("HF_TOKEN", "")

    def __enter__(self) -> Self:
        options: dict[str, Any] = {"cwd": self._folder, "env": self._environment}
        with ExitStack() as stack:
            self._channel, theirs = os.pipe()
            stack.callback(os.close, self._channel)
            try:
                options |= {"pass_fds": [theirs], "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
                self._process = start_child(_JOB_MODULE, [str(theirs)], **options)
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

    def send_heartbeat(self) -> None:
        with suppress(OSError, ValueError):  # It has ended.
            assert self._process.stdin
            if select.select([], [self._process.stdin], [], 0)[1]:
                os.write(self._process.stdin.fileno(), b".")

    def messages(self, used_seconds: float) -> Iterator[Message | None]:
        lines, poller = Lines(), select.poll()
        poller.register(self._channel, select.POLLIN)
        started = heard_at = memory_checked_at = time.monotonic()
        while True:
            ended = self._process.poll() is not None
            if poller.poll(_POLL_SECONDS * 1000):
                if not (chunk := os.read(self._channel, 1 << 16)):
                    break
                yield from (parse_message(self._without_token(line)) for line in lines.feed(chunk))
                heard_at = time.monotonic()
            elif ended:
                break
            yield None
            self._check_times(started - used_seconds, heard_at)
            if time.monotonic() - memory_checked_at > _MEMORY_SECONDS:
                self._check_memory()
                memory_checked_at = time.monotonic()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self._stop()
        raise MemberLostError(f"The job's process {describe_exit(self._process.returncode)}.")

    def _check_times(self, started: float, heard_at: float) -> None:
        settings, now = self._settings, time.monotonic()
        if now - started > settings.max_job_seconds:
            raise SpecError(
                f"The job ran for too many seconds: {settings.limit('max_job_seconds')}. "
                "Resume it for as long again, or submit it with a time_limit."
            )
        if now - heard_at > settings.progress_seconds:
            raise MemberLostError(
                f"The job made no progress for too many seconds: {settings.limit('progress_seconds')}."
            )

    def _check_memory(self) -> None:
        """Mapped files are left out, since the system can drop them."""
        used_bytes = 0
        for each in self._process_tree():
            with suppress(psutil.Error):
                memory = each.memory_info()
                used_bytes += memory.rss - getattr(memory, "shared", 0)
        if used_bytes > self._settings.max_job_memory_bytes:
            raise SpecError(
                f"The job took {used_bytes:,} bytes of memory: {self._settings.limit('max_job_memory_bytes')}. "
                "Resume it once that is raised, or submit it with fewer workers or a smaller model."
            )

    def _process_tree(self) -> set[psutil.Process]:
        """Also the members that a killed process has left. psutil tells a process from a later one with its id."""
        with suppress(psutil.Error):
            self._known = self._known | set(self._parent.children(recursive=True))
        return self._known

    def kill(self) -> None:
        """From any thread. Members end by themselves, but a frozen one would keep its device."""
        tree, deadline = self._process_tree(), time.monotonic() + _KILL_SECONDS
        for each in tree:
            with suppress(psutil.Error):
                each.kill()
        for each in tree:
            with suppress(psutil.Error):
                while each.is_running() and each.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.01)

    def _stop(self) -> None:
        self.kill()
        stop_child(self._process)

    def _without_token(self, line: bytes) -> str:
        """A library's error or a model's code may print it."""
        text = line.decode(errors="replace")
        return text.replace(self._hub_token, "[hub token]") if len(self._hub_token) >= _SHORTEST_TOKEN else text

    def _log_output(self) -> None:
        assert self._process.stdout
        extra, count = {"job": self._job_id, "output": True}, 0
        with self._process.stdout as output:
            while line := output.readline(_LONGEST_LINE):
                count += 1
                if count <= _MOST_LINES:
                    log.info("%s", self._without_token(line).rstrip(), extra=extra)
                if count == _MOST_LINES:
                    log.warning("The job has printed %d lines, and the rest are not logged.", count, extra=extra)
