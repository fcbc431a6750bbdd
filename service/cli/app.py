"""The commands."""

import atexit
import gc
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from evoprune.pruning.spec.errors import suggest

# Each is imported only when it is asked for, so that the client's commands start quickly.
_COMMANDS = {
    "demo": "demo",
    "check": "check",
    "run": "run",
    "submit": "submit",
    **dict.fromkeys(("jobs", "status", "cancel", "resume", "pull"), "remote"),
    "compare": "compare",
    **dict.fromkeys(("priority", "pin", "unpin", "delete", "files", "usage", "webhook-secret"), "keeping"),
    **dict.fromkeys(("serve", "scheduler", "keys"), "serving"),
    "owners": "owners",
}


def _start_quickly() -> None:
    """For the client, whose time goes into imports and into collecting the garbage that they do not leave."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]  # httpx does without its own command line.


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _COMMANDS:
            ctx.fail(f"No such command '{cmd_name}'.{suggest(cmd_name, _COMMANDS)}")
        if _COMMANDS[cmd_name] in ("submit", "remote", "compare", "keeping"):
            _start_quickly()
        found = getattr(import_module(f"evoprune.service.cli.{_COMMANDS[cmd_name]}"), cmd_name.replace("-", "_"))
        if not isinstance(holder := found, typer.Typer):
            holder = typer.Typer(add_completion=False)
            holder.command(cmd_name)(found)
        return typer.main.get_command(holder)


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("evoprune"))
        raise typer.Exit


@app.callback()
def evoprune(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Prune a PyTorch model as far as a loss that you accept allows, verified on data that the search never saw."""
