"""One flag for each field of the job spec."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from pruning.spec.files import read_job_file
from pruning.spec.job import PAIRED_FIELDS, JobSpec

Command = TypeVar("Command", bound=Callable[..., None])
_REPEATED = ("budget", "include", "exclude", "bounds", *PAIRED_FIELDS)


def with_spec_flags(command: Command) -> Command:
    """Show the command's `**flags` to Typer as the spec's fields. Values stay text: the spec checks them."""
    signature = inspect.signature(command)
    parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    for name, field in JobSpec.model_fields.items():
        option = typer.Option(f"--{name.replace('_', '-')}", help=field.description, rich_help_panel="Job spec")
        kind: Any = list[str] | None if name in _REPEATED else str | None
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])
        )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def spec_from(job_file: str | None, flags: dict[str, Any]) -> JobSpec:
    """The job file with the flags on top. A budget given as a flag replaces the file's target, and the reverse."""
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    values = read_job_file(job_file) if job_file else {}
    if given.keys() & {"budget", "target"}:
        values = {name: value for name, value in values.items() if name not in ("budget", "target")}
    return JobSpec(**values | given)
