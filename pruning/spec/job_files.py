"""Job files and rates files, in YAML or JSON."""

import json
import re
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from evoprune.pruning.spec.coercion import rates_in, trunk_in
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.files import existing_file, existing_path, text_lines
from evoprune.pruning.spec.job import FILE_FIELDS, JobSpec, field_name
from evoprune.pruning.spec.references import is_file_id, parse_model, unclear_model


def local_file(spec: JobSpec, field: str) -> Path:
    """The file or folder that the spec names under that key of its `files`."""
    text = spec.files()[field]
    if field == "model" and text == spec.model and not Path(text).expanduser().exists():
        raise unclear_model(text)
    return existing_path(text, field)


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a repeated key, parsers would silently keep the last: a second `budget:` would drop the first."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"'{name}' is given twice; give it once, with a list for several values")
    return dict(pairs)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        _each_once([(field_name(k.value) if node.start_mark.column == 0 else str(k.value), v) for k, v in node.value])
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-5 for text, which would reach a model's callable as such.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def read_document(text: str | Path, field: str) -> Any:
    """What a YAML or JSON file holds. It is UTF-8: a job file cannot be read by a setting that stands in it."""
    content = "".join(text_lines(existing_file(text, field), f"{field} '{text}'", encoding=None))
    try:
        return _parse(content)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        hint = " Quote a value that starts with *." if "alias" in reason else ""
        raise SpecError(f"{field}: '{text}' does not read as YAML or JSON: {reason}.{hint}") from None


def read_rates(text: str | Path) -> tuple[dict[str, float], dict[str, float] | None]:
    """The rates in a file, and those of their parent checkpoint if it has them."""
    document = read_document(text, "rates")
    try:
        return rates_in(document), trunk_in(document)
    except SpecError as error:
        raise SpecError(f"rates: '{text}' {error}") from None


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
        if given.get(name) not in (None, [], ()):
            values.pop(replaced, None)
    if "rates" in given:
        values.pop("trunk", None)
    return values | given


def _is_path(model: str) -> bool:
    try:
        return parse_model(model).is_path
    except SpecError:
        return False


def _parse(content: str) -> Any:
    try:
        return json.loads(content, object_pairs_hook=_each_once)  # YAML would not join the halves of an escaped emoji.
    except json.JSONDecodeError:
        return yaml.load(content.expandtabs(4).replace("\N{NO-BREAK SPACE}", " "), _Loader)
