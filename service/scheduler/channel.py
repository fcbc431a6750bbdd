"""What a job says to its scheduler, in lines of JSON. Users' code can write there too, so nothing is taken on trust."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from evoprune.pruning.runtime.events import Event, plain
from evoprune.pruning.spec.errors import EvopruneError

LARGEST_INTEGER = 2**31 - 1  # in a column of the database
_LONGEST_LINE_BYTES = 4 << 20
_MOST_BYTES = 1 << 30  # The longest search that a spec allows, of a million generations, takes about half of it.
_LONGEST_ERROR = 10_000


class MalformedError(EvopruneError):
    """The job said or left what evoprune's own code never would, so another attempt is pointless."""

    def __init__(self, what: str, fault: str) -> None:
        super().__init__(
            f"The job's {what} cannot be used: {fault}. Make sure that the model's code leaves evoprune's files and "
            "descriptors alone, and submit it again."
        )


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Around code that takes the job's data to have the right shape."""
    try:
        yield
    except EvopruneError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise MalformedError(what, f"it is malformed ({type(error).__name__})") from error


class Failure(BaseModel):
    error: str
    ending: Literal["bad-input", "passing", "lost", "raised"]
    field: str | None = Field(pattern=r"^[\w-]{1,64}$")

    @field_validator("error")
    @classmethod
    def _shortened(cls, error: str) -> str:
        return error[:_LONGEST_ERROR]


class Message(BaseModel):
    """One with nothing set only shows that the job moves."""

    model_config = ConfigDict(extra="forbid")

    event: Event | None = None
    findings: dict[str, Any] | None = None  # of a check
    snapshot: bool = False  # A new one is in the job's folder.
    failure: Failure | None = None
    done: bool = False

    @field_validator("event")
    @classmethod
    def _storable(cls, event: Event | None) -> Event | None:
        if event and not 0 <= (event.generation or 0) <= LARGEST_INTEGER:
            raise ValueError("no such generation")
        return event


class Lines:
    """Cuts what arrives into lines, and holds the job to a bounded amount."""

    def __init__(self) -> None:
        self._pending, self._total_bytes = b"", 0

    def feed(self, chunk: bytes) -> list[bytes]:
        self._total_bytes += len(chunk)
        *lines, self._pending = (self._pending + chunk).split(b"\n")
        if len(self._pending) > _LONGEST_LINE_BYTES:
            raise MalformedError("message", f"it has over {_LONGEST_LINE_BYTES:,} bytes")
        if self._total_bytes > _MOST_BYTES:
            raise MalformedError("messages", f"they have over {_MOST_BYTES:,} bytes in all")
        return lines


def parse_message(line: str) -> Message:
    with reading("message"):
        return Message.model_validate(plain(json.loads(line)))
