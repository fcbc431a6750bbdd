"""Who may ask. With keys, whoever has one. Without, only the user who started the server, and only directly."""

from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from sqlalchemy.exc import SQLAlchemyError
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from evoprune.service.addresses import is_loopback
from evoprune.service.api.peers import Peer, identify_peer
from evoprune.service.api.problems import database_failed, problem
from evoprune.service.storage.keys import Keys
from evoprune.service.storage.tables import LOCAL_OWNER

_PROBES = ("/healthz", "/readyz")
_PAGES = ("/", "/docs", "/openapi.json")  # They hold nothing of any owner's, and the dashboard asks for the key.
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded", "x-real-ip", "x-original-forwarded", "x-client-ip")
_STRANGERS: dict[Peer, str] = {
    "other user": "This request comes from another user of the machine.",
    "proxy": "This request was forwarded by a proxy.",
    "unknown": "The system does not say which user sent this request.",
}
_ONLY_OWN_USER = (
    "Without API keys, the server answers only the user who started it, and only directly. That user can make a key "
    "with `evoprune keys create OWNER`."
)


class Guard:
    """It leaves the caller's name in the request's state, as `owner`."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app, self._keys = app, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http" and scope["path"] not in _PROBES:
            try:
                refusal = await run_in_threadpool(self._refusal, scope)
            except SQLAlchemyError as error:
                refusal = database_failed(error)
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, state = Headers(scope=scope), scope.setdefault("state", {})
        if not self._keys.required():
            reason = _why_not_own_user(scope, headers)
            if reason:
                return problem(403, reason)
            state["owner"] = LOCAL_OWNER
            return None
        if scope["path"] in _PAGES or scope["path"].startswith("/static/"):
            return None
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        state["owner"] = self._keys.owner_of(secret.strip()) if scheme.lower() == "bearer" else None
        if not secret and scope["method"] in ("GET", "HEAD") and (ticket := Request(scope).query_params.get("ticket")):
            state["owner"] = self._keys.owner_of_ticket(ticket, scope["path"])
        fault = "The API key is unknown or revoked." if secret else "This server needs an API key."
        detail = f"{fault} Send one from `evoprune keys create` as Authorization: Bearer KEY, or set EVOPRUNE_API_KEY."
        return None if state["owner"] else problem(401, detail, {"WWW-Authenticate": "Bearer"})


def _why_not_own_user(scope: Scope, headers: Headers) -> str | None:
    # First, since uvicorn replaces the client's address with whatever X-Forwarded-For claims.
    forwarded = [name for name in headers if name.replace("_", "-").startswith(_PROXY_HEADERS)]
    if forwarded:
        return f"This request was forwarded by a proxy, as its {forwarded[0]} header shows. {_ONLY_OWN_USER}"
    if scope["http_version"] == "1.0":  # Browsers, curl and HTTP libraries speak 1.1.
        return f"This request is HTTP/1.0, which is how nginx forwards one. Send HTTP/1.1. {_ONLY_OWN_USER}"
    # The user's own browser also sends what other sites' pages tell it to.
    if not _names_only_this_server(headers.get("host", ""), headers.get("origin")):
        return "The Host or Origin header names another site. Use 127.0.0.1."
    peer = identify_peer(scope["client"], scope["server"]) if scope.get("client") else "unknown"
    return None if peer == "own user" else f"{_STRANGERS[peer]} {_ONLY_OWN_USER}"


def _names_only_this_server(host: str, origin: str | None) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "") and (origin is None or urlsplit(origin).netloc == host)
    except ValueError:
        return False
