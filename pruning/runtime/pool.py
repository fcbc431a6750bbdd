"""How work reaches the devices. `workers/` implements the protocol with processes and with Ray."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor

from evoprune.pruning.runtime.accelerators import memory_bytes, release_memory
from evoprune.pruning.runtime.failures import member_failure, out_of_memory
from evoprune.pruning.spec.errors import EvopruneError, is_out_of_memory

T = TypeVar("T")
S = TypeVar("S")  # the state that each device keeps for the whole job
S_co = TypeVar("S_co", covariant=True)
Progress = Callable[[float], None]
Members = Sequence[int | None]
Needs = Sequence[Collection[int]]


class ResultTensor:
    """One row for each member of the population: its best fitness, and the rate of each decision that gave it.

    It is a float64 tensor [members, 1 + decisions], which may lie in shared memory. Only a member writes its row, and
    readers look between generations, so no lock is needed.
    """

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows

    @classmethod
    def empty(cls, members: int, decisions: int) -> Self:
        results = cls(torch.empty(members, 1 + decisions, dtype=torch.float64))
        results.clear()
        return results

    def rows(self) -> list[list[float]]:
        return self._rows.tolist()

    def restore(self, rows: list[list[float]]) -> None:
        self._rows.copy_(torch.tensor(rows, dtype=torch.float64))

    def clear(self) -> None:
        self._rows.zero_()
        self._rows[:, 0] = torch.inf

    def offer(self, member: int, fitness: float, rates: Sequence[float]) -> None:
        """Keep the rates if they are the member's best so far. Lower fitness is better."""
        if fitness < self._rows[member, 0]:
            self._rows[member] = torch.tensor([fitness, *rates], dtype=torch.float64)

    @property
    def fitness(self) -> list[float]:
        return self._rows[:, 0].tolist()

    def rates(self, member: int) -> list[float]:
        return self._rows[member, 1:].tolist()

    def best(self) -> tuple[float, list[float]]:
        """The lowest fitness and its rates. The first member wins a tie."""
        member = self.fitness.index(min(self.fitness))
        return self.fitness[member], self.rates(member)


@dataclass(frozen=True)
class Seat:
    """A device's place in a team that trains one model."""

    name: str  # of the team
    rank: int  # 0 for its leader
    size: int


@dataclass
class Worker:
    """What a pool gives the code on one of its devices."""

    device: torch.device
    scratch: Path  # a folder that all workers see
    results: ResultTensor
    report_progress: Progress = lambda _: None  # the share of a long call that is done
    heartbeat: Callable[[], None] = lambda: None  # says that a long call is still moving
    warnings: list[str] = field(default_factory=list)  # The pool collects them after each call.
    make_room: Callable[[], bool] = lambda: False  # frees memory after a call has run out, if it still can
    close: Callable[[], None] = lambda: None  # frees the device for good
    open_store: Callable[[str], Any] | None = None  # one of torch.distributed, at which workers meet by a name
    seat: Seat | None = None  # in the present call, until its training begins
    last_team: str = ""

    def perform(self, call: Callable[[], T]) -> T:
        """Calls keep no state between tries, so one that runs out of memory is simply made again with more room."""
        while True:
            try:
                return call()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                failure = out_of_memory(error, self.device)
            # Only here has the error let go of the call's tensors.
            release_memory(self.device)
            if not self.make_room():
                raise failure

    def seed(self, seed: int) -> None:
        """Of this device and the host. `torch.manual_seed` would reach every GPU of the machine."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def generator(self, seed: int) -> torch.Generator:
        """On a GPU its own, since the host would be slow to draw a number for each word of a vocabulary."""
        return torch.Generator(self.device if self.device.type == "cuda" else "cpu").manual_seed(seed)

    def fork_rng(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [])


class Setup(Protocol[S_co]):
    """What is sent to each device once."""

    def start(self, worker: Worker) -> S_co: ...

    def input_files(self) -> list[tuple[Path, list[Path]]]:
        """Folders outside the scratch folder, and the files in each that the state will read."""


class Pool(Protocol[S]):
    """Runs calls on the devices' states. An answer never depends on which device gave it.

    A call is a module-level function, or a partial of one, so that it can be pickled.
    """

    devices: list[str]
    device_bytes: int  # the memory of the smallest; 0 for the host's, or where it is not known
    is_local: bool  # whether the devices are this machine's
    busy_seconds: list[float]  # for each device, in calls
    scratch: Path
    results: ResultTensor
    warnings: list[str]

    def load(self, setup: Setup[S], members: int, decisions: int) -> None:
        """Give each device its state, and make an empty result tensor."""

    def run(
        self,
        calls: Sequence[Callable[[S], T]],
        members: Members = (),
        progress: Progress | None = None,
        needs: Needs = (),
    ) -> list[T]:
        """The answers, in order. A call that has a member runs on that member's device, and others on any free one.

        `needs` has, for each call, the indices of the earlier ones that must have ended before it starts.
        """

    def run_on_all(self, call: Callable[[S], T]) -> list[T]:
        """On every device at the same time, as collective operations need."""


class InProcessPool(Generic[S]):
    def __init__(self, device: str, scratch: Path, heartbeat: Callable[[], None] = lambda: None) -> None:
        self.devices, self.scratch, self._heartbeat = [device], scratch, heartbeat
        self.warnings: list[str] = []
        self.device_bytes, self.is_local, self.busy_seconds = memory_bytes(torch.device(device)), True, [0.0]
        nothing = ResultTensor.empty(0, 0)
        self._worker = Worker(torch.device(device), scratch, nothing, heartbeat=heartbeat, warnings=self.warnings)

    def load(self, setup: Setup[S], members: int, decisions: int) -> None:
        self.results = self._worker.results = ResultTensor.empty(members, decisions)
        self._state = self._attempt(partial(setup.start, self._worker))

    def run(
        self,
        calls: Sequence[Callable[[S], T]],
        members: Members = (),
        progress: Progress | None = None,
        needs: Needs = (),
    ) -> list[T]:
        self._worker.report_progress = progress or (lambda _: None)
        answers = []
        for call in calls:
            answers.append(self._attempt(partial(call, self._state)))
            self._heartbeat()
        return answers

    def run_on_all(self, call: Callable[[S], T]) -> list[T]:
        return self.run([call])

    def close(self) -> None:
        """Free the device now, even if an error's traceback still refers to the state."""
        self._worker.close()
        release_memory(torch.device(self.devices[0]))

    def _attempt(self, call: Callable[[], T]) -> T:
        started = time.perf_counter()
        try:
            with self._worker.fork_rng():
                return self._worker.perform(call)
        except EvopruneError:
            raise
        except Exception as error:
            raise member_failure(error, self.devices[0]) from error
        finally:
            self.busy_seconds[0] += time.perf_counter() - started
