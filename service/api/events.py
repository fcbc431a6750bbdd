"""/v1/jobs/{id}/events"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from evoprune.service.api.context import Caller, Limit, Service
from evoprune.service.records import ACTIVE, EventRecord, Page
from evoprune.service.storage.rows import NotFoundError

router = APIRouter(prefix="/v1/jobs/{job_id}/events", tags=["events"])
AfterEvent = Annotated[int, Query(ge=0, lt=2**63, description="The id of the last event that you have.")]
_POLL_SECONDS, _QUIET_SECONDS = 0.2, 15


@router.get("")
def list_events(service: Service, job_id: str, after: AfterEvent = 0, limit: Limit = 1000) -> Page[EventRecord]:
    """Oldest first: one per phase, generation, tenth of a retraining, round, tested checkpoint and warning."""
    return service.jobs.events(job_id, after, limit)


@router.get("/stream", response_class=StreamingResponse)
def stream_events(
    service: Service, job_id: str, after: AfterEvent = 0, last_event_id: Annotated[int, Header(ge=0, lt=2**63)] = 0
) -> StreamingResponse:
    """The same as server-sent events. The stream closes when the job has ended."""
    service.jobs.status(job_id)
    stream = _follow(service, job_id, max(after, last_event_id))
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # Otherwise nginx holds the events back.
    return StreamingResponse(stream, media_type="text/event-stream", headers=headers)


async def _follow(service: Caller, job_id: str, after: int) -> AsyncIterator[str]:
    spoke = time.monotonic()
    with suppress(NotFoundError):  # The job may be deleted meanwhile.
        while not service.stopping.is_set():
            # The status first: a job that had ended by then has no later events.
            status = await run_in_threadpool(service.jobs.status, job_id)
            page = await run_in_threadpool(service.jobs.events, job_id, after, 1000)
            for event in page.data:
                after = event.id
                yield f"id: {event.id}\ndata: {event.model_dump_json()}\n\n"
            if not page.has_more:
                if status not in ACTIVE:
                    return
                if time.monotonic() - spoke > _QUIET_SECONDS:  # Proxies close a silent stream.
                    spoke = time.monotonic()
                    yield ":\n\n"
                await asyncio.sleep(_POLL_SECONDS)
