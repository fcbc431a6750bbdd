"""Fetching a job's artifacts: resumed, checked, and put in place only when all are whole."""

from pathlib import Path
from urllib.parse import quote

from evoprune.pruning.export.artifacts import ARTIFACTS, EXTRAS, MODEL, REPORT
from evoprune.pruning.spec.errors import JobError, SpecError
from evoprune.pruning.spec.files import sha256_of
from evoprune.service.client.connection import Connection
from evoprune.service.out_folder import claim_folder
from evoprune.service.records import ArtifactRecord, Job


def download(connection: Connection, job: Job, folder: Path) -> None:
    if job.report is None:
        way_out = job.message if job.ended else "Wait for it to end, as with --wait."
        raise (JobError if job.ended else SpecError)(f"{job.id} has no files: its status is {job.status}. {way_out}")
    artifacts = sorted(job.artifacts, key=lambda each: each.name == REPORT)
    for each in artifacts:
        _check_name(each.name)
    try:
        whole = {each.name for each in artifacts if _matches(folder / each.name, each)}
        # Only this very report vouches for the files beside it: the same spec may have had another result.
        claim_folder(folder, job.report["fingerprint"] if REPORT in whole else None, whole)
        partials = {each.name: folder / f"{each.name}.part" for each in artifacts if each.name not in whole}
        for each in artifacts:
            if each.name in partials:
                _fetch(connection, f"/v1/jobs/{quote(job.id)}/artifacts/{quote(each.name)}", each, partials[each.name])
        for name, partial in partials.items():
            partial.replace(folder / name)
    except OSError as error:
        raise JobError(f"Could not write to '{folder}' ({error.strerror}). Free space, and pull again.") from None


def _check_name(name: str) -> None:
    """The server does not get to choose other places on this machine."""
    first, *rest = name.split("/")
    beside = first == MODEL.partition("/")[0] and rest and not {"", ".", ".."} & set(rest)
    if not (name in (*ARTIFACTS, *EXTRAS) or (beside and name.isprintable() and "\\" not in name)):
        raise JobError(f"The server lists an artifact '{name}', which this evoprune does not know. Upgrade it.")


def _matches(path: Path, artifact: ArtifactRecord) -> bool:
    return path.is_file() and path.stat().st_size == artifact.size_bytes and sha256_of(path) == artifact.sha256


def _fetch(connection: Connection, path: str, artifact: ArtifactRecord, partial: Path) -> None:
    def fetch_rest() -> None:
        with partial.open("ab") as file:
            if (start := file.tell()) >= artifact.size_bytes:
                return
            asked = {"Range": f"bytes={start}-", "If-Range": f'"{artifact.sha256}"'} if start else {}
            with connection.stream("GET", path, headers=asked | {"Accept-Encoding": "identity"}) as response:
                if response.status_code != 206:
                    file.truncate(0)
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    connection.moved()

    partial.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(2):  # What an earlier pull left may be of another file.
        connection.retrying(fetch_rest)
        if _matches(partial, artifact):
            return
        partial.unlink()
    raise JobError(f"{artifact.name} does not match its checksum, twice. Check the server's store, and any proxy.")
