"""One attempt at a job: lay out its files, run its process, and store what it leaves."""

import json
import logging
import os
import select
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pruning.errors import EvopruneError, JobError, SpecError, describe
from pruning.events import Event
from pruning.export.names import REPORT, artifacts_in
from pruning.spec.job import JobSpec
from pruning.spec.references import parse_model
from service.cli.summary import headline
from service.scheduler.job_process import ARTIFACTS_FOLDER, ORDER_FILE
from service.storage.files import Files
from service.storage.queue import Claim, ClaimLostError, Queue
from service.storage.store import Store
from service.submissions import CodeRefusedError, local_path, submitted_files
from workers.lifeline import describe_exit, start_child, stop_child

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25


class _StoppingError(Exception):
    pass


@dataclass(frozen=True)
class Runner:
    queue: Queue
    files: Files
    store: Store
    work: Path
    allow_code: bool
    stopping: threading.Event

    def run(self, claim: Claim, devices: list[str]) -> None:
        """Returns once the devices are free again. The job has then ended or is back in the queue."""
        log.info("%s: attempt %d on %s", claim.job_id, claim.attempt, ", ".join(devices))
        with suppress(ClaimLostError):
            try:
                with tempfile.TemporaryDirectory(dir=self.work, ignore_cleanup_errors=True) as folder:
                    self._lay_out(claim, devices, Path(folder))
                    self._execute(claim, Path(folder))
                    self._store(claim, Path(folder) / ARTIFACTS_FOLDER)
            except _StoppingError:
                self.queue.hand_back(claim)
            except EvopruneError as error:
                bad_input = isinstance(error, SpecError | CodeRefusedError)
                self.queue.fail(claim, str(error), "bad-input" if bad_input else "failure")
            except ClaimLostError:
                raise
            except Exception as error:
                log.exception("%s could not be run", claim.job_id)
                self.queue.fail(claim, f"The server could not run the job: {describe(error)}.", "failure")
        log.info("%s: attempt %d has ended", claim.job_id, claim.attempt)

    def _lay_out(self, claim: Claim, devices: list[str], folder: Path) -> None:
        spec, paths = JobSpec(**claim.spec), {}
        # Checked again, since the server may have been restarted without --allow-code.
        for field, file in submitted_files(spec, self.files, self.allow_code).items():
            paths[field] = local_path(file, code=field == "model" and parse_model(spec.model).is_code)
            (folder / paths[field]).parent.mkdir(exist_ok=True)
            self.files.copy(file, folder / paths[field])
        local = spec.with_files(paths).model_dump(mode="json", exclude_defaults=True)
        (folder / ORDER_FILE).write_text(json.dumps({"spec": local, "devices": devices}))

    def _execute(self, claim: Claim, folder: Path) -> None:
        reading, writing = os.pipe()
        with os.fdopen(reading, "rb", buffering=0), os.fdopen(writing, "wb") as theirs:
            options = {"pass_fds": [writing], "cwd": folder, "env": os.environ | {"TMPDIR": str(folder)}, "stdout": 2}
            process = start_child("service.scheduler.job_process", [str(writing)], **options)
            try:
                theirs.close()
                for message in self._messages(claim, reading, process):
                    if "done" in message:
                        return
                    if "error" in message:
                        raise (SpecError if message["kind"] == "bad-input" else JobError)(message["error"])
                    self.queue.record(claim, Event(**message["event"]))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            finally:
                stop_child(process)
        raise JobError(f"The job's process {describe_exit(process.returncode)}.")

    def _messages(self, claim: Claim, channel: int, process: "subprocess.Popen[bytes]") -> Iterator[dict[str, Any]]:
        """Until the process has ended. Raises once the job is cancelled or the server stops."""
        pending, poller = b"", select.poll()
        poller.register(channel, select.POLLIN)
        while not self.stopping.is_set():
            ended = process.poll() is not None
            if poller.poll(_POLL_SECONDS * 1000):
                if not (chunk := os.read(channel, 1 << 16)):
                    return
                *lines, pending = (pending + chunk).split(b"\n")
                yield from map(json.loads, lines)
            elif ended:
                return
            else:
                self.queue.check(claim)
        raise _StoppingError

    def _store(self, claim: Claim, folder: Path) -> None:
        prefix = f"jobs/{claim.job_id}/{claim.attempt}"
        try:
            stored = {name: self.store.put(f"{prefix}/{name}", folder / name) for name in artifacts_in(folder)}
            report = json.loads((folder / REPORT).read_text(encoding="utf-8"))
            self.queue.finish(claim, headline(report), report, stored)
        except Exception:
            self.store.delete(prefix)
            raise
