"""Writing to a terminal. Users' text is never read as markup or control codes."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Most of the client's commands do without them, and start sooner.
    from rich.console import Console
    from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def text(value: str, style: str = "") -> "Text":
    from rich.text import Text

    return Text(harmless(value), style)


def harmless(value: str) -> str:
    return _CONTROL.sub("?", value)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Whatever the model's own code prints must not end up in the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
