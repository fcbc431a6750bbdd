"""`evoprune serve`, `evoprune scheduler` and `evoprune keys`"""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Column, Table

from evoprune.service.cli.exits import plain_errors
from evoprune.service.cli.terminal import console, text

if TYPE_CHECKING:
    from evoprune.service.storage.keys import Keys

log = logging.getLogger(__name__)
keys = typer.Typer(
    name="keys",
    no_args_is_help=True,
    add_completion=False,
    help="API keys. Give these commands the server's home or database.",
)
HOME = Path("~/.evoprune")
_HOME_HELP = "For work in progress, and for the database and the store unless their URLs are set."
_CODE_HELP = "Accept FILE.py: and module: models. Their code runs in a sandbox, where the machine has one."
Home = Annotated[Path, typer.Option(envvar="EVOPRUNE_HOME", help=_HOME_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def serve(
    home: Home = HOME,
    host: Annotated[str, typer.Option(envvar="EVOPRUNE_HOST", help="Beyond loopback, a key must exist.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="EVOPRUNE_PORT", min=0, max=65535, help="0 takes a free one.")] = 8000,
    allow_code: Annotated[bool, typer.Option("--allow-code", envvar="EVOPRUNE_ALLOW_CODE", help=_CODE_HELP)] = False,
    scheduler: Annotated[bool, typer.Option(envvar="EVOPRUNE_SCHEDULER", help="Run jobs here too.")] = True,
) -> None:
    """Serve the dashboard and the HTTP API, and run the jobs that are submitted."""
    with plain_errors():
        from evoprune.service.logs import start_logging
        from evoprune.service.server import Server
        from evoprune.service.settings import Settings

        start_logging((settings := Settings()).log_format)
        with Server(home.expanduser(), host, port, allow_code, settings, scheduler) as server:
            log.info("Serving on %s with its home in %s", server.url, home)
            server.wait()


def scheduler(
    home: Home = HOME,
    allow_code: Annotated[
        bool, typer.Option(envvar="EVOPRUNE_ALLOW_CODE", help="Run the code that a server with --allow-code took.")
    ] = False,
) -> None:
    """Run jobs from the same database and store as a server, on this machine's devices."""
    with plain_errors():
        from evoprune.service.logs import start_logging
        from evoprune.service.scheduler.loop import Scheduler
        from evoprune.service.settings import Settings
        from evoprune.service.storage.backends import backends_at

        start_logging((settings := Settings()).log_format)
        with backends_at(home.expanduser(), settings) as backends, Scheduler(backends, allow_code) as running:
            log.info("Scheduling on %s", ", ".join(running.devices.values()), extra={"scheduler": running.id})
            with suppress(KeyboardInterrupt):
                while True:
                    time.sleep(0.2)  # Another thread may get the signal, and only this one handles it.


@contextmanager
def _keys_at(home: Path, as_json: bool) -> Iterator["Keys"]:
    with plain_errors(as_json):
        from evoprune.service.settings import Settings
        from evoprune.service.storage.backends import database_at
        from evoprune.service.storage.keys import Keys

        with database_at(home.expanduser().absolute(), Settings()) as engine:
            yield Keys(engine)


@keys.command()
def create(
    owner: Annotated[str, typer.Argument(help="Whose jobs and files it opens. `local` has those made without a key.")],
    home: Home = HOME,
    as_json: AsJson = False,
) -> None:
    """Print a new key. From the first one on, the server needs a key for every request."""
    with _keys_at(home, as_json) as stored:
        record, secret = stored.create(owner)
        print(json.dumps(record.model_dump(mode="json") | {"key": secret}) if as_json else secret)
        console(stderr=True).print(text(f"That is {record.id}, for {record.owner}. It cannot be shown again."))


@keys.command("list")
def list_keys(home: Home = HOME, as_json: AsJson = False) -> None:
    """Their ids and owners. The keys themselves are not stored."""
    with _keys_at(home, as_json) as stored:
        if as_json:
            print(json.dumps([each.model_dump(mode="json") for each in stored.all()], indent=2))
            return
        table = Table(
            Column("id", no_wrap=True), Column("owner", overflow="fold"), "made", "revoked", box=box.SIMPLE_HEAD
        )
        for each in stored.all():
            days = (f"{day:%Y-%m-%d}" if day else "" for day in (each.created_at, each.revoked_at))
            table.add_row(each.id, text(each.owner), *days)
        console().print(table)


@keys.command()
def revoke(
    key: Annotated[str, typer.Argument(help="Its id, or the key itself.")], home: Home = HOME, as_json: AsJson = False
) -> None:
    """No further request is taken with it. Its owner's jobs and files stay."""
    with _keys_at(home, as_json) as stored:
        record = stored.revoke(key)
        print(record.model_dump_json() if as_json else f"{record.id} is revoked.")
