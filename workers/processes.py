"""A pool of member processes, one per device. Weights and data reach them once, as a mapped file."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Self

import cloudpickle
import torch

from evoprune.pruning.runtime.accelerators import memory_bytes
from evoprune.pruning.runtime.pool import S, Setup
from evoprune.pruning.spec.errors import JobError, MemberLostError
from evoprune.workers.dispatch import CannotTravelError, RemotePool
from evoprune.workers.lifeline import describe_exit, start_child, stop_child
from evoprune.workers.messages import ENVIRONMENT, Reply
from evoprune.workers.shared import create_memory, map_results

# Members that train together are on one machine, so their sockets need not be open to any other.
_ON_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")


class ProcessPool(RemotePool[S]):
    """Entering starts the processes, which import torch while the caller is still reading its inputs."""

    def __init__(self, devices: list[str], scratch: Path, heartbeat: Callable[[], None] = lambda: None) -> None:
        super().__init__(scratch, heartbeat)
        self.devices, self.is_local, self.busy_seconds = devices, True, [0.0] * len(devices)
        self.device_bytes = min(memory_bytes(torch.device(each)) for each in devices)
        self.processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._memory = create_memory()
            stack.callback(os.close, self._memory)
            environment = _ON_LOOPBACK | dict(os.environ) | ENVIRONMENT
            for device in self.devices:
                ours, theirs = Pipe()
                self._connections.append(stack.enter_context(ours))
                with theirs:
                    inherited = (theirs.fileno(), self._memory)
                    arguments = [device, str(self.scratch), *map(str, inherited)]
                    # A model's prints must not end up in the command's JSON, so they go to standard error.
                    process = start_child(
                        "evoprune.workers.member", arguments, pass_fds=inherited, stdout=2, env=environment
                    )
                self.processes.append(process)
                stack.callback(stop_child, process)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def load(self, setup: Setup[S], members: int, decisions: int) -> None:
        self.results = map_results(self._memory, members, decisions)
        self.results.clear()
        self._write_setup(setup, cloudpickle)
        import_path, everyone = [str(Path(entry).absolute()) for entry in sys.path], range(len(self.devices))
        try:
            self._exchange([(import_path, members, decisions) for _ in everyone], everyone)
        except MemberLostError:
            raise
        except JobError as error:
            raise CannotTravelError(str(error)) from error.__cause__

    def _send(self, worker: int, request: Any) -> None:
        with suppress(ConnectionError):  # Receiving will find out why.
            self._connections[worker].send_bytes(pickle.dumps(request))  # `send` would put tensors in /dev/shm.

    def _replies(self, busy: Collection[int]) -> Iterator[tuple[int, Reply]]:
        ready = wait([self._connections[worker] for worker in busy])
        return ((worker, self._receive(worker)) for worker in busy if self._connections[worker] in ready)

    def _receive(self, worker: int) -> Reply:
        try:
            return self._connections[worker].recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self.processes[worker].wait(5)
            stop_child(self.processes[worker])
            reason = describe_exit(self.processes[worker].returncode)
            raise MemberLostError(f"The member process on {self.devices[worker]} {reason}.") from None
