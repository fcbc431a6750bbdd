"""`evoprune demo`"""

from pathlib import Path
from typing import Annotated

import typer

from evoprune.service.cli.exits import plain_errors


def demo(
    out: Annotated[Path | None, typer.Option(help="Keep the pulled checkpoint in this folder.")] = None,
) -> None:
    """Train a small network on real digits, and prune it through a server of its own."""
    with plain_errors():
        from evoprune.service.demo.tour import run_demo

        run_demo(out)
