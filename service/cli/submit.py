"""`evoprune submit`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from evoprune.pruning.export.artifacts import REPORT
from evoprune.pruning.spec.errors import EvopruneError, SpecError
from evoprune.service.cli.flags import given_values, with_spec_flags
from evoprune.service.cli.remote import (
    ApiKey,
    AsJson,
    SendToken,
    Server,
    connected,
    end_like,
    follow,
    offer_to_resume,
    say,
    show,
)
from evoprune.service.out_folder import check_writable


@with_spec_flags
def submit(
    job_file: Annotated[str | None, typer.Argument(help="A YAML or JSON job spec. Flags override it.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Show the job's progress, and pull its result.")] = False,
    out: Annotated[Path | None, typer.Option(help="Where to pull it; implies --wait. Default: result.")] = None,
    priority: Annotated[int | None, typer.Option(help="Of your own queued jobs, the highest goes first.")] = None,
    pinned: Annotated[bool | None, typer.Option("--pinned", help="The job and its files never expire.")] = None,
    webhook: Annotated[str | None, typer.Option(help="A URL that is told when the job ends.")] = None,
    send_token: SendToken = False,
    server: Server = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Upload a job's files to a server and queue it there. It prints the job's id."""
    folder = (out or Path("result")).expanduser()
    with connected(server, api_key, as_json, send_token) as client:
        if wait := wait or out is not None:
            check_writable(folder)
            if (folder / REPORT).exists():
                raise SpecError(f"out: '{folder}' already holds a job's files. Choose another folder, or remove them.")
        flags |= {"priority": priority, "pinned": pinned, "webhook": webhook}
        job = client.submit(**given_values(job_file, flags))
        say(f"Submitted {job.id}. Watch it at {client.server}/#/jobs/{job.id}")
        if not wait:
            print(job.model_dump_json(indent=2) if as_json else job.id)
            return
        job = follow(client, job.id)
        if job.report:
            try:
                client.pull(job, folder)
            except EvopruneError as error:
                raise type(error)(f"{error} The result is kept: evoprune pull {job.id} --out DIR.") from error
        else:
            say(f"Error: {job.error or 'The job was cancelled.'}")
            offer_to_resume(job)
        if job.report or as_json:
            show(job, as_json, folder)
    end_like(job)
