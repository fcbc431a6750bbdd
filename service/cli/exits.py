"""How commands end: 0 done, 1 failed, 2 bad input, 3 nothing could be pruned within budget."""

import json
import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from evoprune.pruning.spec.errors import EvopruneError, SpecError, describe
from evoprune.service.cli.terminal import console, text

FAILED, BAD_INPUT, UNCHANGED, INTERRUPTED = 1, 2, 3, 130


@contextmanager
def plain_errors(as_json: bool = False) -> Iterator[None]:
    """Turn any error into one message and an exit code. EVOPRUNE_DEBUG=1 adds the traceback."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, BrokenPipeError):  # As with `| head`. Typer ends quietly on it.
            raise
        if os.environ.get("EVOPRUNE_DEBUG"):
            traceback.print_exc()
        if isinstance(error, KeyboardInterrupt):
            code, message = INTERRUPTED, "Interrupted."
        elif isinstance(error, EvopruneError):
            code, message = BAD_INPUT if isinstance(error, SpecError) else FAILED, str(error)
        else:
            code, message = FAILED, f"{describe(error)}. Set EVOPRUNE_DEBUG=1 to see where."
        console(stderr=True).print(text("Error: ", "bold red") + text(message), soft_wrap=True)
        if as_json:
            print(json.dumps({"error": message, "exit_code": code}))
        raise typer.Exit(code) from None
    finally:
        signal.signal(signal.SIGTERM, before)
