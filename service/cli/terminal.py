"""Writing to a terminal. Users' text is never read as markup or control codes."""

import re

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def text(value: str, style: str = "") -> Text:
    return Text(_CONTROL.sub("?", value), style)
