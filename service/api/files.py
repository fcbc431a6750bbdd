"""/v1/files"""

import shutil
import tempfile
import time
from typing import IO, Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from evoprune.pruning.spec.errors import SpecError
from evoprune.service.api.context import After, Caller, Limit, Service
from evoprune.service.records import FileRecord, Page
from evoprune.service.settings import Settings
from evoprune.service.storage.owners import RESERVATION_SECONDS
from evoprune.service.storage.rows import new_id
from evoprune.service.storage.store import DiskFullError, store_errors

router = APIRouter(prefix="/v1/files", tags=["files"])
Sha256 = Annotated[str | None, Query(pattern="^[0-9a-fA-F]{64}$", description="Only the files with this content.")]
_UNRESERVED_BYTES = 16 << 20
_RAW_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}


@router.post("", status_code=201, openapi_extra={"requestBody": _RAW_BODY})
async def upload_file(
    request: Request, service: Service, name: Annotated[str, Query(min_length=1, max_length=1024)] = "file"
) -> FileRecord:
    """The body is the file itself, of any type. `name` is only a label."""
    if request.headers.get("content-type", "").startswith("multipart/form-data"):
        raise HTTPException(415, "Send the file itself as the body, not as a form: curl --data-binary @FILE.")
    upload = await run_in_threadpool(_Upload, service, int(request.headers.get("content-length", 0)))
    try:
        # The spool has no name, so it cannot outlive this process.
        with store_errors(), tempfile.TemporaryFile(dir=service.backends.work) as spool:
            async for chunk in request.stream():
                await run_in_threadpool(upload.write, spool, chunk)
            if not spool.tell():
                raise SpecError("The body is empty. Send the file itself as the body: curl --data-binary @FILE.")
            await run_in_threadpool(upload.reserve, spool.tell())
            return await run_in_threadpool(service.files.add, name, spool, upload.id)
    except ClientDisconnect:
        raise HTTPException(400, "The upload broke off, and nothing was kept. Send it again.") from None
    finally:
        await run_in_threadpool(service.backends.owners.release, upload.id)


class _Upload:
    """Its bytes count against the owner's quota from before the first of them is read."""

    def __init__(self, service: Caller, declared_bytes: int) -> None:
        _check_size(declared_bytes, service)
        self._service, self._reserved_bytes, self.id = service, 0, new_id("upload")
        self.reserve(declared_bytes)

    def reserve(self, size_bytes: int) -> None:
        self._reserved_bytes, self._reserved_at = max(self._reserved_bytes, size_bytes), time.monotonic()
        self._service.backends.owners.reserve(self._service.owner, self.id, self._reserved_bytes)

    def write(self, spool: IO[bytes], chunk: bytes) -> None:
        size_bytes = spool.tell() + len(chunk)
        if size_bytes > self._reserved_bytes:  # It has declared no length.
            _check_limit(size_bytes, self._service.backends.settings)
        is_stale = time.monotonic() - self._reserved_at > RESERVATION_SECONDS / 3
        if is_stale or size_bytes > self._reserved_bytes + _UNRESERVED_BYTES:
            self.reserve(size_bytes)
        spool.write(chunk)


def _check_size(size_bytes: int, service: Caller) -> None:
    _check_limit(size_bytes, service.backends.settings)
    service.backends.owners.check_room(service.owner, size_bytes)
    if size_bytes > shutil.disk_usage(service.backends.work).free:
        raise DiskFullError


def _check_limit(size_bytes: int, settings: Settings) -> None:
    if size_bytes > settings.max_upload_bytes:
        raise HTTPException(413, f"The file has too many bytes: {settings.limit('max_upload_bytes')}. Send less.")


@router.get("/room", status_code=204)
def check_room(service: Service, size_bytes: Annotated[int, Query(ge=0, lt=2**63)]) -> None:
    """Answers with the refusal that an upload of that size would get, so that a client need not begin one."""
    _check_size(size_bytes, service)


@router.get("")
def list_files(service: Service, after: After = None, limit: Limit = 100, sha256: Sha256 = None) -> Page[FileRecord]:
    """Newest first."""
    return service.files.page(after, limit, sha256)


@router.get("/{file_id}")
def get_file(service: Service, file_id: str) -> FileRecord:
    return service.files.get(file_id)


class FileChange(BaseModel, extra="forbid"):
    pinned: bool


@router.patch("/{file_id}")
def change_file(service: Service, file_id: str, change: FileChange) -> FileRecord:
    """A pinned file never expires."""
    return service.files.pin(file_id, change.pinned)


@router.delete("/{file_id}", status_code=204)
def delete_file(service: Service, file_id: str) -> None:
    """Refused while a queued or running job needs the file."""
    service.files.delete(file_id)
