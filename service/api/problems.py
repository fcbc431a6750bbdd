"""Errors as RFC 9457 problem documents."""

import json
import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException

from evoprune.pruning.spec.errors import EvopruneError, SpecError
from evoprune.service.admission import CodeRefusedError
from evoprune.service.storage.rows import ConflictError, NotFoundError, QueueFullError, QuotaError
from evoprune.service.storage.store import DiskFullError, StoreError

log = logging.getLogger(__name__)
PROBLEM = "application/problem+json"
_REFUSALS: dict[type[EvopruneError], tuple[int, str]] = {
    SpecError: (422, "bad-input"),
    CodeRefusedError: (403, "code-refused"),
    NotFoundError: (404, "not-found"),
    ConflictError: (409, "conflict"),
    QuotaError: (413, "quota"),
    QueueFullError: (429, "queue-full"),
    StoreError: (503, "store"),
    DiskFullError: (507, "disk-full"),
}
_CODES = {401: "key", 403: "forbidden", 404: "not-found", 413: "too-large", 503: "database", 507: "disk-full"}


class FieldError(BaseModel):
    field: str
    detail: str


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(description="What kind of refusal it is, for programs. The wording of `detail` may change.")
    detail: str
    errors: list[FieldError] = Field([], description="The parts of `detail` that are about fields of a job spec.")


def problem_schema() -> dict[str, Any]:
    """With no reference to its own `$defs`, which would lead nowhere inside the OpenAPI document."""
    schema = Problem.model_json_schema()
    schema["properties"]["errors"]["items"] = schema.pop("$defs")["FieldError"]
    return schema


def problem(
    status: int, detail: str, headers: Mapping[str, str] | None = None, cause: BaseException | None = None
) -> Response:
    body: dict[str, Any] = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status}
    body |= {"code": _CODES.get(status, "bad-input" if status < 500 else "failure"), "detail": detail}
    if isinstance(cause, EvopruneError):
        body["code"] = _refusal(cause)[1]
        if cause.by_field:
            body["errors"] = cause.by_field
    return Response(json.dumps(body), status, headers, PROBLEM)


def _refusal(error: EvopruneError) -> tuple[int, str]:
    return next((_REFUSALS[kind] for kind in type(error).__mro__ if kind in _REFUSALS), (500, "failure"))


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
        return problem(_refusal(error)[0], str(error), cause=error)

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
    place, *within = error["loc"]
    names_a_field = bool(within) and isinstance(within[-1], str)
    if place == "body" and not names_a_field:
        reason = error.get("ctx", {}).get("error", error["msg"])
        return f"The body must be a JSON object, sent with Content-Type: application/json ({reason})."
    return f"{error['loc'][-1]}: {error['msg']}."
