"""Looking after what you have on a server: `evoprune priority`, `pin`, `delete`, `files`, `usage` and their like."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from evoprune.pruning.report.wording import file_size
from evoprune.service.cli.remote import ApiKey, AsJson, JobId, Server, connected, say, show
from evoprune.service.cli.terminal import harmless

if TYPE_CHECKING:
    from evoprune.service.records import Usage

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


def files(
    limit: Annotated[int, typer.Option(min=1, help="The most that are listed.")] = 50,
    server: Server = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """List your uploads on a server, newest first."""
    with connected(server, api_key, as_json) as client:
        found = client.files(limit + 1)
        if as_json:
            page = {"data": [each.model_dump(mode="json") for each in found[:limit]], "has_more": len(found) > limit}
            print(json.dumps(page, indent=2))
            return
        for each in found[:limit]:
            name = " ".join(each.name.split())
            if each.pinned:
                name += " (pinned)"
            elif each.expires_at:
                name += f" (expires {each.expires_at:%Y-%m-%d})"
            print(harmless(f"{each.id}  {file_size(each.size_bytes):>10}  {name}"))
        if not found or len(found) > limit:
            say("There are more: raise --limit." if found else "There are no files.")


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
