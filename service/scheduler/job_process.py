"""A job's own process. It alone loads the user's model, and it knows neither the database nor the store.

Its working folder holds the order and the input files. It reports to the scheduler in lines of JSON.
"""

import json
import os
import shutil
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pruning.errors import EvopruneError, SpecError, describe
from pruning.spec.job import JobSpec
from workers.lifeline import end_with_parent

ORDER_FILE, ARTIFACTS_FOLDER = "order.json", "artifacts"


def main() -> None:
    started, folder = time.time(), Path.cwd()
    end_with_parent(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.set_inheritable(int(sys.argv[1]), False)
    with os.fdopen(int(sys.argv[1]), "w", buffering=1) as channel:

        def send(**message: Any) -> None:
            channel.write(json.dumps(message) + "\n")

        try:
            from pruning.job.inputs import Inputs
            from workers.launch import launch

            order = json.loads((folder / ORDER_FILE).read_text())
            (artifacts := folder / ARTIFACTS_FOLDER).mkdir()
            inputs = Inputs(JobSpec(**order["spec"]))
            launch(inputs, order["devices"], artifacts, lambda event: send(event=asdict(event)), started)
        except Exception as error:
            if not isinstance(error, SpecError):
                traceback.print_exc()
            message = str(error) if isinstance(error, EvopruneError) else f"The job raised {describe(error)}."
            kind = "bad-input" if isinstance(error, SpecError) else "failure"
            send(error=message.encode(errors="replace").decode(), kind=kind)
        else:
            send(done=True)
