"""The commands."""

import logging
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from service.cli.check import check
from service.cli.exits import plain_errors
from service.cli.run import run
from service.cli.terminal import console, text

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(run)
app.command()(check)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("evoprune"))
        raise typer.Exit


@app.callback()
def evoprune(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Prune a PyTorch model as far as a loss that you accept allows, verified on data that the search never saw."""


@app.command()
def serve(
    home: Annotated[Path, typer.Option(envvar="EVOPRUNE_HOME", help="Where the database and the store lie.")] = Path(
        "~/.evoprune"
    ),
    host: Annotated[str, typer.Option(envvar="EVOPRUNE_HOST", help="A loopback address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="EVOPRUNE_PORT", min=0, max=65535, help="0 takes a free one.")] = 8000,
    allow_code: Annotated[
        bool,
        typer.Option(
            "--allow-code",
            envvar="EVOPRUNE_ALLOW_CODE",
            help="Accept FILE.py: and module: models. Whoever can submit a job can then run anything as you.",
        ),
    ] = False,
) -> None:
    """Serve the HTTP API and run the jobs that are submitted to it."""
    with plain_errors():
        from service.server import Server

        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("service").setLevel(logging.INFO)
        with Server(home.expanduser(), host, port, allow_code) as server:
            console(stderr=True).print(text(f"Serving on {server.url} with its data in {home}"), soft_wrap=True)
            server.wait()


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(help="Keep the pulled checkpoint in this folder.")] = None,
) -> None:
    """Train a small network on real digits, and prune it through a server of its own."""
    with plain_errors():
        from service.demo.tour import run_demo

        run_demo(out)
