"""Job files, and the check that a named file is there."""

from pathlib import Path
from typing import Any

import yaml

from pruning.errors import SpecError
from pruning.spec.job import FILE_FIELDS


def existing_file(text: str | Path, field: str) -> Path:
    path = Path(text).expanduser()
    try:
        with path.open("rb") as file:
            empty = not file.read(1)
    except FileNotFoundError:
        raise SpecError(f"{field}: the file '{text}' does not exist. Check the path.") from None
    except OSError as error:
        raise SpecError(f"{field}: '{text}' cannot be read ({error.strerror}). Give a readable file.") from None
    if empty:
        raise SpecError(f"{field}: the file '{text}' is empty. Write or copy it again.")
    return path


def read_job_file(text: str | Path) -> dict[str, Any]:
    """The fields of a YAML or JSON job file. Paths in it are relative to the file."""
    path = existing_file(text, "job file")
    raw = path.read_bytes()
    try:
        try:
            content = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except UnicodeDecodeError:
            content = raw.decode("cp1252")
        values = yaml.safe_load(content.expandtabs(4))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise SpecError(f"job file: '{text}' is not YAML or JSON: {reason}. Quote values that hold * or :.") from None
    if not isinstance(values, dict):
        raise SpecError(f"job file: '{text}' must map field names to values, as in `budget: accuracy:1pt`.")
    values = {str(key).strip().lower().replace("-", "_"): value for key, value in values.items()}
    for field, value in values.items():
        if isinstance(value, str) and (field in FILE_FIELDS or (field == "model" and ".py:" in value.lower())):
            values[field] = str(path.parent / Path(value).expanduser())
    return values
