"""A pool of Ray actors. The job's process keeps the result tensor, and the copy of the scratch folder that counts."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from evoprune.pruning.runtime.pool import Members, Needs, Progress, ResultTensor, S, Setup
from evoprune.pruning.spec.errors import JobError, MemberLostError, describe
from evoprune.workers.cluster.actor import Actor
from evoprune.workers.cluster.connecting import capacity, connect
from evoprune.workers.cluster.mirror import Mirror, Stamps, pieces
from evoprune.workers.dispatch import RemotePool
from evoprune.workers.messages import ENVIRONMENT, Reply

_FIRST_SECONDS, _OTHERS_SECONDS = 600, 30  # to wait for actors
_POLL_SECONDS = 1.0


class RayPool(RemotePool[S]):
    """Takes up to `count` GPUs, one per actor. It goes on with fewer if others hold the rest.

    In a cluster that has none, it takes cores or, if it `needs_gpus`, waits for the autoscaler to add some.
    """

    def __init__(
        self, address: str, count: int, needs_gpus: bool, scratch: Path, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(scratch, heartbeat)
        self._address, self._count, self._mirror = address, count, Mirror(scratch)
        self._needs_gpus = needs_gpus
        self.actors: list[Any] = []
        self._running: dict[int, Any] = {}
        self._stamps: Stamps = {}
        self._addressed: set[str] = set()  # Files that calls name, such as checkpoints, go only where they are named.

    def __enter__(self) -> Self:
        self._ray = ray = connect(self._address)
        kind, size = capacity(ray)
        if self._needs_gpus and kind != "GPU":
            kind, size = "GPU", self._count
        gpu = kind == "GPU"
        options = {"num_gpus": int(gpu), "num_cpus": int(not gpu), "runtime_env": {"env_vars": ENVIRONMENT}}
        remote = ray.remote(max_concurrency=2, **options)(Actor)
        try:
            self.actors = [remote.remote(gpu) for _ in range(max(1, min(self._count, size)))]
            asked = {each.device.remote(): each for each in self.actors}
            if not ray.wait(list(asked), timeout=_FIRST_SECONDS)[0]:
                raise JobError(f"Ray had no free {kind} for {_FIRST_SECONDS} seconds. See what holds them: ray status.")
            ready, late = ray.wait(list(asked), num_returns=len(asked), timeout=_OTHERS_SECONDS)
            for each in late:
                ray.kill(asked[each])
            with self._alive():
                self.actors, found = [asked[each] for each in ready], ray.get(ready)
                ray.get([each.meet_at.remote(self.actors[0]) for each in self.actors])
            self.devices, self.device_bytes = [name for name, _ in found], min(size for _, size in found)
            self.is_local, self.busy_seconds = False, [0.0] * len(found)
        except BaseException:
            self.__exit__()
            raise
        self._held: list[Stamps] = [{} for _ in self.actors]
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(Exception):
            self._ray.wait([each.close.remote() for each in self.actors], num_returns=len(self.actors), timeout=2)
            for each in self.actors:
                self._ray.kill(each)

    def load(self, setup: Setup[S], members: int, decisions: int) -> None:
        self.results = ResultTensor.empty(members, decisions)
        for folder, files in setup.input_files():
            self._mirror.attach(folder, files)
        self._write_setup(setup, self._mirror.pickling())
        self._exchange([None] * len(self.actors), range(len(self.actors)))

    def _exchange(
        self, requests: Sequence[Any], members: Members, progress: Progress | None = None, needs: Needs = ()
    ) -> list[Any]:
        # Once for all. What the calls write is stamped as it is fetched.
        self._stamps = self._mirror.stamps(inputs=not any(self._held))
        with self._alive():
            return super()._exchange(requests, members, progress, needs)

    def _send(self, worker: int, request: Any) -> None:
        actor, held, mirror = self.actors[worker], self._held[worker], self._mirror
        mirror.named.clear()
        data = mirror.dumps(request)
        self._addressed |= mirror.named
        for name in (self._stamps.keys() - self._addressed) | (self._stamps.keys() & mirror.named):
            if held.get(name) != self._stamps[name]:
                for start, piece in pieces(partial(mirror.read, name)):
                    self._ray.get(actor.write.remote(name, start, piece))
                held[name] = self._stamps[name]
        self._running[worker] = actor.call.remote(data)

    def _replies(self, busy: Collection[int]) -> Iterator[tuple[int, Reply]]:
        ready, _ = self._ray.wait([self._running[worker] for worker in busy], timeout=_POLL_SECONDS)
        for worker in busy:
            if self._running[worker] in ready:
                yield worker, self._collect(worker)
            elif not ready:
                yield from ((worker, Reply(each)) for each in self._ray.get(self.actors[worker].news.remote()))

    def _collect(self, worker: int) -> Reply:
        reply, offers, written = self._ray.get(self._running[worker])
        for offer in offers:
            self.results.offer(*offer)
        for name in written:
            self._fetch(worker, name)
        return self._mirror.loads(reply)

    def _fetch(self, worker: int, name: str) -> None:
        for start, piece in pieces(lambda start: self._ray.get(self.actors[worker].read.remote(name, start))):
            self._mirror.write(name, start, piece)
        self._held[worker][name] = self._stamps[name] = self._mirror.stamp(name)

    @contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            raise MemberLostError(f"A member's Ray actor or its node was lost ({describe(error)}).") from error
