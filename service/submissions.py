"""A spec as it is sent over HTTP: a file's id stands wherever a path would, so it can never name a path or a URL."""

import re

from pruning.errors import EvopruneError, SpecError
from pruning.spec.job import JobSpec
from pruning.spec.references import BUILTINS, parse_model
from service.storage.files import Files
from service.storage.records import FileRecord, NotFoundError

_FILE_ID = re.compile(r"file_[0-9a-f]+")


class CodeRefusedError(EvopruneError):
    pass


def submitted_files(spec: JobSpec, files: Files, allow_code: bool) -> dict[str, FileRecord]:
    """The uploaded file behind each field that names one. Raises where the server may not run the spec."""
    reference = parse_model(spec.model)
    if reference.kind != "builtin" and not allow_code:
        raise CodeRefusedError(
            f"model: '{spec.model}' is code, which this server does not run. "
            f"Start it with --allow-code, or use builtin:NAME, one of {', '.join(BUILTINS)}."
        )
    named = spec.files()
    if _FILE_ID.fullmatch(reference.location):
        named["model"] = reference.location
    found = {}
    for field, file_id in named.items():
        try:
            found[field] = files.get(file_id)
        except NotFoundError:
            raise SpecError(
                f"{field}: '{file_id}' is not the id of an uploaded file. Upload it with POST /v1/files, and give the "
                "id from the answer. Paths and URLs are never read."
            ) from None
    return found


def local_path(field: str, file: FileRecord) -> str:
    """Where the job's process finds the file, relative to its folder: near enough its name for error messages."""
    name = re.sub(r"[^\w.-]+", "_", file.name, flags=re.ASCII)[-100:].lstrip(".") or "file"
    return f"{file.id}/{name.removesuffix('.py')}.py" if field == "model" else f"{file.id}/{name}"
