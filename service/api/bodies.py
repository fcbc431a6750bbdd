"""Refusing requests that are too large, too deep or not text, before they are parsed."""

import re
from itertools import accumulate

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evoprune.service.api.problems import problem
from evoprune.service.settings import Settings

_STRINGS = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NO_BRACKET = bytes(set(range(256)) - set(b"[]{}"))


def json_depth(body: bytes) -> int:
    brackets = _STRINGS.sub(b"", body).translate(None, _NO_BRACKET)
    return max(accumulate(1 if each in b"[{" else -1 for each in brackets), default=0)


class SmallBodies:
    """For every route but the upload, which streams."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and ("\0" in scope["path"] or re.search(rb"%00|\0", scope["query_string"])):
            return await problem(422, "The address holds a NUL character. Remove it.")(scope, receive, send)
        if scope["type"] != "http" or scope["method"] not in ("POST", "PATCH") or scope["path"] == "/v1/files":
            return await self._app(scope, receive, send)
        if isinstance(body := await self._read(Request(scope, receive)), Response):
            return await body(scope, receive, send)
        waiting: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return waiting.pop() if waiting else await receive()

        return await self._app(scope, replay, send)

    async def _read(self, request: Request) -> bytes | Response:
        settings, body = self._settings, bytearray()
        limit = settings.limit("max_json_bytes")
        too_large = problem(413, f"The body has too many bytes: {limit}. Upload data with POST /v1/files.")
        if int(request.headers.get("content-length", 0)) > settings.max_json_bytes:
            return too_large
        try:
            async for chunk in request.stream():
                if len(body := body + chunk) > settings.max_json_bytes:
                    return too_large
        except ClientDisconnect:
            return problem(400, "The request broke off. Send it again.")
        if json_depth(bytes(body)) > settings.max_json_depth:
            return problem(422, f"The JSON is nested too deeply: {settings.limit('max_json_depth')}. Flatten it.")
        return bytes(body)
