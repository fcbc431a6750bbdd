"""One attempt at a job: its steps in order, and what becomes of the job however they end."""

import json
import logging
import math
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy.exc import SQLAlchemyError

from evoprune.pruning.export.artifacts import REPORT
from evoprune.pruning.report.verdict import gain, headline, outcome_of
from evoprune.pruning.runtime.events import Event
from evoprune.pruning.spec.errors import JobError, MemberLostError, SpecError, TransientError, about, describe
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.quantities import parse_duration
from evoprune.pruning.spec.references import parse_model
from evoprune.service.admission import CodeRefusedError
from evoprune.service.hub import TOKEN_HEADER
from evoprune.service.out_folder import artifacts_in
from evoprune.service.progress import Progress
from evoprune.service.scheduler.channel import Failure, MalformedError, reading
from evoprune.service.scheduler.outputs import Outputs
from evoprune.service.scheduler.runner import Runner, RunningJob, Task
from evoprune.service.scheduler.transfers import Transfers
from evoprune.service.storage.backends import Backends
from evoprune.service.storage.hub_tokens import read_token
from evoprune.service.storage.leases import Leases
from evoprune.service.storage.queue import Claim, ClaimLostError, Queue
from evoprune.service.storage.snapshots import Snapshot
from evoprune.service.storage.store import StoreError

log = logging.getLogger(__name__)
_ERRORS = {"bad-input": SpecError, "passing": TransientError, "lost": MemberLostError, "raised": JobError}
_NO_TOKEN = f" This job has no token. Send yours with --send-hub-token, in the form, or in the {TOKEN_HEADER} header."
_MOST_PROGRESS_BYTES = 1 << 20  # It gathers the data of many events.
_STARTS_PER_TURN = 5  # A job that has started again runs so many times as long as that took, before it gives way.


class _InterruptedError(Exception):
    pass


class Attempt(threading.Thread):
    """When the thread ends, the devices are free, and the job has ended or is back in the queue.

    If the database cannot be told so, the lease runs out and has the same effect.
    """

    def __init__(
        self, claim: Claim, devices: list[str], backends: Backends, leases: Leases, work: Path, runner: Runner
    ) -> None:
        super().__init__(name=claim.job_id, daemon=True)
        self.claim, self._devices, self._backends, self._leases = claim, devices, backends, leases
        self._work, self._runner = work, runner
        self._queue, self._settings = Queue(backends.engine, backends.settings), backends.settings
        self._log = logging.LoggerAdapter(log, {"job": claim.job_id, "attempt": claim.attempt})
        self._process: RunningJob | None = None
        self._interrupted = threading.Event()
        self._began, self._start_seconds = time.monotonic(), 0.0  # The second is until it got past calibration.
        self._findings: dict[str, Any] = {}  # of a check
        self.met_outage = False  # of the store or the disk

    def interrupt(self) -> None:
        """Free the devices now, whatever the thread is waiting for. It hands the job back if that is still held."""
        if not self._interrupted.is_set():
            self._interrupted.set()
            if self._process:
                self._process.kill()
                with suppress(SQLAlchemyError):
                    self._leases.release(self.claim)

    def send_heartbeat(self) -> None:
        if self._process:
            self._process.send_heartbeat()

    def run(self) -> None:
        self._log.info("Starting on %s", ", ".join(self._devices))
        try:
            with suppress(ClaimLostError):
                self._run_and_record()
        except Exception:
            self._log.exception("The attempt's end could not be recorded")
        self._backends.orphans.collect()
        self._log.info("The attempt has ended")

    def _run_and_record(self) -> None:
        claim, queue = self.claim, self._queue
        try:
            with tempfile.TemporaryDirectory(dir=self._work, ignore_cleanup_errors=True) as folder:
                self._run_in(Path(folder))
        except _InterruptedError:
            queue.hand_back(claim)
        except (SpecError, CodeRefusedError) as error:
            queue.fail(claim, str(error), "bad-input", error.first_field)
        except MalformedError as error:
            self._log.warning("%s", error, exc_info=error.__cause__)
            queue.fail(claim, str(error), "failure")
        except JobError as error:
            if self._interrupted.is_set():
                return queue.hand_back(claim)
            self.met_outage = isinstance(error, StoreError)
            self._log.warning("%s", error, exc_info=self.met_outage)
            if isinstance(error, TransientError | StoreError):
                queue.retry(claim, str(error), pause=True)
            else:
                queue.retry(claim, str(error), once=not isinstance(error, MemberLostError))
        except ClaimLostError:
            raise
        except Exception as error:
            self._log.exception("The job could not be run")
            reason = "its database failed" if isinstance(error, SQLAlchemyError) else describe(error)
            self.met_outage = isinstance(error, OSError)
            queue.retry(claim, f"The server could not run the job: {reason}.", pause=True)
        return None

    def _run_in(self, work: Path) -> None:
        (folder := work / "job").mkdir()
        outputs = Outputs(folder, work / "copies", self._settings)
        transfers = Transfers(self.claim, self._backends, folder, outputs, self._check_interrupted)
        try:
            self._execute(self._prepare(folder, transfers), transfers)
        finally:
            self._leases.release(self.claim)
        if self.claim.is_check:
            self._queue.finish(self.claim, "Checked", {}, self._findings, {})
        else:
            artifacts = outputs.artifacts()
            with reading(REPORT):
                self._store(artifacts)

    def _prepare(self, folder: Path, transfers: Transfers) -> Task:
        claim, settings, spec = self.claim, self._settings, JobSpec(**self.claim.spec)
        if is_code := parse_model(spec.model).is_code:
            self._runner.check_code()
        description = {
            "spec": transfers.fetch_inputs(spec).model_dump(mode="json"),
            "given_fields": claim.given_fields,
            "is_check": claim.is_check,
            "lease_seconds": settings.lease_seconds,
            "limits": {"unpacked_bytes": settings.max_unpacked_bytes, "model_bytes": settings.max_model_bytes},
        }
        transfers.fetch_snapshot()
        hub_token = read_token(self._backends.engine, self._backends.store, claim.job_id)
        return Task(claim.job_id, claim.owner, folder, description, self._devices, is_code, hub_token)

    def _check_interrupted(self) -> None:
        if self._interrupted.is_set():
            raise _InterruptedError

    def _execute(self, task: Task, transfers: Transfers) -> None:
        used_seconds = transfers.snapshot.seconds if transfers.snapshot else 0.0
        limit = self.claim.spec.get("time_limit")
        self._progress = Progress(parse_duration(limit) - used_seconds if limit else math.inf)
        with self._runner.start(task) as self._process:
            for message in self._process.messages(used_seconds - self.claim.resumed_after_seconds):
                self._check_interrupted()
                if message is None:
                    self._check_duration()
                elif message.done:
                    return
                elif message.failure:
                    self._raise(message.failure, task)
                elif message.findings is not None:
                    self._findings = message.findings
                elif message.event:
                    self._record(message.event)
                elif message.snapshot and transfers.save_snapshot() and self._gives_way(transfers.snapshot):
                    raise ClaimLostError

    def _check_duration(self) -> None:
        if self.claim.is_check and time.monotonic() - self._began > self._settings.max_check_seconds:
            limit = self._settings.limit("max_check_seconds")
            raise JobError(f"The check took too many seconds: {limit}. Submit the job without it.")

    def _raise(self, failure: Failure, task: Task) -> None:
        error = failure.error
        if "HF_TOKEN" in error and not task.hub_token and self._backends.hub_folder(task.owner, has_token=False):
            error += _NO_TOKEN  # The owner cannot set that variable here.
        with about(failure.field):
            raise _ERRORS[failure.ending](error)

    def _record(self, event: Event) -> None:
        if not self._start_seconds and event.phase not in ("check", "calibrate"):
            self._start_seconds = time.monotonic() - self._began
        with reading("message"):
            progress = self._progress.after(event)
        if len(json.dumps(progress)) > _MOST_PROGRESS_BYTES:
            raise MalformedError("progress", f"it has over {_MOST_PROGRESS_BYTES:,} bytes")
        self._queue.record(self.claim, event, progress)

    def _gives_way(self, snapshot: Snapshot | None) -> bool:
        """Asked only when new work has just been saved, so every turn gets the job further."""
        assert snapshot is not None
        repeated_seconds = _STARTS_PER_TURN * self._start_seconds if self.claim.attempt > 1 else 0
        if time.monotonic() - self._began < max(self._settings.turn_seconds, repeated_seconds):
            return False
        return self._leases.give_way(self.claim, len(self._devices), snapshot.depends_on_devices)

    def _store(self, folder: Path) -> None:
        backends, prefix = self._backends, self.claim.prefix
        with backends.orphans.writing(prefix):
            stored = {name: backends.store.put_file(f"{prefix}/{name}", folder / name) for name in artifacts_in(folder)}
            report = json.loads((folder / REPORT).read_text(encoding="utf-8"))
            best = gain(report).rstrip(",") if report["verdict"] != "unchanged" else None
            progress = self._progress.at_end(best, outcome_of(report))
            self._queue.finish(self.claim, headline(report), progress, report, stored)
