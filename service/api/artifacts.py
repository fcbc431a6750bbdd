"""/v1/jobs/{id}/artifacts"""

import re
from itertools import chain
from pathlib import PurePosixPath
from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from evoprune.service.api.context import Service
from evoprune.service.storage.keys import Keys

router = APIRouter(prefix="/v1/jobs/{job_id}/artifacts", tags=["artifacts"])
_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")
OptionalHeader = Annotated[str | None, Header()]


class Ticket(BaseModel):
    ticket: str


@router.post("/{name:path}")
def create_ticket(service: Service, job_id: str, name: str) -> Ticket:
    """For a minute, this address then opens with `?ticket=` and no key, as a browser's download needs."""
    service.jobs.artifact(job_id, name)
    path = f"{router.prefix.format(job_id=job_id)}/{name}"
    return Ticket(ticket=Keys(service.backends.engine).create_ticket(service.owner, path))


@router.head("/{name:path}", include_in_schema=False)
@router.get("/{name:path}", response_class=StreamingResponse)
def download_artifact(
    request: Request,
    service: Service,
    job_id: str,
    name: str,
    range: OptionalHeader = None,
    if_range: OptionalHeader = None,
    if_none_match: OptionalHeader = None,
) -> Response:
    """The ETag is the artifact's SHA-256. One byte range may be asked for."""
    stored = service.jobs.artifact(job_id, name)
    etag = f'"{stored.sha256}"'
    headers = {"ETag": etag, "Accept-Ranges": "bytes", "X-Content-Type-Options": "nosniff"}
    if if_none_match and (etag in if_none_match or if_none_match == "*"):
        return Response(status_code=304, headers=headers)
    part = _part(range, stored.size_bytes) if range and if_range in (None, etag) else None
    start, end = part or (0, stored.size_bytes)
    headers["Content-Length"] = str(end - start)
    headers["Content-Disposition"] = f'attachment; filename="{PurePosixPath(stored.key).name}"'
    if part:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{stored.size_bytes}"
    media_type = "application/json" if name.endswith(".json") else "application/octet-stream"
    chunks = iter(()) if request.method == "HEAD" else service.backends.store.read(stored.key, start, end)
    body = chain([next(chunks, b"")], chunks)  # If the store is down, that is known before the answer begins.
    return StreamingResponse(body, 206 if part else 200, headers, media_type)


def _part(header: str, size_bytes: int) -> tuple[int, int] | None:
    """The bytes asked for, the end excluded. None for a header that RFC 9110 lets a server ignore."""
    match = _RANGE.fullmatch(header.strip())
    first, last = match.groups() if match else ("", "")
    if not (first or last) or (first and last and int(last) < int(first)):
        return None
    start = int(first) if first else max(size_bytes - int(last), 0)
    if start >= size_bytes:
        raise HTTPException(416, f"The artifact has {size_bytes} bytes.", {"Content-Range": f"bytes */{size_bytes}"})
    return start, min(int(last) + 1, size_bytes) if first and last else size_bytes
