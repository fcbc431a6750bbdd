"""The commands."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from service.cli.check import check
from service.cli.exits import plain_errors
from service.cli.run import run
from service.cli.serving import keys, scheduler, serve

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(run)
app.command()(check)
app.command()(serve)
app.command()(scheduler)
app.add_typer(keys, name="keys")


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
def demo(
    out: Annotated[Path | None, typer.Option(help="Keep the pulled checkpoint in this folder.")] = None,
) -> None:
    """Train a small network on real digits, and prune it through a server of its own."""
    with plain_errors():
        from service.demo.tour import run_demo

        run_demo(out)
