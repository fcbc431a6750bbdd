"""Moving an attempt's inputs and snapshots between the store and its folder."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from evoprune.pruning.runtime.snapshots import SNAPSHOT
from evoprune.pruning.spec.errors import JobError
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.references import parse_model
from evoprune.service.admission import local_path, submitted_files
from evoprune.service.scheduler.job_process import SNAPSHOT_FOLDER
from evoprune.service.scheduler.outputs import Outputs
from evoprune.service.storage.backends import Backends
from evoprune.service.storage.files import file_key
from evoprune.service.storage.queue import Claim, Queue
from evoprune.service.storage.snapshots import Snapshot, snapshot_prefix
from evoprune.service.storage.store import Stored, store_errors


class Transfers:
    def __init__(
        self, claim: Claim, backends: Backends, folder: Path, outputs: Outputs, check_interrupted: Callable[[], None]
    ) -> None:
        self._claim, self._backends, self._folder, self._outputs = claim, backends, folder, outputs
        self._store, self._queue = backends.store, Queue(backends.engine, backends.settings)
        self._check_interrupted = check_interrupted
        self.snapshot: Snapshot | None = None  # the latest in the store

    def fetch_inputs(self, spec: JobSpec) -> JobSpec:
        """Gives the spec with their paths in place of their ids."""
        paths = {}
        for field, file in submitted_files(spec, self._backends.files(self._claim.owner), allow_code=True).items():
            paths[field] = local_path(file, code=field == "model" and parse_model(spec.model).is_code)
            if not self._fetch(Stored(file_key(file.id), file.size_bytes, file.sha256), self._folder / paths[field]):
                raise JobError(
                    f"the store's copy of '{file.name}' does not match the SHA-256 of its upload. Restore it "
                    f"and resume the job, or DELETE /v1/files/{file.id} and submit the job again.",
                    field=field,
                )
        return spec.with_files(paths)

    def fetch_snapshot(self) -> None:
        self.snapshot = snapshot = self._queue.snapshot(self._claim)
        if snapshot:
            (folder := self._folder / SNAPSHOT_FOLDER).mkdir()
            (folder / SNAPSHOT).write_text(snapshot.state, encoding="utf-8")
            for name, stored in snapshot.files.items():
                if not self._fetch(stored, folder / name):
                    raise JobError(
                        f"The snapshot's file {stored.key} does not match its SHA-256. Restore it and resume the job, "
                        "or submit the job again."
                    )
            self._outputs.count_stored_snapshot([each.size_bytes for each in snapshot.files.values()])
        if self._claim.attempt > 1:
            self._remove_unused_snapshot_files()

    def save_snapshot(self) -> bool:
        """Whether the job has got further. Its files go first, so that the row never names one that is missing."""
        (state, text), before = self._outputs.snapshot_state(), self.snapshot
        files = {name: each for name, each in before.files.items() if name in state.files} if before else {}
        for name in state.files:
            if name not in files:
                key = f"{snapshot_prefix(self._claim.job_id)}/{self._claim.attempt}-{name}"
                with self._outputs.snapshot_file(name) as copy:
                    files[name] = self._store.put_file(key, copy)
        self.snapshot = Snapshot(state.advances, text, files)
        further = state.advances > (before.advances if before else 0)
        self._queue.save_snapshot(self._claim, self.snapshot, further)
        return further

    def _fetch(self, stored: Stored, path: Path) -> bool:
        """Whether what came is what was stored."""
        path.parent.mkdir(exist_ok=True)
        digest = hashlib.sha256()
        with store_errors(), path.open("wb") as file:
            for chunk in self._store.read(stored.key, 0, stored.size_bytes):
                self._check_interrupted()
                file.write(chunk)
                digest.update(chunk)
        return digest.hexdigest() == stored.sha256

    def _remove_unused_snapshot_files(self) -> None:
        """An earlier attempt may have been cut off between storing a file and naming it."""
        prefix = snapshot_prefix(self._claim.job_id)
        used = {each.key for each in self.snapshot.files.values()} if self.snapshot else set()
        for key in set(self._store.keys(prefix)) - used:
            attempt = key.removeprefix(f"{prefix}/").partition("-")[0]
            if attempt.isdecimal() and int(attempt) < self._claim.attempt:  # This one may have been replaced by now.
                self._store.delete_object(key)
