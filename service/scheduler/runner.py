"""What an attempt needs of whatever runs its job. `LocalRunner` is the one that exists."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from evoprune.service.scheduler.channel import Message


@dataclass(frozen=True)
class Task:
    job_id: str
    owner: str
    folder: Path  # with its inputs and any snapshot. It leaves its artifacts and snapshots there.
    description: dict[str, Any]  # for `job_process`
    devices: list[str]
    is_code: bool
    hub_token: str | None = field(repr=False)


class RunningJob(Protocol):
    def messages(self, used_seconds: float) -> Iterator[Message | None]:
        """None now and then while there is none. Raises at a limit, and if the job ends without saying why."""

    def send_heartbeat(self) -> None:
        """The job ends by itself when a lease passes without one."""

    def kill(self) -> None:
        """From any thread. Its devices are free afterwards."""


class Runner(Protocol):
    def check_code(self) -> None:
        """Raises CodeRefusedError if it may not run users' code."""

    def start(self, task: Task) -> AbstractContextManager[RunningJob]:
        """The job runs from entering until leaving."""
