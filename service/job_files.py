"""Job files, and the files on this machine that a spec names."""

from pathlib import Path
from typing import Any

from evoprune.pruning.spec.coercion import field_name, read_document
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.files import existing_path
from evoprune.pruning.spec.job import FILE_FIELDS, JobSpec
from evoprune.pruning.spec.references import is_file_id, parse_model, unclear_model


def local_file(spec: JobSpec, field: str) -> Path:
    """The file or folder that the spec names under that key of its `files`."""
    text = spec.files()[field]
    if field == "model" and text == spec.model and not Path(text).expanduser().exists():
        raise unclear_model(text)
    return existing_path(text, field)


def read_job_file(text: str | Path) -> dict[str, Any]:
    """The fields of a YAML or JSON job file. Paths in it are relative to the file."""
    path, values = Path(text).expanduser(), read_document(text, "job file")
    if not isinstance(values, dict):
        raise SpecError(f"job file: '{text}' must map field names to values, as in `budget: accuracy:1pt`.")
    values = {field_name(key): value for key, value in values.items()}

    def beside(value: Any) -> Any:
        is_path = isinstance(value, str) and not is_file_id(value)
        return str(path.parent / Path(value).expanduser()) if is_path else value

    for field, value in values.items():
        names_files = field in FILE_FIELDS and not str(value).lstrip().startswith("{")  # `rates` may be a map.
        if names_files or (field == "model" and isinstance(value, str) and _is_path(value)):
            values[field] = [beside(each) for each in value] if isinstance(value, list) else beside(value)
    return values


def over_job_file(text: str | Path | None, given: dict[str, Any]) -> dict[str, Any]:
    """The job file's fields with those `given` on top.

    A given budget replaces the file's target, and the reverse. Rates replace its target and its trunk.
    """
    values = read_job_file(text) if text else {}
    for name, replaced in (("budget", "target"), ("target", "budget"), ("rates", "target")):
        value = given.get(name)  # It may be an array, which cannot be compared with a list.
        is_empty = isinstance(value, list | tuple) and not value
        if value is not None and not is_empty:
            values.pop(replaced, None)
    if "rates" in given:
        values.pop("trunk", None)
    return values | given


def has_goal(values: dict[str, Any]) -> bool:
    return any(map(values.get, ("budget", "target", "rates")))


def with_some_goal(values: dict[str, Any]) -> dict[str, Any]:
    """For a check, which needs none. It is a target that any model can be given."""
    return values if has_goal(values) else values | {"target": "50%"}


def _is_path(model: str) -> bool:
    try:
        return parse_model(model).is_path
    except SpecError:
        return False
