"""Who may ask. With keys, whoever has one. Without, only this machine, and no web page in a browser on it."""

from urllib.parse import urlsplit

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from sqlalchemy.exc import SQLAlchemyError
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from evoprune.service.addresses import is_loopback
from evoprune.service.api.problems import database_failed, problem
from evoprune.service.storage.keys import Keys
from evoprune.service.storage.tables import LOCAL_OWNER

_OPEN = ("/", "/healthz", "/readyz", "/docs", "/openapi.json")


def _is_local(host: str, origin: str | None) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "") and (origin is None or urlsplit(origin).netloc == host)
    except ValueError:
        return False


class Guard:
    """It leaves the caller's name in the request's state, as `owner`."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app, self._keys = app, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http":
            try:
                refusal = await run_in_threadpool(self._refusal, scope)
            except SQLAlchemyError as error:
                refusal = database_failed(error)
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, state = Headers(scope=scope), scope.setdefault("state", {})
        local = _is_local(headers.get("host", ""), headers.get("origin"))
        if (scope["path"] in _OPEN or scope["path"].startswith("/static/")) and (local or self._keys.required()):
            return None
        if not self._keys.required():
            state["owner"] = LOCAL_OWNER
            return None if local else problem(403, "The Host or Origin header names another site. Use 127.0.0.1.")
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        state["owner"] = self._keys.owner_of(secret.strip()) if scheme.lower() == "bearer" else None
        fault = "The API key is unknown or revoked." if secret else "This server needs an API key."
        detail = f"{fault} Send one from `evoprune keys create` as Authorization: Bearer KEY, or set EVOPRUNE_API_KEY."
        return None if state["owner"] else problem(401, detail, {"WWW-Authenticate": "Bearer"})
