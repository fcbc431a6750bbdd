"""`evoprune owners`"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evoprune.pruning.spec.errors import SpecError
from evoprune.service.cli.exits import plain_errors
from evoprune.service.cli.keeping import in_words
from evoprune.service.cli.serving import HOME, AsJson, Home
from evoprune.service.cli.terminal import harmless

if TYPE_CHECKING:
    from evoprune.service.storage.owners import Owners

owners = typer.Typer(
    name="owners",
    no_args_is_help=True,
    add_completion=False,
    help="Owners' use and limits. Give these commands the server's home or database.",
)
_DEFAULT = "default"


@contextmanager
def _owners_at(home: Path, as_json: bool) -> Iterator["Owners"]:
    with plain_errors(as_json):
        from evoprune.service.settings import Settings
        from evoprune.service.storage.backends import database_at
        from evoprune.service.storage.owners import Owners

        settings = Settings()
        with database_at(home.expanduser().absolute(), settings) as engine:
            yield Owners(engine, settings)


@owners.command("list")
def list_owners(home: Home = HOME, as_json: AsJson = False) -> None:
    """What each stores and holds."""
    with _owners_at(home, as_json) as stored:
        found = [stored.usage(name) for name in stored.names()]
        if as_json:
            print(json.dumps([each.model_dump(mode="json") for each in found], indent=2))
        else:
            print("\n".join(harmless(in_words(each)) for each in found) or "There are no owners yet.")


@owners.command("set")
def set_limits(
    owner: Annotated[str, typer.Argument(help="As `evoprune keys create` was given it.")],
    max_devices: Annotated[str | None, typer.Option(help="A number, or `default` for the server's setting.")] = None,
    max_stored_bytes: Annotated[str | None, typer.Option(help="A size such as 500GB, or `default`.")] = None,
    home: Home = HOME,
    as_json: AsJson = False,
) -> None:
    """Give one owner other limits than the server's. Jobs that are running go on, and nothing is deleted."""
    with _owners_at(home, as_json) as stored:
        given = {"max_devices": max_devices, "max_stored_bytes": max_stored_bytes}
        limits = {name: _limit(name, text) for name, text in given.items() if text is not None}
        if not limits:
            raise SpecError("Give --max-devices, --max-stored-bytes or both.")
        usage = stored.set_limits(owner, **limits)
        print(usage.model_dump_json(indent=2) if as_json else harmless(in_words(usage)))


def _limit(name: str, text: str) -> int | None:
    from pydantic import ByteSize, Field, TypeAdapter, ValidationError

    kinds: dict[str, tuple[Any, str]] = {
        "max_devices": (Annotated[int, Field(ge=1, le=10**6)], "a number from 1"),
        "max_stored_bytes": (Annotated[ByteSize, Field(lt=2**63)], "a size such as 500GB"),
    }
    kind, wanted = kinds[name]
    try:
        return None if text.lower() == _DEFAULT else int(TypeAdapter(kind).validate_python(text))
    except ValidationError:
        raise SpecError(f"--{name.replace('_', '-')}: give {wanted}, or {_DEFAULT}, not '{text}'.") from None
