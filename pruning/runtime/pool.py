"""How work reaches the devices. `workers/` implements the protocol with processes and with Ray."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor

from evoprune.pruning.spec.errors import EvopruneError, JobError, describe

T = TypeVar("T")
S = TypeVar("S")  # the state that each device keeps for the whole job
S_co = TypeVar("S_co", covariant=True)
Progress = Callable[[float], None]
Members = Sequence[int | None]
Needs = Sequence[Collection[int]]
_ONE_JOB_AT_A_TIME = threading.RLock()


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


@dataclass
class Worker:
    """What a pool gives the code on one of its devices."""

    device: torch.device
    scratch: Path  # a folder that all workers see
    results: ResultTensor
    report_progress: Progress = lambda _: None  # the share of a long call that is done
    heartbeat: Callable[[], None] = lambda: None  # says that a long call is still moving
    warnings: list[str] = field(default_factory=list)  # The pool collects them after each call.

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

    def load(self, setup: Setup[S], members: int, decisions: int) -> None:
        self.results = ResultTensor.empty(members, decisions)
        device = torch.device(self.devices[0])
        self._worker = Worker(device, self.scratch, self.results, heartbeat=self._heartbeat, warnings=self.warnings)
        self._state = setup.start(self._worker)

    def run(
        self,
        calls: Sequence[Callable[[S], T]],
        members: Members = (),
        progress: Progress | None = None,
        needs: Needs = (),
    ) -> list[T]:
        self._worker.report_progress = progress or (lambda _: None)
        answers = []
        try:
            with self._worker.fork_rng():
                for call in calls:
                    answers.append(call(self._state))
                    self._heartbeat()
        except EvopruneError:
            raise
        except Exception as error:
            raise member_failure(error, self.devices[0]) from error
        return answers

    def run_on_all(self, call: Callable[[S], T]) -> list[T]:
        return self.run([call])


def member_failure(error: BaseException, device: str) -> EvopruneError:
    if isinstance(error, EvopruneError):
        return error
    hint = ""
    if device != "cpu" and "device" in str(error):
        hint = " Make the model create its tensors on its input's device, or set CUDA_VISIBLE_DEVICES= to use the CPU."
    return JobError(f"A member on {device} raised {describe(error)}.{hint}")


@contextmanager
def isolated() -> Iterator[None]:
    """Torch's global state as a job needs it, and afterwards as the caller had it.

    One thread, because the order of a sum depends on the number of threads and the answer must not.
    """
    cudnn = torch.backends.cudnn
    with _ONE_JOB_AT_A_TIME, ExitStack() as stack:
        for context in (torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad()):
            stack.enter_context(context)
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        before = torch.get_num_threads(), cudnn.benchmark, cudnn.deterministic
        torch.set_num_threads(1)
        cudnn.benchmark, cudnn.deterministic = False, True
        try:
            yield
        finally:
            threads, cudnn.benchmark, cudnn.deterministic = before
            torch.set_num_threads(threads)
