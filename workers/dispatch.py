"""What pools of other processes share: dealing out calls, and handing over the job."""

import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic

import torch

from evoprune.pruning.runtime.failures import DISK_FULL
from evoprune.pruning.runtime.pool import Members, Needs, Progress, S, Setup, T
from evoprune.pruning.spec.errors import JobError, describe
from evoprune.workers.messages import SETUP_FILE, Partway, Reply


class MemberTraceback(Exception):
    """The traceback from a member's process, as the cause of the error that the user sees."""


class CannotTravelError(JobError):
    """The job could not be handed to another process."""


class RemotePool(ABC, Generic[S]):
    """A *worker* is the process that serves one device. `heartbeat` is called whenever one answers."""

    devices: list[str]
    device_bytes: int
    is_local: bool
    busy_seconds: list[float]

    def __init__(self, scratch: Path, heartbeat: Callable[[], None]) -> None:
        self.scratch, self._heartbeat = scratch, heartbeat
        self.warnings: list[str] = []

    @abstractmethod
    def _send(self, worker: int, request: Any) -> None: ...

    @abstractmethod
    def _replies(self, busy: Collection[int]) -> Iterator[tuple[int, Reply]]:
        """Wait for one or more."""

    def run(
        self,
        calls: Sequence[Callable[[S], T]],
        members: Members = (),
        progress: Progress | None = None,
        needs: Needs = (),
    ) -> list[T]:
        return self._exchange(calls, members, progress, needs)

    def run_on_all(self, call: Callable[[S], T]) -> list[T]:
        return self._exchange([call] * len(self.devices), range(len(self.devices)))

    def _write_setup(self, setup: Setup[S], pickling: Any) -> None:
        checksums = torch.serialization.get_crc32_options()
        torch.serialization.set_crc32_options(False)  # They take longer than the writing, and are never read.
        try:
            torch.save(setup, self.scratch / SETUP_FILE, pickle_module=pickling)
        except Exception as error:
            if not shutil.disk_usage(self.scratch).free >> 20:  # torch.save does not say why it could not write.
                raise JobError(DISK_FULL) from error
            raise CannotTravelError(f"The job could not be handed to its members: {describe(error)}.") from error
        finally:
            torch.serialization.set_crc32_options(checksums)

    def _exchange(
        self, requests: Sequence[Any], members: Members, progress: Progress | None = None, needs: Needs = ()
    ) -> list[Any]:
        workers, places = range(len(self.devices)), range(len(requests))
        # Members beyond the number of devices share them, evenly.
        owners = {i: member % len(workers) for i, member in enumerate(members) if member is not None}
        waiting = sorted(places, key=lambda index: index not in owners)  # First what no other worker may take.
        answers: dict[int, Any] = {}
        busy: dict[int, int] = {}  # worker -> request
        sent_at: dict[int, float] = {}

        def can_start(index: int, worker: int) -> bool:
            return owners.get(index, worker) == worker and (not needs or all(each in answers for each in needs[index]))

        while waiting or busy:
            for worker in (each for each in workers if each not in busy):
                if (index := next((each for each in waiting if can_start(each, worker)), None)) is not None:
                    waiting.remove(index)
                    busy[worker], sent_at[worker] = index, time.perf_counter()
                    self._send(worker, requests[index])
            for worker, reply in self._replies(list(busy)):
                self._heartbeat()
                if not isinstance(answer := self._accepted(reply), Partway):
                    answers[busy.pop(worker)] = answer
                    self.busy_seconds[worker] += time.perf_counter() - sent_at[worker]
                elif progress and answer.done is not None:
                    progress(answer.done)
        return [answers[index] for index in places]

    def _accepted(self, reply: Reply) -> Any:
        if reply.failure:
            error, trace = reply.failure
            raise error from MemberTraceback(f"\n{trace}")
        self.warnings += reply.warnings
        return reply.answer
