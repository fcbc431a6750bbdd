"""What the routes work with."""

import threading
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request
from fastapi.security import HTTPBearer

from evoprune.service.storage.backends import Backends
from evoprune.service.storage.files import Files
from evoprune.service.storage.jobs import Jobs

# Only for the OpenAPI document: the guard has checked the key before any body is read.
_BEARER = HTTPBearer(auto_error=False, description="An API key. It is needed once any exists.")


@dataclass(frozen=True)
class Context:
    backends: Backends
    allow_code: bool
    stopping: threading.Event


@dataclass(frozen=True)
class Caller(Context):
    """One request's view, which holds only its owner's files and jobs."""

    owner: str
    files: Files
    jobs: Jobs
    checks: Jobs


async def _caller(request: Request, _: Annotated[object, Depends(_BEARER)]) -> Caller:
    context, owner = request.app.state.context, request.state.owner
    jobs, checks = context.backends.jobs(owner), context.backends.jobs(owner, "check")
    return Caller(**vars(context), owner=owner, files=context.backends.files(owner), jobs=jobs, checks=checks)


Service = Annotated[Caller, Depends(_caller)]
After = Annotated[str | None, Query(description="The last id of the page before.")]
Limit = Annotated[int, Query(ge=1, le=1000)]
