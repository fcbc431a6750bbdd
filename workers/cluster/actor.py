"""A worker on any node: one device, one replica and a scratch folder of its own, for the whole job."""

import socket
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from evoprune.pruning.runtime.accelerators import memory_bytes
from evoprune.pruning.runtime.isolation import isolated
from evoprune.pruning.runtime.pool import ResultTensor, Worker
from evoprune.workers.cluster.meeting import ActorStore, listen_where_ray_does
from evoprune.workers.cluster.mirror import Mirror
from evoprune.workers.folders import scratch_folder
from evoprune.workers.messages import SETUP_FILE, Partway, reply_to

Offer = tuple[int, float, Sequence[float]]
_NO_CUDA = "Ray offers a GPU on {}, but torch cannot use it, so that member runs on the CPU. Try evoprune check there."


class _Offers(ResultTensor):
    """The job's process has the result tensor, and writes these into it."""

    def __init__(self) -> None:
        self.made: list[Offer] = []

    def offer(self, member: int, fitness: float, rates: Sequence[float]) -> None:
        self.made.append((member, fitness, rates))


class Actor:
    def __init__(self, gpu: bool) -> None:
        self._device = "cuda:0" if gpu and torch.cuda.is_available() else "cpu"  # Ray hides the other GPUs.
        self._cleanup = ExitStack()
        self._mirror = Mirror(self._cleanup.enter_context(scratch_folder()))
        self._state: Any = None
        self._notes: dict[str, bytes] = {}
        self._warnings = [_NO_CUDA.format(socket.gethostname())] if gpu and self._device == "cpu" else []
        self._offers, self._news = _Offers(), list[Partway]()

    def device(self) -> tuple[str, int]:
        """And its memory, in bytes."""
        return self._device, memory_bytes(torch.device(self._device))

    def meet_at(self, host: Any) -> None:
        """At that actor, to train with others."""
        self._host = host
        listen_where_ray_does()

    def note(self, key: str, value: bytes) -> None:
        self._notes[key] = value

    def noted(self, key: str) -> bytes | None:
        return self._notes.get(key)

    def news(self) -> list[Partway]:
        """What the call that is running has said since this was last asked."""
        news, self._news = self._news, []
        return news

    def read(self, name: str, start: int) -> bytes:
        return self._mirror.read(name, start)

    def write(self, name: str, start: int, piece: bytes) -> None:
        self._mirror.write(name, start, piece)

    def call(self, request: bytes) -> tuple[bytes, list[Offer], list[str]]:
        """The reply, what it offered to the result tensor, and the files that it wrote. The first call only loads."""
        before, self._offers.made, self._news = self._mirror.stamps(), [], []
        with isolated():
            reply = reply_to(lambda: self._answer(request), self._device)
        written = [name for name, stamp in self._mirror.stamps().items() if stamp != before.get(name)]
        return self._mirror.dumps(reply), self._offers.made, written

    def close(self) -> None:
        self._cleanup.close()

    def _answer(self, request: bytes) -> tuple[Any, list[str]]:
        if self._state is not None:
            return self._worker.perform(partial(self._mirror.loads(request), self._state)), self._warnings
        self._worker: Worker = Worker(
            torch.device(self._device),
            self._mirror.root,
            self._offers,
            report_progress=lambda done: self._news.append(Partway(done)),
            heartbeat=lambda: self._news.append(Partway(None)),
            warnings=self._warnings,
            open_store=self._open_store,
        )
        path, pickling = self._mirror.root / SETUP_FILE, self._mirror.pickling()
        setup = torch.load(path, mmap=True, weights_only=False, pickle_module=pickling)
        self._state = self._worker.perform(partial(setup.start, self._worker))
        return None, self._warnings

    def _open_store(self, name: str) -> ActorStore:
        self._store = ActorStore(self._host, name)  # torch does not keep the Python object alive.
        return self._store
