"""Errors as RFC 9457 problem documents."""

import json
import logging
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException

from evoprune.pruning.spec.errors import EvopruneError, SpecError
from evoprune.pruning.spec.job import JobSpec
from evoprune.service.storage.rows import ConflictError, NotFoundError, QueueFullError
from evoprune.service.storage.store import DiskFullError, StoreError
from evoprune.service.submissions import CodeRefusedError

log = logging.getLogger(__name__)
PROBLEM = "application/problem+json"
_ABOUT = re.compile(rf"({'|'.join(JobSpec.model_fields)}|hub_token)(?:\.source|\.target)?: (.*)", re.DOTALL)
_STATUSES = {
    SpecError: 422,
    CodeRefusedError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    QueueFullError: 429,
    StoreError: 503,
    DiskFullError: 507,
}


class FieldError(BaseModel):
    field: str
    detail: str


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldError] = Field([], description="The parts of `detail` that are about fields of a job spec.")


def problem(
    status: int, detail: str, headers: Mapping[str, str] | None = None, cause: BaseException | None = None
) -> Response:
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    parts = (isinstance(cause, SpecError) and cause.parts) or [detail] * (cause is not None)
    if errors := [{"field": found[1], "detail": found[2]} for part in parts if (found := _ABOUT.fullmatch(part))]:
        body["errors"] = errors
    return Response(json.dumps(body), status, headers, PROBLEM)


def database_failed(error: SQLAlchemyError) -> Response:
    log.error("The database failed", exc_info=error)
    if "disk is full" in str(error):
        return problem(507, str(DiskFullError()))
    return problem(503, "The database does not answer. Try again shortly.", {"Retry-After": "5"})


def answer_errors(app: FastAPI) -> None:
    @app.exception_handler(EvopruneError)
    def refused(_: Request, error: EvopruneError) -> Response:
        if isinstance(error, StoreError):
            log.error("The store failed", exc_info=error)
        return problem(_STATUSES.get(type(error), 500), str(error), cause=error)

    app.exception_handler(SQLAlchemyError)(lambda _, error: database_failed(error))

    @app.exception_handler(HTTPException)
    def http(_: Request, error: HTTPException) -> Response:
        return problem(error.status_code, str(error.detail), error.headers)

    @app.exception_handler(RequestValidationError)
    def invalid(_: Request, error: RequestValidationError) -> Response:
        causes = (each["ctx"]["error"] for each in error.errors() if each["type"] == "value_error")
        return problem(422, " ".join(map(_explain, error.errors())), cause=next(causes, None))

    @app.exception_handler(Exception)
    def unexpected(_: Request, error: Exception) -> Response:
        return problem(500, f"The server failed with {type(error).__name__}. Its log has the cause.")


def _explain(error: Mapping[str, Any]) -> str:
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["loc"][0] == "body":
        reason = error.get("ctx", {}).get("error", error["msg"])
        return f"The body must be a JSON object, sent with Content-Type: application/json ({reason})."
    return f"{error['loc'][-1]}: {error['msg']}."
