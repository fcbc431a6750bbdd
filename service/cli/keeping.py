"""Looking after what you have on a server: `evoprune priority`, `pin`, `delete`, `files`, `usage` and their like."""

from typing import TYPE_CHECKING, Annotated

import typer

from evoprune.pruning.report.wording import file_size
from evoprune.service.cli.remote import ApiKey, AsJson, JobId, Limit, Server, connected, one_line, show, show_list
from evoprune.service.cli.terminal import harmless

if TYPE_CHECKING:
    from evoprune.service.records import FileRecord, Usage

Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="Of jobs or files.")]


def priority(
    job_id: JobId,
    to: Annotated[int, typer.Option(help="-1000 to 1000. A job begins with 0.")],
    server: Server = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Move a job among your own queued jobs. The highest goes first."""
    with connected(server, api_key, as_json) as client:
        show(client.set_priority(job_id, to), as_json)


def pin(ids: Ids, server: Server = None, api_key: ApiKey = None) -> None:
    """Keep jobs or files from expiring. A pinned job keeps its input files too."""
    with connected(server, api_key, as_json=False) as client:
        for each in ids:
            client.pin(each)
            print(f"{each} is pinned.")


def unpin(ids: Ids, server: Server = None, api_key: ApiKey = None) -> None:
    """Let jobs or files expire again, a whole period from now."""
    with connected(server, api_key, as_json=False) as client:
        for each in ids:
            client.pin(each, pinned=False)
            print(f"{each} is not pinned.")


def delete(ids: Ids, server: Server = None, api_key: ApiKey = None) -> None:
    """Remove jobs that have ended, with their results, or uploaded files. It cannot be undone."""
    with connected(server, api_key, as_json=False) as client:
        for each in ids:
            client.delete(each)
            print(f"{each} is deleted.")


def files(limit: Limit = 50, server: Server = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """List your uploads on a server, newest first."""
    with connected(server, api_key, as_json) as client:
        show_list(client.files(limit + 1), limit, as_json, _file_line, if_none="There are no files.")


def _file_line(file: "FileRecord") -> str:
    name = one_line(file.name)
    if file.pinned:
        name += " (pinned)"
    elif file.expires_at:
        name += f" (expires {file.expires_at:%Y-%m-%d})"
    return f"{file.id}  {file_size(file.size_bytes):>10}  {name}"


def usage(server: Server = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Show the bytes and devices that you use on a server, and your limits."""
    with connected(server, api_key, as_json) as client:
        found = client.usage()
        print(found.model_dump_json(indent=2) if as_json else harmless(in_words(found)))
        if found.expire_days and not as_json:
            print(f"Jobs and files that are not pinned expire after {found.expire_days:g} days.")


def in_words(used: "Usage") -> str:
    most_bytes = "" if used.max_stored_bytes is None else f" of {file_size(used.max_stored_bytes)}"
    most_devices = "" if used.max_devices is None else f" of {used.max_devices}"
    devices = f"{used.devices}{most_devices} device{'s' * ((used.max_devices or used.devices) != 1)}"
    return f"{used.owner} stores {file_size(used.stored_bytes)}{most_bytes}, and holds {devices}."


def webhook_secret(
    renew: Annotated[bool, typer.Option("--renew", help="Replace it first.")] = False,
    server: Server = None,
    api_key: ApiKey = None,
) -> None:
    """Print the secret with which your jobs' webhooks are signed."""
    with connected(server, api_key, as_json=False) as client:
        print(client.webhook_secret(renew))
