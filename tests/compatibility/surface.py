"""What users' programs can name, as one line for each thing, so that two versions compare as sets."""

import inspect
import re
from importlib import import_module

import typer

import evoprune


def python_names():
    for name in evoprune.__all__:
        yield f"evoprune.{name}"
        found = getattr(evoprune, name)
        if inspect.isclass(found) and issubclass(found, Exception):
            yield from (f"{name} is an {base.__name__}" for base in found.__mro__[1:-2])
    yield from _signature("prune", evoprune.prune)
    yield from _signature("Client", evoprune.Client)
    for owner in (evoprune.Client, evoprune.Result):
        for name, method in inspect.getmembers(owner, inspect.isfunction):
            if not name.startswith("_") or name in ("__enter__", "__exit__"):
                yield from _signature(f"{owner.__name__}.{name}", method)
    yield from (f"Job.{name}" for name in evoprune.Job.model_fields)
    for name, field in evoprune.JobSpec.model_fields.items():
        yield f"JobSpec.{name}"
        if not field.is_required():
            yield f"JobSpec.{name} defaults to {field.default!r}"


def _signature(name, function):
    required = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes any {each.kind.description} argument"
            continue
        if each.kind != each.KEYWORD_ONLY:
            yield f"{name} takes {each.name} as argument {place}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{name} takes {each.name} by keyword"
        if each.default is each.empty:
            required.append(each.name)
        elif not callable(each.default):
            yield f"{name} has {each.name}={each.default!r}"
    yield f"{name} requires ({', '.join(required)})"


def commands(package="evoprune.service"):
    yield from _command("evoprune", typer.main.get_command(import_module(f"{package}.cli.app").app))


def _command(name, command):
    yield name
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield from (f"{name} takes argument {place}" for place in range(len(arguments)))
    yield f"{name} requires {sum(each.required for each in command.params)} values"
    for each in command.params:
        if each not in arguments:
            for flag in (*each.opts, *each.secondary_opts):
                yield f"{name} {flag}" if each.is_flag else f"{name} {flag} VALUE"
            if each.multiple:
                yield f"{name} {each.opts[0]} repeats"
            if each.envvar:
                yield f"{name} reads {each.envvar}"
    if hasattr(command, "list_commands"):
        context = typer.Context(command)
        for child in command.list_commands(context):
            yield from _command(f"{name} {child}", command.get_command(context, child))


def settings(package="evoprune.service"):
    kind = import_module(f"{package}.settings").Settings
    return [f"{kind.model_config['env_prefix']}{name.upper()}" for name in kind.model_fields]


def routes(openapi):
    """Each route with its parameters, and the fields of what it answers."""
    for path, methods in openapi["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {re.sub('{[^}]*}', '{}', path)}"
            for each in operation.get("parameters", []):
                if each["in"] != "path":
                    yield f"{route} takes {each['name'].lower()} in the {each['in']}"
            for status, response in operation["responses"].items():
                if status.startswith("2"):
                    yield f"{route} answers {status}"
                    schema = response.get("content", {}).get("application/json", {}).get("schema", {})
                    if not path.endswith("/summary"):  # It is for people, and documented as free to change.
                        yield from (f"{route} gives {field}" for field in _fields(schema, openapi))


def _fields(schema, openapi):
    if "$ref" in schema:
        schema = openapi["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    if "items" in schema:
        yield from _fields(schema["items"], openapi)
    for name, inner in schema.get("properties", {}).items():
        yield name
        yield from (f"{name}.{field}" for field in _fields(inner, openapi))
