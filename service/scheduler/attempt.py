"""One attempt at a job: fetch its files, run its process, and store what it leaves."""

import hashlib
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
from evoprune.pruning.runtime.snapshots import SNAPSHOT
from evoprune.pruning.spec.errors import JobError, MemberLostError, SpecError, TransientError, about, describe
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.quantities import parse_duration
from evoprune.pruning.spec.references import parse_model
from evoprune.service.admission import CodeRefusedError, local_path, submitted_files
from evoprune.service.hub import TOKEN_HEADER
from evoprune.service.out_folder import artifacts_in
from evoprune.service.progress import Progress
from evoprune.service.scheduler.job_process import ARTIFACTS_FOLDER, JOB_FILE, SNAPSHOT_FOLDER
from evoprune.service.scheduler.supervision import JobProcess
from evoprune.service.storage.backends import Backends
from evoprune.service.storage.files import file_key
from evoprune.service.storage.hub_tokens import read_token
from evoprune.service.storage.leases import Leases
from evoprune.service.storage.queue import Claim, ClaimLostError, Queue
from evoprune.service.storage.snapshots import Snapshot, snapshot_prefix
from evoprune.service.storage.store import Stored, StoreError, store_errors

log = logging.getLogger(__name__)
_ERRORS = {"bad-input": SpecError, "passing": TransientError, "lost": MemberLostError, "raised": JobError}
_NO_TOKEN = f" This job has no token. Send yours with --send-hub-token, in the form, or in the {TOKEN_HEADER} header."
_STARTS_PER_TURN = 5  # A job that has started again runs so many times as long as that took, before it gives way.


class _InterruptedError(Exception):
    pass


class Attempt(threading.Thread):
    """When the thread ends, the devices are free, and the job has ended or is back in the queue.

    If the database cannot be told so, the lease runs out and has the same effect.
    """

    def __init__(
        self, claim: Claim, devices: list[str], backends: Backends, leases: Leases, work: Path, allow_code: bool
    ) -> None:
        super().__init__(name=claim.job_id, daemon=True)
        self.claim, self._devices, self._backends, self._leases = claim, devices, backends, leases
        self._work, self._allow_code = work, allow_code
        self._queue, self._settings = Queue(backends.engine, backends.settings), backends.settings
        self._log = logging.LoggerAdapter(log, {"job": claim.job_id, "attempt": claim.attempt})
        self._process: JobProcess | None = None
        self._snapshot: Snapshot | None = None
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
                try:
                    self._fetch_inputs(Path(folder))
                    self._execute(Path(folder))
                finally:
                    self._leases.release(claim)
                if claim.is_check:
                    queue.finish(claim, "Checked", {}, self._findings, {})
                else:
                    self._store(Path(folder) / ARTIFACTS_FOLDER)
        except _InterruptedError:
            queue.hand_back(claim)
        except (SpecError, CodeRefusedError) as error:
            queue.fail(claim, str(error), "bad-input", next((each["field"] for each in error.by_field), None))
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

    def _fetch_inputs(self, folder: Path) -> None:
        spec, paths, settings = JobSpec(**self.claim.spec), {}, self._settings
        # Checked again, since this scheduler may run no code though the server that took the job did.
        for field, file in submitted_files(spec, self._backends.files(self.claim.owner), self._allow_code).items():
            paths[field] = local_path(file, code=field == "model" and parse_model(spec.model).is_code)
            if not self._fetch(Stored(file_key(file.id), file.size_bytes, file.sha256), folder / paths[field]):
                raise JobError(
                    f"the store's copy of '{file.name}' does not match the SHA-256 of its upload. Restore it "
                    f"and resume the job, or DELETE /v1/files/{file.id} and submit the job again.",
                    field=field,
                )
        if snapshot := self._queue.snapshot(self.claim):
            (folder / SNAPSHOT_FOLDER).mkdir()
            (folder / SNAPSHOT_FOLDER / SNAPSHOT).write_text(snapshot.state, encoding="utf-8")
            for name, stored in snapshot.files.items():
                if not self._fetch(stored, folder / SNAPSHOT_FOLDER / name):
                    raise JobError(
                        f"The snapshot's file {stored.key} does not match its SHA-256. Restore it and resume the job, "
                        "or submit the job again."
                    )
        self._snapshot = snapshot
        if self.claim.attempt > 1:
            self._remove_unused_snapshot_files()
        description = {
            "spec": spec.with_files(paths).model_dump(mode="json"),
            "given_fields": self.claim.given_fields,
            "devices": self._devices,
            "is_check": self.claim.is_check,
            "lease_seconds": settings.lease_seconds,
            "limits": {"unpacked_bytes": settings.max_unpacked_bytes, "model_bytes": settings.max_model_bytes},
        }
        (folder / JOB_FILE).write_text(json.dumps(description))

    def _fetch(self, stored: Stored, path: Path) -> bool:
        """Whether what came is what was stored."""
        path.parent.mkdir(exist_ok=True)
        digest = hashlib.sha256()
        with store_errors(), path.open("wb") as file:
            for chunk in self._backends.store.read(stored.key, 0, stored.size_bytes):
                self._check_interrupted()
                file.write(chunk)
                digest.update(chunk)
        return digest.hexdigest() == stored.sha256

    def _check_interrupted(self) -> None:
        if self._interrupted.is_set():
            raise _InterruptedError

    def _execute(self, folder: Path) -> None:
        used_seconds = self._snapshot.seconds if self._snapshot else 0.0
        limit = self.claim.spec.get("time_limit")
        self._progress = Progress(parse_duration(limit) - used_seconds if limit else math.inf)
        hub_token = read_token(self._backends.engine, self._backends.store, self.claim.job_id)
        hub_folder = self._backends.hub_folder(self.claim.owner, has_token=hub_token is not None)
        used_seconds -= self.claim.resumed_after_seconds
        with JobProcess(self.claim.job_id, folder, self._settings, hub_token, hub_folder) as self._process:
            for message in self._process.messages(used_seconds):
                self._check_interrupted()
                match message:
                    case {"done": _}:
                        return
                    case {"findings": findings}:
                        self._findings = findings
                    case {"error": error, "ending": ending, "field": field}:
                        if "HF_TOKEN" in error and hub_folder and not hub_token:  # The owner cannot set it here.
                            error += _NO_TOKEN
                        with about(field):
                            raise _ERRORS[ending](error)
                    case {"event": event}:
                        self._record(Event(**event))
                    case {"snapshot": _}:
                        if self._save_snapshot(folder / SNAPSHOT_FOLDER) and self._gives_way():
                            raise ClaimLostError
                if self.claim.is_check and time.monotonic() - self._began > self._settings.max_check_seconds:
                    limit = self._settings.limit("max_check_seconds")
                    raise JobError(f"The check took too many seconds: {limit}. Submit the job without it.")

    def _record(self, event: Event) -> None:
        if not self._start_seconds and event.phase not in ("check", "calibrate"):
            self._start_seconds = time.monotonic() - self._began
        self._queue.record(self.claim, event, self._progress.after(event))

    def _gives_way(self) -> bool:
        """Asked only when new work has just been saved, so every turn gets the job further."""
        assert self._snapshot is not None
        repeated_seconds = _STARTS_PER_TURN * self._start_seconds if self.claim.attempt > 1 else 0
        if time.monotonic() - self._began < max(self._settings.turn_seconds, repeated_seconds):
            return False
        return self._leases.give_way(self.claim, len(self._devices), self._snapshot.depends_on_devices)

    def _save_snapshot(self, folder: Path) -> bool:
        """Whether the job has got further. Its files go first, so that the row never names one that is missing."""
        state, before = json.loads(text := (folder / SNAPSHOT).read_text(encoding="utf-8")), self._snapshot
        files = {name: each for name, each in before.files.items() if name in state["files"]} if before else {}
        for name in [Path(each).name for each in state["files"] if each not in files]:
            key = f"{snapshot_prefix(self.claim.job_id)}/{self.claim.attempt}-{name}"
            files[name] = self._backends.store.put_file(key, folder / name)
        self._snapshot = Snapshot(state["advances"], text, files)
        further = state["advances"] > (before.advances if before else 0)
        self._queue.save_snapshot(self.claim, self._snapshot, further)
        return further

    def _remove_unused_snapshot_files(self) -> None:
        """An earlier attempt may have been cut off between storing a file and naming it."""
        store, prefix = self._backends.store, snapshot_prefix(self.claim.job_id)
        used = {each.key for each in self._snapshot.files.values()} if self._snapshot else set()
        for key in set(store.keys(prefix)) - used:
            attempt = key.removeprefix(f"{prefix}/").partition("-")[0]
            if attempt.isdecimal() and int(attempt) < self.claim.attempt:  # This one may have been replaced by now.
                store.delete_object(key)

    def _store(self, folder: Path) -> None:
        backends, prefix = self._backends, self.claim.prefix
        with backends.orphans.writing(prefix):
            stored = {name: backends.store.put_file(f"{prefix}/{name}", folder / name) for name in artifacts_in(folder)}
            report = json.loads((folder / REPORT).read_text(encoding="utf-8"))
            best = gain(report).rstrip(",") if report["verdict"] != "unchanged" else None
            progress = self._progress.at_end(best, outcome_of(report))
            self._queue.finish(self.claim, headline(report), progress, report, stored)
