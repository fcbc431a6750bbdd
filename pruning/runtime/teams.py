"""Several devices that train one model together, each on its share of every batch's rows.

All members of a *team* make the same call, up to the end of its training. Only the first, the leader, goes on from
there. If anything fails on a helper, the leader makes the call again by itself.
"""

import secrets
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from evoprune.pruning.runtime.accelerators import release_memory
from evoprune.pruning.runtime.pool import Pool, Progress, Seat, Worker
from evoprune.pruning.runtime.replica import Replica
from evoprune.pruning.spec.errors import describe

T = TypeVar("T")
R = TypeVar("R", bound=Replica)
_PATIENCE = timedelta(days=1)  # The pool notices a lost member, and ends the others.
_BUCKET_NUMBERS = 1 << 22  # Gradients are summed this many at a time.
_ALONE = "The devices could not train a model together, so one did it alone{}."


class _Dismissed(Exception):
    """A helper's work is done."""


class _Disbanded(Exception):
    """Another member has failed."""


def run_in_teams(
    pool: Pool[R], calls: Sequence[Callable[[R], T]], most_trainers: int, progress: Progress | None = None
) -> list[T]:
    """Calls that each train a model. They run side by side, and devices that would be left over help them."""
    size = min(len(pool.devices) // max(len(calls), 1), most_trainers)
    if size < 2 or len({torch.device(each).type for each in pool.devices}) > 1:  # A CPU has no NCCL.
        return pool.run(calls, progress=progress)
    names = [f"team-{secrets.token_hex(8)}" for _ in calls]
    seated = [
        partial(_seated, Seat(name, rank, size), call)
        for name, call in zip(names, calls, strict=True)
        for rank in range(size)
    ]
    answers: list[Any] = pool.run(seated, range(len(seated)), progress)
    return answers[::size]


def _seated(seat: Seat, call: Callable[[R], T], replica: R) -> T | None:
    worker = replica.worker
    if seat.name != worker.last_team:  # Or this is a second try after memory ran out, and the team has gone.
        worker.seat = seat
    elif seat.rank:
        return None
    try:
        return call(replica)
    except _Dismissed:
        return None
    except _Disbanded as error:
        worker.warnings.append(_ALONE.format(f" ({describe(error.__cause__)})" if error.__cause__ else ""))
    finally:
        worker.seat = None
    return call(replica)


class Team:
    """Of one device, unless it is a `_Group`."""

    rank, size = 0, 1

    def share(self, rows: int) -> range:
        """This member's rows of a batch."""
        return range(rows * self.rank // self.size, rows * (self.rank + 1) // self.size)

    def largest(self, value: float) -> float:
        """Of the members' values. All other exchanges follow one of these, by which they hear of a failure."""
        return value

    def require_same(self, facts: object) -> None:
        """Members with other tensors or steps would wait for each other for ever, or sum the wrong gradients."""
        checksum = zlib.crc32(repr(facts).encode())
        if self.largest(checksum) != -self.largest(-checksum):
            raise _Disbanded

    def follow_leader(self, tensors: Sequence[Tensor]) -> None:
        """Give these the leader's values."""

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        pass


class _Group(Team):
    def __init__(self, seat: Seat, device: torch.device) -> None:
        self.rank, self.size = seat.rank, seat.size
        # Made now, so that no member can run out of memory while the others wait for it in an exchange.
        self._status = torch.zeros(2, dtype=torch.float64, device=device)
        self._bucket = torch.empty(_BUCKET_NUMBERS, device=device)

    def largest(self, value: float, failed: bool = False) -> float:
        self._status[0], self._status[1] = value, float(failed)
        distributed.all_reduce(self._status, distributed.ReduceOp.MAX)
        value, any_failed = self._status.tolist()
        if any_failed and not failed:
            raise _Disbanded
        return value

    def follow_leader(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            values = tensor.data.contiguous()
            distributed.broadcast(values, 0)
            tensor.data.copy_(values)

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        pending: list[Tensor] = []
        for gradient in (each.grad for each in parameters if each.grad is not None):
            if sum(each.numel() for each in (*pending, gradient)) > _BUCKET_NUMBERS:
                self._sum_together(pending)
            if gradient.numel() > _BUCKET_NUMBERS or gradient.dtype != torch.float32:
                values = gradient.contiguous()
                distributed.all_reduce(values)
                gradient.copy_(values)
            else:
                pending.append(gradient)
        self._sum_together(pending)

    def _sum_together(self, gradients: list[Tensor]) -> None:
        """An exchange takes about as long for a small tensor as for a large one. It empties the list."""
        if gradients:
            sizes = [each.numel() for each in gradients]
            bucket = torch.cat([each.flatten() for each in gradients], out=self._bucket[: sum(sizes)])
            distributed.all_reduce(bucket)
            for gradient, summed in zip(gradients, bucket.split(sizes), strict=True):
                gradient.copy_(summed.view_as(gradient))
        gradients.clear()


@contextmanager
def team_of(worker: Worker) -> Iterator[Team]:
    """For the training of the present call. It ends a helper's call, and a later training has no helpers."""
    seat = worker.seat
    if seat is None:
        yield Team()
        return
    assert worker.open_store is not None
    team = _Group(seat, worker.device)
    worker.seat, worker.last_team = None, seat.name
    release_memory(worker.device)  # NCCL allocates outside torch's cache.
    try:
        with _process_group(seat, worker.device, worker.open_store(seat.name)):
            try:
                yield team
            except _Disbanded:
                raise
            except Exception:
                with suppress(RuntimeError):  # The exchange itself may be what failed.
                    team.largest(0, failed=True)
                raise
            team.largest(0)
    except distributed.DistError as error:
        if not seat.rank:
            raise _Disbanded from error
    except Exception:
        if not seat.rank:
            raise
    if seat.rank:
        raise _Dismissed


@contextmanager
def _process_group(seat: Seat, device: torch.device, store: Any) -> Iterator[None]:
    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        distributed.init_process_group(backend, store=store, rank=seat.rank, world_size=seat.size, timeout=_PATIENCE)
    except (RuntimeError, ValueError) as error:  # as where this build of torch lacks the backend
        raise _Disbanded from error
    try:
        yield
    finally:
        distributed.destroy_process_group()
