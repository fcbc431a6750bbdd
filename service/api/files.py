"""/v1/files"""

import shutil
import tempfile
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from evoprune.pruning.spec.errors import SpecError
from evoprune.service.api.context import After, Limit, Service
from evoprune.service.records import FileRecord, Page
from evoprune.service.settings import Settings
from evoprune.service.storage.store import DiskFullError, store_errors

router = APIRouter(prefix="/v1/files", tags=["files"])
Sha256 = Annotated[str | None, Query(pattern="^[0-9a-fA-F]{64}$", description="Only the files with this content.")]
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
    _check_size(declared := int(request.headers.get("content-length", 0)), service.backends.settings)
    if declared > shutil.disk_usage(service.backends.work).free:
        raise DiskFullError
    try:
        with (
            store_errors(),
            tempfile.TemporaryFile(dir=service.backends.work) as spool,
        ):  # It has no name to outlive us.
            async for chunk in request.stream():
                _check_size(spool.tell() + len(chunk), service.backends.settings)
                await run_in_threadpool(spool.write, chunk)
            if not spool.tell():
                raise SpecError("The body is empty. Send the file itself as the body: curl --data-binary @FILE.")
            return await run_in_threadpool(service.files.add, name, spool)
    except ClientDisconnect:
        raise HTTPException(400, "The upload broke off, and nothing was kept. Send it again.") from None


def _check_size(size_bytes: int, settings: Settings) -> None:
    if size_bytes > settings.max_upload_bytes:
        raise HTTPException(413, f"The file has too many bytes: {settings.limit('max_upload_bytes')}. Send less.")


@router.get("")
def list_files(service: Service, after: After = None, limit: Limit = 100, sha256: Sha256 = None) -> Page[FileRecord]:
    """Newest first."""
    return service.files.page(after, limit, sha256)


@router.get("/{file_id}")
def get_file(service: Service, file_id: str) -> FileRecord:
    return service.files.get(file_id)


@router.delete("/{file_id}", status_code=204)
def delete_file(service: Service, file_id: str) -> None:
    """Refused while a queued or running job needs the file."""
    service.files.delete(file_id)
