"""Sending files and folders, unless the server has them."""

import tempfile
from pathlib import Path

import httpx

from evoprune.pruning.spec.errors import JobError, SpecError
from evoprune.pruning.spec.files import sha256_of
from evoprune.pruning.spec.job import JobSpec
from evoprune.pruning.spec.references import is_file_id, parse_model
from evoprune.service.client.bundles import Bundle, code_bundle, folder_bundle, shards_bundle, write_zip
from evoprune.service.client.connection import Connection
from evoprune.service.job_files import local_file

_STORING = httpx.Timeout(60, connect=10, read=3600)  # The answer comes once the store has all of the file.


def with_uploads(connection: Connection, spec: JobSpec) -> JobSpec:
    """The spec with an id in place of each local path. Ids stay as they are."""
    named, reference = spec.files(), parse_model(spec.model)
    local = {field: local_file(spec, field) for field, text in named.items() if not is_file_id(text)}
    changes = {"name": spec.label} if "model" in local else {}
    if "model" in local and reference.is_code and local["model"].suffix.lower() == ".py":
        bundle = code_bundle(local["model"])
        if len(bundle) > 1:
            file_id = _upload_bundle(connection, bundle, local.pop("model").stem)
            changes["model"] = f"{file_id}:{next(iter(bundle))}:{reference.name}"
    ids = {field: upload(connection, path) for field, path in local.items()}
    return spec.with_files(named | ids).model_copy(update=changes)


def upload(connection: Connection, path: Path) -> str:
    if path.is_dir():
        return _upload_bundle(connection, folder_bundle(path), path.resolve().name)
    if path.name.endswith(".index.json"):
        return _upload_bundle(connection, shards_bundle(path), path.stem)
    return _upload_file(connection, path, path.name)


def _upload_bundle(connection: Connection, bundle: Bundle, name: str) -> str:
    if not bundle:
        raise SpecError(f"The folder '{name}' has no files. Check the path.")
    with tempfile.TemporaryDirectory(prefix="evoprune-upload-") as folder:
        try:
            write_zip(bundle, zipped := Path(folder) / "bundle.zip")
        except OSError as error:
            raise SpecError(
                f"'{name}' could not be zipped ({error}). Its files must be readable, and fit under TMPDIR."
            ) from None
        return _upload_file(connection, zipped, f"{name}.zip")


def _upload_file(connection: Connection, path: Path, name: str) -> str:
    digest, name = sha256_of(path), name.encode(errors="replace").decode()

    def attempt() -> str:
        """It asks first each time, since only the answer to an upload may have been lost."""
        for known in connection.json_once("GET", "/v1/files", params={"sha256": digest})["data"]:
            # An ending can matter, as a language's does for parallel text.
            if known["sha256"] == digest and Path(known["name"]).suffix == Path(name).suffix:
                connection.log(f"The server already has {name}")
                return known["id"]
        connection.json_once("GET", "/v1/files/room", params={"size_bytes": path.stat().st_size})
        connection.log(f"Uploading {name} ({path.stat().st_size:,} bytes)")
        with path.open("rb") as file:
            stored = connection.json_once("POST", "/v1/files", params={"name": name}, content=file, timeout=_STORING)
        if stored["sha256"] != digest:
            raise JobError(f"'{name}' changed while it was sent, or was damaged on the way. Submit it again.")
        return stored["id"]

    return connection.retrying(attempt)
