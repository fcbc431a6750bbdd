"""`evoprune run`"""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from evoprune.pruning.export.artifacts import RESUME
from evoprune.pruning.runtime.events import Event
from evoprune.pruning.runtime.snapshots import Snapshots
from evoprune.pruning.spec.errors import JobError, SpecError
from evoprune.pruning.spec.job import JobSpec
from evoprune.service.cli.exits import UNCHANGED, plain_errors
from evoprune.service.cli.flags import checked_spec, with_spec_flags
from evoprune.service.cli.progress import show_progress
from evoprune.service.cli.summary import print_summary
from evoprune.service.cli.terminal import stdout_to_stderr
from evoprune.service.out_folder import claim_folder, copy_artifacts
from evoprune.workers.devices import devices_for, without_native_jit
from evoprune.workers.folders import scratch_folder

_RESUMABLE = " Run the same command again to go on from the last snapshot."


@with_spec_flags
def run(
    job_file: Annotated[str | None, typer.Argument(help="A YAML or JSON job spec. Flags override it.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the checkpoint and the report.")] = Path("result"),
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON in place of the table.")] = False,
    **flags: Any,
) -> None:
    """Prune a model on this machine, with no server. Run it again to resume."""
    started = time.time()
    with plain_errors(as_json):
        spec, _ = checked_spec(job_file, flags)
        with stdout_to_stderr():
            report = _run(spec, out.expanduser(), started)
        if as_json:
            print(json.dumps(report, indent=2))
        else:
            print_summary(report, out)
    if report["verdict"] == "unchanged":
        raise typer.Exit(UNCHANGED)


def _run(spec: JobSpec, out: Path, started: float) -> dict[str, Any]:
    with show_progress() as show, scratch_folder() as staging, without_native_jit():
        from evoprune.pruning.job.inputs import Inputs
        from evoprune.workers.launch import launch

        inputs = Inputs(spec, temporary=staging)
        claim_folder(out, inputs.fingerprints[0], aliases=inputs.fingerprints)
        fresh = not (out / RESUME).exists()
        (artifacts := staging / "artifacts").mkdir()
        try:
            devices = devices_for(spec, lambda problem: show(Event("check", "warning", problem)))
            report = launch(inputs, devices, artifacts, show, started, snapshots=Snapshots(out / RESUME)).report
            copy_artifacts(artifacts, out)
        except SpecError:
            if fresh:
                _forget(out)
            raise
        except JobError as error:
            if (out / RESUME).exists():
                raise JobError(f"{error}{_RESUMABLE}") from error
            raise
        _forget(out)
    return report


def _forget(out: Path) -> None:
    if (out / RESUME).exists():
        shutil.rmtree(out / RESUME)
        with suppress(OSError):  # It is removed only if nothing else is in it.
            out.rmdir()
