"""`evoprune run`"""

import json
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from pruning.export.folder import claim_folder, copy_artifacts
from pruning.spec.job import JobSpec
from service.cli.exits import UNCHANGED, plain_errors
from service.cli.flags import checked_spec, with_spec_flags
from service.cli.progress import show_progress
from service.cli.summary import print_summary
from service.cli.terminal import console, stdout_to_stderr, text


@with_spec_flags
def run(
    job_file: Annotated[str | None, typer.Argument(help="A YAML or JSON job spec. Flags override it.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the checkpoint and the report.")] = Path("result"),
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON in place of the table.")] = False,
    **flags: Any,
) -> None:
    """Prune a model on this machine, with no server."""
    started = time.time()
    with plain_errors(as_json):
        spec, _ = checked_spec(job_file, flags)
        with stdout_to_stderr():
            report = _run(spec, out.expanduser(), started)
        if as_json:
            print(json.dumps(report, indent=2))
        else:
            print_summary(report)
            console().print(text(f"The checkpoint, load.py and report.json are in {out}"), soft_wrap=True)
    if report["verdict"] == "unchanged":
        raise typer.Exit(UNCHANGED)


def _run(spec: JobSpec, out: Path, started: float) -> dict[str, Any]:
    with show_progress() as show, tempfile.TemporaryDirectory(prefix="evoprune-result-") as staging:
        from pruning.job.inputs import Inputs
        from workers.devices import grant, local_devices
        from workers.launch import launch

        inputs = Inputs(spec)
        claim_folder(out, inputs.fingerprint)
        devices = grant(local_devices(), spec.workers, spec.population)
        report = launch(inputs, devices, Path(staging), show, started).report
        copy_artifacts(Path(staging), out)
    return report
