"""What pools of other processes share: dealing out calls, and handing over the workload."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from pruning.errors import EvopruneError, JobError
from pruning.evaluation.pool import Call, Progress, T
from workers.devices import process_of
from workers.messages import Partway, Reply


class MemberTraceback(Exception):
    """The traceback from a member's process, as the cause of the error that the user sees."""


class CannotTravelError(JobError):
    """The workload could not be handed to another process."""


class RemotePool(ABC):
    """A *worker* is the process that serves one device. `pulse` is called whenever one answers."""

    devices: list[str]

    def __init__(self, scratch: Path, pulse: Callable[[], None]) -> None:
        self.scratch, self._pulse = scratch, pulse
        self.notes: list[str] = []

    @abstractmethod
    def _send(self, worker: int, request: Any) -> None: ...

    @abstractmethod
    def _replies(self, busy: Collection[int]) -> Iterator[tuple[int, Reply]]:
        """Wait for one or more."""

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
        busy: dict[int, int] = {}  # worker -> request

        def hand_next(worker: int) -> None:
            if queue := own[worker] or anyone:
                busy[worker] = queue.popleft()
                self._send(worker, requests[busy[worker]])

        for worker in range(len(self.devices)):
            hand_next(worker)
        while busy:
            for worker, reply in self._replies(list(busy)):
                self._pulse()
                if not isinstance(answer := self._accepted(reply), Partway):
                    answers[busy.pop(worker)] = answer
                    hand_next(worker)
                elif progress and answer.done is not None:
                    progress(answer.done)
        return answers

    def _accepted(self, reply: Reply) -> Any:
        if reply.failure:
            kind: type[EvopruneError]
            kind, message, trace = reply.failure
            raise kind(message) from MemberTraceback(f"\n{trace}")
        self.notes += reply.notes
        return reply.answer
