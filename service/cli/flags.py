"""One flag for each field of the job spec."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from evoprune.pruning.spec.job import PAIRED_FIELDS, JobSpec
from evoprune.service.job_files import has_goal, local_file, over_job_file, with_some_goal
from evoprune.service.submission import SERVER_FIELDS

Command = TypeVar("Command", bound=Callable[..., None])
_REPEATED = (
    "budget",
    "structure",
    "include",
    "exclude",
    "bounds",
    "text_column",
    "input_columns",
    "classes",
    "image_size",
    "mean",
    "std",
    "export",
    *PAIRED_FIELDS,
)


def with_spec_flags(command: Command) -> Command:
    """Show the command's `**flags` to Typer as the spec's fields. Values stay text: the spec checks them."""
    signature = inspect.signature(command)
    parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    for name, field in JobSpec.model_fields.items():
        option = typer.Option(f"--{name.replace('_', '-')}", help=field.description, rich_help_panel="Job spec")
        kind: Any = list[str] | None if name in _REPEATED else bool | None if field.annotation is bool else str | None
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])
        )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def given_values(job_file: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    return over_job_file(job_file, {name: value for name, value in flags.items() if value not in (None, [])})


def checked_spec(job_file: str | None, flags: dict[str, Any], needs_goal: bool = True) -> tuple[JobSpec, bool]:
    """The spec, once its files are known to exist, and whether it has a budget, a target or rates."""
    # A job file that is meant for `submit` may have fields that mean nothing without a server.
    values = {name: value for name, value in given_values(job_file, flags).items() if name not in SERVER_FIELDS}
    spec = JobSpec(**values if needs_goal else with_some_goal(values))
    for field in spec.files():
        local_file(spec, field)
    return spec, has_goal(values)
