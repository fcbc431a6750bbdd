"""The scheduler: it starts jobs as devices fall free, and does the housekeeping. Any number may share a database."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self

from sqlalchemy.exc import SQLAlchemyError

from evoprune.service.scheduler.attempt import Attempt
from evoprune.service.scheduler.local_runner import LocalRunner
from evoprune.service.scheduler.webhooks import send_due
from evoprune.service.storage.backends import Backends
from evoprune.service.storage.expiry import expire
from evoprune.service.storage.leases import Grant, Leases
from evoprune.service.storage.queue import ClaimLostError, Queue
from evoprune.service.storage.rows import new_id
from evoprune.workers.devices import CPU, identified, offered_devices
from evoprune.workers.folders import abandoned, held_folder

log = logging.getLogger(__name__)
_POLL_SECONDS, _RECOVERY_SECONDS, _CLEANUP_SECONDS = 0.1, 1.0, 30.0
_PAUSE_SECONDS = 1.0  # after a task has failed
_HEARTBEATS_PER_LEASE, _LONGEST_HEARTBEAT_SECONDS = 5, 5.0
_SHUTDOWN_SECONDS = 3
_WEBHOOK_SENDERS, _WEBHOOK_SECONDS = 3, 1.0  # Several, so that a host which hangs does not hold up the others.


class Scheduler:
    """Runs in threads from entering until leaving, when it hands its jobs back.

    `devices` defaults to all that the machine, or the Ray cluster, has. Users' code is kept from `api_port`.
    """

    def __init__(
        self, backends: Backends, allow_code: bool, devices: list[str] | None = None, api_port: int | None = None
    ) -> None:
        self._backends, self.id = backends, new_id("scheduler")
        logged = logging.LoggerAdapter(log, {"scheduler": self.id})
        self.devices = identified(devices) if devices else offered_devices(logged.info, logged.warning)
        self._leases = Leases(backends.engine, backends.settings, self.id, self.devices)
        self._runner = LocalRunner(backends, allow_code, self.devices.values(), api_port)
        self._attempts: list[Attempt] = []
        self._outages, self._paused_until = 0, 0.0

    def __enter__(self) -> Self:
        settings = self._backends.settings
        heartbeat_seconds = min(settings.lease_seconds / _HEARTBEATS_PER_LEASE, _LONGEST_HEARTBEAT_SECONDS)
        expiry_seconds = min(settings.expire_seconds or _CLEANUP_SECONDS, _CLEANUP_SECONDS)
        with ExitStack() as stack:
            self._work = stack.enter_context(held_folder(self._backends.work, f"{self.id}-"))
            self._heartbeat()
            stack.callback(self._leave)
            self._repeat(stack, self._heartbeat, heartbeat_seconds)
            stack.callback(self._hand_back)
            self._repeat(stack, self._recover, _RECOVERY_SECONDS)
            self._repeat(stack, self._schedule, _POLL_SECONDS)
            self._repeat(stack, self._backends.orphans.collect, _CLEANUP_SECONDS)
            self._repeat(stack, self._expire, max(expiry_seconds, _POLL_SECONDS))
            for _ in range(_WEBHOOK_SENDERS):
                self._repeat(stack, self._send_webhooks, _WEBHOOK_SECONDS)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _repeat(self, stack: ExitStack, task: Callable[[], None], seconds: float) -> None:
        """Each task has a thread, so that a slow store delays no heartbeat."""
        stopping = threading.Event()

        def loop() -> None:
            while not stopping.is_set():
                try:
                    task()
                except Exception:
                    log.exception("The scheduler failed, and will try again")
                    stopping.wait(_PAUSE_SECONDS)
                else:
                    stopping.wait(seconds)

        thread = threading.Thread(target=loop, name=task.__name__, daemon=True)
        thread.start()
        stack.callback(thread.join, _SHUTDOWN_SECONDS)
        stack.callback(stopping.set)

    def _heartbeat(self) -> None:
        running = {(each.claim.job_id, each.claim.attempt): each for each in self._attempts if each.is_alive()}
        for held in self._leases.renew(running):
            running[held].send_heartbeat()

    def _recover(self) -> None:
        """A dead scheduler with the same home is noticed at once, and any other when its leases end."""
        for folder in abandoned(self._backends.work, "scheduler_"):
            self._leases.expire(folder.name.partition("-")[0])
        self._leases.recover()

    def _expire(self) -> None:
        expire(self._backends)

    def _send_webhooks(self) -> None:
        send_due(self._backends)

    def _schedule(self) -> None:
        ended = [each for each in self._attempts if not each.is_alive()]
        self._attempts = [each for each in self._attempts if each not in ended]
        if any(each.met_outage for each in ended):  # Any other job would meet it too, and lose an attempt.
            self._outages += 1
            self._paused_until = time.monotonic() + self._backends.settings.pause_seconds(self._outages)
        elif ended:
            self._outages, self._paused_until = 0, 0.0
        held = self._leases.held() if self._attempts else set()
        for each in self._attempts:
            if (each.claim.job_id, each.claim.attempt) not in held:
                each.interrupt()
        if time.monotonic() < self._paused_until:
            return
        while grant := self._leases.claim_job(before=self._check_store):
            self._start(grant)
        if not any(each.claim.is_check for each in self._attempts) and (grant := self._leases.claim_check()):
            self._start(grant)

    def _check_store(self) -> None:
        # An attempt's job is back in the queue before its thread ends, which is when its outage is counted.
        if self._outages or any(each.met_outage for each in self._attempts):
            self._backends.store.ping()

    def _start(self, grant: Grant) -> None:
        # A check without a GPU runs on one core, but estimates the time on as many as a job would get.
        devices = grant.devices or [each for each in self.devices.values() if each == CPU] or [CPU]
        attempt = Attempt(grant.claim, devices, self._backends, self._leases, self._work, self._runner)
        attempt.start()
        self._attempts = [*self._attempts, attempt]

    def _hand_back(self) -> None:
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        for each in self._attempts:
            each.interrupt()
        for each in self._attempts:
            each.join(max(deadline - time.monotonic(), 0))
            with suppress(ClaimLostError, SQLAlchemyError):  # As a rule it has done so itself.
                Queue(self._backends.engine, self._backends.settings).hand_back(each.claim)

    def _leave(self) -> None:
        with suppress(SQLAlchemyError):
            self._leases.expire(self.id)
