"""`evoprune jobs`, `status`, `cancel`, `resume` and `pull`"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from evoprune.pruning.spec.errors import SpecError
from evoprune.service.cli.exits import BAD_INPUT, FAILED, UNCHANGED, plain_errors
from evoprune.service.cli.terminal import harmless

if TYPE_CHECKING:
    from evoprune.service.client.client import Client
    from evoprune.service.records import FileRecord, Job

Server = Annotated[str | None, typer.Option(help="The server's URL. Default: EVOPRUNE_SERVER, or port 8000 here.")]
ApiKey = Annotated[str | None, typer.Option(help="Default: EVOPRUNE_API_KEY, which other users cannot see.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show the job's progress until it has ended.")]
_TOKEN_HELP = "For a private or gated model: give the server your HF_TOKEN, or that of `hf auth login`, for this job."
SendToken = Annotated[bool, typer.Option("--send-hub-token", help=_TOKEN_HELP)]
JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]
Limit = Annotated[int, typer.Option(min=1, help="The most that are listed.")]
Listed = TypeVar("Listed", "Job", "FileRecord")


def say(message: str) -> None:
    print(harmless(message), file=sys.stderr)


@contextmanager
def connected(server: str | None, api_key: str | None, as_json: bool, send_token: bool = False) -> Iterator["Client"]:
    with plain_errors(as_json):
        from evoprune.service.client.client import Client
        from evoprune.service.hub import own_token

        hub_token = own_token() if send_token else None
        if send_token and not hub_token:
            raise SpecError("--send-hub-token: you have no Hugging Face token here. Set HF_TOKEN, or `hf auth login`.")
        with Client(server, api_key, hub_token=hub_token, log=say) as client:
            yield client


def jobs(
    status: Annotated[str | None, typer.Option(help="queued, running, succeeded, failed or cancelled.")] = None,
    search: Annotated[str, typer.Option(help="A part of the name or the id.")] = "",
    limit: Limit = 50,
    server: Server = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """List your jobs on a server, newest first."""
    with connected(server, api_key, as_json) as client:
        found = client.jobs(status and status.lower(), search, limit + 1)
        width = min(max((len(job.name) for job in found), default=1), 32)

        def line(job: "Job") -> str:
            return f"{job.id}  {job.status:9}  {one_line(job.name):{width}}  {one_line(_state(job))}"

        show_list(found, limit, as_json, line, if_none="There are no such jobs.")


def status(
    job_id: JobId, wait: Wait = False, server: Server = None, api_key: ApiKey = None, as_json: AsJson = False
) -> None:
    """Show how far a job has got, or its result."""
    with connected(server, api_key, as_json) as client:
        job = follow(client, job_id) if wait else client.status(job_id)
        show(job, as_json)
    if wait:
        end_like(job)


def cancel(job_id: JobId, server: Server = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Stop a job. One that has ended stays as it is."""
    with connected(server, api_key, as_json) as client:
        job = client.cancel(job_id)
        said = "is cancelled" if job.status == "cancelled" else f"had already {job.status}"
        print(job.model_dump_json(indent=2) if as_json else f"{job.id} {said}.")


def resume(
    job_id: JobId,
    wait: Wait = False,
    send_token: SendToken = False,
    server: Server = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Queue a failed job again. It goes on from its last snapshot."""
    with connected(server, api_key, as_json, send_token) as client:
        job = client.resume(job_id)
        if wait:
            job = follow(client, job_id)
        show(job, as_json)
    if wait:
        end_like(job)


def pull(
    job_id: JobId,
    out: Annotated[Path, typer.Option(help="The folder for the checkpoint and the reports.")] = Path("result"),
    wait: Wait = False,
    server: Server = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Download a job's files and check them. Run it again to resume."""
    with connected(server, api_key, as_json) as client:
        job = follow(client, job_id) if wait else client.status(job_id)
        client.pull(job, out)
        show(job, as_json, out)


def follow(client: "Client", job_id: str) -> "Job":
    from evoprune.service.cli.progress import as_event, show_progress

    if (job := client.status(job_id)).status == "queued":
        say(job.message)
    try:
        with show_progress(not job.ended) as progress:
            return client.wait(job, lambda event: progress(as_event(event)))
    except KeyboardInterrupt:
        say(f"The job goes on. Use `evoprune pull {job.id} --wait`, or `evoprune cancel {job.id}`.")
        raise


def show(job: "Job", as_json: bool, folder: Path | None = None) -> None:
    if as_json:
        print(job.model_dump_json(indent=2))
    elif job.report:
        from evoprune.service.cli.summary import print_summary

        print_summary(job.report, folder)
    else:
        print(harmless(f"{job.name} ({job.id}): {job.status}. {_state(job)}"))
        offer_to_resume(job)


def show_list(found: list[Listed], limit: int, as_json: bool, line: Callable[[Listed], str], if_none: str) -> None:
    """`found` has one more than the limit if there are more."""
    if as_json:
        page = {"data": [each.model_dump(mode="json") for each in found[:limit]], "has_more": len(found) > limit}
        print(json.dumps(page, indent=2))
        return
    for each in found[:limit]:
        print(harmless(line(each)))
    if not found or len(found) > limit:
        say("There are more: raise --limit." if found else if_none)


def offer_to_resume(job: "Job") -> None:
    if job.status == "failed" and job.has_snapshot:
        say(f"Its work so far is kept. To go on from there: evoprune resume {job.id}")


def end_like(job: "Job") -> None:
    """With the exit code that `run` would have."""
    if job.report is None:
        raise typer.Exit(BAD_INPUT if job.error_kind == "bad-input" else FAILED)
    if job.report["verdict"] == "unchanged":
        raise typer.Exit(UNCHANGED)


def _state(job: "Job") -> str:
    if job.status != "running":
        return job.message
    from evoprune.pruning.report.wording import duration

    left, best = job.progress.get("seconds_left"), job.progress.get("best")
    parts = f"{job.progress.get('done', 0):.0%}", left and f"about {duration(left)} left", best
    return f"[{job.phase or 'starting'}] {job.message} ({'; '.join(filter(None, parts))})"


def one_line(words: str) -> str:
    return " ".join(words.split())
