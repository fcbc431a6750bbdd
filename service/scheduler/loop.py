"""The scheduler: first come, first served, as devices fall free."""

import logging
import threading
from collections import Counter
from contextlib import suppress
from typing import Self

from pruning.errors import SpecError
from pruning.spec.job import JobSpec
from service.scheduler.attempt import Runner
from service.storage.queue import Claim, ClaimLostError
from workers.devices import devices_without_torch, grant

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1


class Scheduler:
    """Runs in threads from entering until leaving. `devices` defaults to all that the machine has."""

    def __init__(self, runner: Runner, devices: list[str] | None = None) -> None:
        self._runner, self._queue = runner, runner.queue
        self._devices = devices or devices_without_torch()
        self._granted: dict[threading.Thread, tuple[Claim, list[str]]] = {}
        self._thread = threading.Thread(target=self._loop, name="scheduler", daemon=True)

    def __enter__(self) -> Self:
        self._queue.recover()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.stopping.set()
        self._thread.join()
        for thread in self._granted:
            thread.join()

    def _loop(self) -> None:
        while not self._runner.stopping.wait(_POLL_SECONDS):
            try:
                self._release()
                self._start_next()
            except Exception:
                log.exception("The scheduler could not read the queue, and will try again")
                self._runner.stopping.wait(5)

    def _release(self) -> None:
        for thread in [thread for thread in self._granted if not thread.is_alive()]:
            with suppress(ClaimLostError):  # As a rule the attempt has recorded its own end.
                self._queue.fail(self._granted[thread][0], "The server could not record the job's end.", "failure")
            del self._granted[thread]

    def _start_next(self) -> None:
        busy = Counter(device for _, devices in self._granted.values() for device in devices)
        free = list((Counter(self._devices) - busy).elements())
        if not free or (head := self._queue.head()) is None:
            return
        job_id, values = head
        try:
            spec = JobSpec(**values)
        except SpecError as error:  # Or it would block the queue for ever.
            if claim := self._queue.claim(job_id):
                self._queue.fail(claim, str(error), "bad-input")
            return
        workers = spec.workers and min(spec.workers, len(self._devices))
        if (workers or 1) <= len(free) and (claim := self._queue.claim(job_id)):
            devices = grant(free, workers, spec.population)
            thread = threading.Thread(target=self._runner.run, args=(claim, devices), name=job_id, daemon=True)
            self._granted[thread] = claim, devices
            thread.start()
