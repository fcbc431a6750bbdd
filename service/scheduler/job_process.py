"""A job's own process. It alone loads the user's model, and it knows neither the database nor the store.

Its working folder holds job.json, the input files and any snapshot. It reports to the scheduler in lines of JSON.
"""

import json
import os
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from evoprune.pruning.runtime.snapshots import Snapshots
from evoprune.pruning.spec.errors import EvopruneError, MemberLostError, SpecError, TransientError, describe
from evoprune.pruning.spec.files import InputLimits
from evoprune.pruning.spec.job import JobSpec
from evoprune.service.scheduler.sandbox import Sandbox, explained
from evoprune.workers.lifeline import collect_garbage_less_often, end_with_parent

JOB_FILE, ARTIFACTS_FOLDER, SNAPSHOT_FOLDER = "job.json", "artifacts", "snapshot"
_HEARTBEAT_SECONDS = 0.5


class _Channel:
    def __init__(self, file: TextIO) -> None:
        self._file, self._sent_at = file, 0.0

    def send(self, **message: Any) -> None:
        self._file.write(json.dumps(message) + "\n")
        self._sent_at = time.monotonic()

    def heartbeat(self) -> None:
        if time.monotonic() - self._sent_at > _HEARTBEAT_SECONDS:
            self.send()


def main() -> None:
    started, folder = time.time(), Path.cwd()
    job = json.loads((folder / JOB_FILE).read_text())
    collect_garbage_less_often()
    os.set_inheritable(int(sys.argv[1]), False)
    with os.fdopen(int(sys.argv[1]), "w", buffering=1) as file:
        channel = _Channel(file)
        try:
            if job["sandbox"]:
                Sandbox(**job["sandbox"]).enter()
            end_with_parent(patience_seconds=job["lease_seconds"])  # It starts a thread, and so comes second.
            _run(job, folder, channel, started)
        except Exception as error:
            ending = _ending(error)
            if ending == "raised":
                traceback.print_exc()
            message = str(error) if isinstance(error, EvopruneError) else f"The job raised {describe(error)}."
            field = error.first_field if isinstance(error, EvopruneError) else None
            message = message.replace(f"{folder.resolve()}/", "")
            if job["sandbox"]:
                message = explained(message)
            channel.send(failure={"error": message, "ending": ending, "field": field})
        else:
            channel.send(done=True)


def _ending(error: Exception) -> str:
    if isinstance(error, SpecError):
        return "bad-input"
    if isinstance(error, TransientError):
        return "passing"
    return "lost" if isinstance(error, MemberLostError) else "raised"


def read_spec(job: dict[str, Any]) -> JobSpec:
    """The defaults of the job's submission hold, but do not count as set.

    The fingerprint leaves unset fields out, so the job's snapshot stays its own after a release changes a default.
    """
    return JobSpec.model_construct(set(job["given_fields"]), **dict(JobSpec(**job["spec"])))


def _run(job: dict[str, Any], folder: Path, channel: _Channel, started: float) -> None:
    from evoprune.pruning.job.inputs import Inputs
    from evoprune.pruning.job.preview import preview_job
    from evoprune.workers.devices import grant
    from evoprune.workers.launch import launch

    inputs = Inputs(read_spec(job), limits=InputLimits(**job["limits"]))
    if job["is_check"]:
        workers = inputs.spec.workers and min(inputs.spec.workers, len(job["devices"]))
        channel.send(findings=preview_job(inputs, grant(job["devices"], workers, inputs.spec.population)))
        return
    artifacts = folder / ARTIFACTS_FOLDER
    artifacts.mkdir()
    in_process = job["devices"] == ["cpu"]  # A second process would only take time and memory.
    launch(
        inputs,
        job["devices"],
        artifacts,
        lambda event: channel.send(event=asdict(event)),
        started,
        in_process=in_process,
        snapshots=Snapshots(folder / SNAPSHOT_FOLDER, lambda: channel.send(snapshot=True)),
        heartbeat=channel.heartbeat,
    )
