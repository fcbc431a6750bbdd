"""What the routes work with."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Query, Request

from service.storage.files import Files
from service.storage.jobs import Jobs
from service.storage.store import Store


@dataclass(frozen=True)
class Context:
    files: Files
    jobs: Jobs
    store: Store
    work: Path  # for uploads in progress
    allow_code: bool
    stopping: threading.Event


async def _context(request: Request) -> Context:
    return request.app.state.context


Service = Annotated[Context, Depends(_context)]
After = Annotated[str | None, Query(description="The last id of the page before.")]
Limit = Annotated[int, Query(ge=1, le=1000)]
