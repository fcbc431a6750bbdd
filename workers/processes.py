"""A pool of member processes, one per device. Weights and data reach them once, as a mapped file."""

import os
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Self

import cloudpickle
import torch

from pruning.errors import EvopruneError, JobError, describe
from pruning.evaluation.pool import Call, Progress, T
from pruning.evaluation.workload import Workload
from workers.devices import process_of
from workers.lifeline import describe_exit, start_child, stop_child
from workers.messages import WORKLOAD_FILE, Partway
from workers.shared import create_memory, map_results

_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    # glibc would hand each freed activation back to the system and fault it in again for the next batch.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    # Batches of text come in ever new shapes, and oneDNN would keep a thousand kernels with their buffers, twice.
    **dict.fromkeys(("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "192"),
}


class MemberTraceback(Exception):
    """The traceback from a member's process, as the cause of the error that the user sees."""


class CannotTravelError(JobError):
    """The workload could not be handed to another process."""


class ProcessPool:
    """Entering starts the processes, which import torch while the caller is still reading its inputs."""

    def __init__(self, devices: list[str], scratch: Path) -> None:
        self.devices, self.scratch = devices, scratch
        self.notes: list[str] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._memory = create_memory()
            stack.callback(os.close, self._memory)
            for device in self.devices:
                ours, theirs = Pipe()
                self._connections.append(stack.enter_context(ours))
                with theirs:
                    inherited = (theirs.fileno(), self._memory)
                    arguments = [device, str(self.scratch), *map(str, inherited)]
                    # A model's prints must not end up in the command's JSON, so they go to standard error.
                    process = start_child(
                        "workers.member", arguments, pass_fds=inherited, stdout=2, env=os.environ | _ENVIRONMENT
                    )
                self.processes.append(process)
                stack.callback(stop_child, process)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def load(self, workload: Workload, population: int) -> None:
        self.results = map_results(self._memory, population, len(workload.groups))
        self.results.clear()
        try:
            torch.save(workload, self.scratch / WORKLOAD_FILE, pickle_module=cloudpickle)
        except Exception as error:
            raise CannotTravelError(f"The job could not be handed to its members: {describe(error)}.") from error
        everyone = range(len(self.devices))
        try:
            self._exchange(
                [([str(Path(entry).absolute()) for entry in sys.path], population) for _ in everyone], everyone
            )
        except JobError as error:
            raise CannotTravelError(str(error)) from error.__cause__

    def run(
        self, calls: Sequence[Call[T]], members: Sequence[int] | None = None, progress: Progress | None = None
    ) -> list[T]:
        return self._exchange(calls, members, progress)

    def _exchange(
        self, requests: Sequence[Any], members: Sequence[int] | None, progress: Progress | None = None
    ) -> list[Any]:
        anyone = deque(range(len(requests)) if members is None else ())
        own: list[deque[int]] = [deque() for _ in self.devices]
        for index, member in enumerate(members or ()):
            own[process_of(member, len(self.devices))].append(index)
        answers: list[Any] = [None] * len(requests)
        busy: dict[Any, tuple[int, int]] = {}

        def hand_next(process: int) -> None:
            if queue := own[process] or anyone:
                connection = self._connections[process]
                busy[connection] = process, (index := queue.popleft())
                with suppress(ConnectionError):  # Receiving will find out why.
                    connection.send(requests[index])

        for process in range(len(self.devices)):
            hand_next(process)
        while busy:
            for connection in wait(list(busy)):
                process, index = busy[connection]
                if not isinstance(answer := self._receive(process), Partway):
                    answers[index] = answer
                    del busy[connection]
                    hand_next(process)
                elif progress:
                    progress(answer.done)
        return answers

    def _receive(self, process: int) -> Any:
        try:
            answer, notes, failure = self._connections[process].recv()
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self.processes[process].wait(5)
            stop_child(self.processes[process])
            reason = describe_exit(self.processes[process].returncode)
            raise JobError(f"The member process on {self.devices[process]} {reason}.") from None
        if failure:
            kind: type[EvopruneError]
            kind, message, trace = failure
            raise kind(message) from MemberTraceback(f"\n{trace}")
        self.notes += notes
        return answer
