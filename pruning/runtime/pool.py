"""The protocol by which work reaches the members, and its in-process implementation."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import torch

from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.runtime.results import ResultTensor
from evoprune.pruning.runtime.workload import Workload
from evoprune.pruning.spec.errors import EvopruneError, JobError, describe

T = TypeVar("T")
Progress = Callable[[float], None]
Call = Callable[[Replica], T]  # a module-level function, or a partial of one, so that it can travel
Members = Sequence[int | None]
Needs = Sequence[Collection[int]]


class Pool(Protocol):
    """Runs calls on replicas. An answer never depends on which replica gave it."""

    devices: list[str]
    scratch: Path  # a folder that all replicas see, removed with the pool
    results: ResultTensor
    notes: list[str]  # what the replicas had to say

    def load(self, workload: Workload, population: int) -> None:
        """Give each device its replica, and make an empty result tensor."""

    def run(
        self, calls: Sequence[Call[T]], members: Members = (), progress: Progress | None = None, needs: Needs = ()
    ) -> list[T]:
        """The answers, in order. A call that has a member runs on its device, and others on any that is free.

        `progress` hears what the calls tell their replica's `report`. `needs` has, for each call, the places of the
        earlier ones that must have ended before it starts.
        """


def member_failure(error: BaseException, device: str) -> EvopruneError:
    if isinstance(error, EvopruneError):
        return error
    hint = ""
    if device != "cpu" and "device" in str(error):
        hint = " Make the model create its tensors on its input's device, or set CUDA_VISIBLE_DEVICES= to use the CPU."
    return JobError(f"A member on {device} raised {describe(error)}.{hint}")


class InProcessPool:
    def __init__(self, device: str, scratch: Path, pulse: Callable[[], None] = lambda: None) -> None:
        self.devices, self.scratch, self._pulse = [device], scratch, pulse
        self.notes: list[str] = []

    def load(self, workload: Workload, population: int) -> None:
        self.results = ResultTensor.empty(population, len(workload.groups))
        self._replica = Replica(workload, torch.device(self.devices[0]), self.scratch, self.results)
        self._replica.pulse = self._pulse

    def run(
        self, calls: Sequence[Call[T]], members: Members = (), progress: Progress | None = None, needs: Needs = ()
    ) -> list[T]:
        self._replica.report = progress or (lambda _: None)
        try:
            with self._replica.own_random_state():
                answers = []
                for call in calls:
                    answers.append(call(self._replica))
                    self._pulse()
                return answers
        except EvopruneError:
            raise
        except Exception as error:
            raise member_failure(error, self.devices[0]) from error
        finally:
            self.notes += self._replica.notes
            self._replica.notes.clear()
