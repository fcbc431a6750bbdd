"""The errors that users see."""

import difflib
import importlib
import traceback
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class EvopruneError(Exception):
    """Base of every error that evoprune raises on purpose.

    `field` is the spec's field that it is about, if any, and `detail` the message without that field's name.
    """

    def __init__(self, detail: str = "", *, field: str | None = None) -> None:
        super().__init__(f"{field}: {detail}" if field else detail)
        self.detail, self.field = detail, field
        self.parts: list[EvopruneError] = []  # where it is about several fields

    @property
    def by_field(self) -> list[dict[str, str]]:
        """As the API gives them. One of two parallel files, such as `data.source`, counts as its field."""
        about_fields = (each for each in self.parts or [self] if each.field)
        return [{"field": str(each.field).partition(".")[0], "detail": each.detail} for each in about_fields]

    @property
    def first_field(self) -> str | None:
        return next((each["field"] for each in self.by_field), None)


class SpecError(EvopruneError, ValueError):
    """Bad input. The message names the cause and the way out."""

    @classmethod
    def of(cls, parts: Sequence["SpecError"]) -> "SpecError":
        error = cls(" ".join(map(str, parts)))
        error.parts = list(parts)
        return error


class JobError(EvopruneError, RuntimeError):
    """The input looked right, but the job could not finish."""


class TransientError(JobError):
    """Something that the job needs is out of reach for now, such as the model hub. The same job may work later."""


class MemberLostError(JobError):
    """A worker process died without reporting an error, so the job is worth another attempt."""


@contextmanager
def about(field: str | None, instead_of: Collection[str] = ()) -> Iterator[None]:
    """Bad input in here is that field's, unless it names one beyond `instead_of`. Its message stays as it is."""
    try:
        yield
    except SpecError as error:
        if error.field is None or error.field in instead_of:
            error.field = field
        raise


def describe(error: BaseException) -> str:
    """The error on one line, with the innermost line of the user's own code that it passed through."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}".removesuffix(": ").rstrip(".")
    ours = [Path(__file__).parents[2] / package for package in ("pruning", "workers", "service")]
    not_users = [*ours, Path(traceback.__file__).parent]  # and the standard library
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_absolute() and "site-packages" not in path.parts and not any(map(path.is_relative_to, not_users)):
            return f"{text} ({path.name}, line {frame.lineno})"
    return text


def is_out_of_memory(error: BaseException) -> bool:
    """On a device or on the host. CUDA's own libraries and torch's CPU allocator raise plain RuntimeErrors for it."""
    signs = "out of memory", "_ALLOC_FAILED", "can't allocate memory"
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def suggest(word: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' if a known word is close, else nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def listing(names: Sequence[str], limit: int = 6) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def require(module: str, extra: str, purpose: str) -> Any:
    """Import a package that only some jobs need, or say how to install it."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise SpecError(
            f"{purpose} needs {module.partition('.')[0]}, which does not import ({describe(error)}). "
            f"Install it from evoprune's folder with: pip install '.[{extra}]'"
        ) from error
