"""A job's own process. It alone loads the user's model, and it knows neither the database nor the store.

Its working folder holds the order, the input files and any snapshot. It reports to the scheduler in lines of JSON.
"""

import json
import os
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, TextIO

from evoprune.pruning.runtime.snapshots import Snapshots
from evoprune.pruning.spec.errors import EvopruneError, MemberLostError, SpecError, describe
from evoprune.pruning.spec.files import InputLimits
from evoprune.pruning.spec.job import JobSpec
from evoprune.workers.lifeline import end_with_parent

ORDER_FILE, ARTIFACTS_FOLDER, SNAPSHOT_FOLDER = "order.json", "artifacts", "snapshot"
Ending = Literal["bad-input", "raised", "lost"]
_PULSE_SECONDS = 0.5


class _Channel:
    def __init__(self, file: TextIO) -> None:
        self._file, self._sent_at = file, 0.0

    def send(self, **message: Any) -> None:
        self._file.write(json.dumps(message) + "\n")
        self._sent_at = time.monotonic()

    def pulse(self) -> None:
        if time.monotonic() - self._sent_at > _PULSE_SECONDS:
            self.send(pulse=True)


def main() -> None:
    started, folder = time.time(), Path.cwd()
    order = json.loads((folder / ORDER_FILE).read_text())
    end_with_parent(patience_seconds=order["lease_seconds"])
    os.set_inheritable(int(sys.argv[1]), False)
    with os.fdopen(int(sys.argv[1]), "w", buffering=1) as file:
        channel = _Channel(file)
        try:
            _run(order, folder, channel, started)
        except Exception as error:
            ending: Ending = "bad-input" if isinstance(error, SpecError) else "raised"
            if isinstance(error, MemberLostError):
                ending = "lost"
            elif ending == "raised":
                traceback.print_exc()
            message = str(error) if isinstance(error, EvopruneError) else f"The job raised {describe(error)}."
            channel.send(error=message.replace(f"{folder.resolve()}/", ""), ending=ending)
        else:
            channel.send(done=True)


def _run(order: dict[str, Any], folder: Path, channel: _Channel, started: float) -> None:
    from evoprune.pruning.job.inputs import Inputs
    from evoprune.workers.launch import launch

    (artifacts := folder / ARTIFACTS_FOLDER).mkdir()
    launch(
        Inputs(JobSpec(**order["spec"]), limits=InputLimits(**order["limits"])),
        order["devices"],
        artifacts,
        lambda event: channel.send(event=asdict(event)),
        started,
        in_process=order["devices"] == ["cpu"],  # A second process would only take time and memory.
        snapshots=Snapshots(folder / SNAPSHOT_FOLDER, lambda: channel.send(snapshot=True)),
        heartbeat=channel.pulse,
    )
