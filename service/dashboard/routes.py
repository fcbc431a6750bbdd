"""/, /docs and /static"""

import gzip
import hashlib
from functools import cache
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

from evoprune.pruning.report.page import ASSETS, plotly_script
from evoprune.service.dashboard.reference import reference_page

router = APIRouter(include_in_schema=False)
_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    # Plotly sets styles inline.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
    "Vary": "Accept-Encoding",
}
_POLICY_WITHOUT_SCRIPTS = (
    "default-src 'none'; style-src 'self'; img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


@router.api_route("/", methods=["GET", "HEAD"])
def front_page(request: Request) -> Response:
    return static_file(request, "index.html")


@router.api_route("/docs", methods=["GET", "HEAD"])
def api_reference(request: Request) -> Response:
    headers = _HEADERS | {"Content-Security-Policy": _POLICY_WITHOUT_SCRIPTS}
    return Response(reference_page(request.app.openapi()), headers=headers, media_type="text/html")


@router.api_route("/static/{name:path}", methods=["GET", "HEAD"])
def static_file(request: Request, name: str) -> Response:
    if (path := _files().get(name)) is None:
        raise HTTPException(404, "The dashboard has no such file.")
    zipped = "gzip" in request.headers.get("accept-encoding", "")
    body, etag = _content(path, zipped)
    if request.headers.get("if-none-match") == etag:
        return Response(status_code=304, headers=_HEADERS | {"ETag": etag})
    headers = _HEADERS | {"ETag": etag} | ({"Content-Encoding": "gzip"} if zipped else {})
    return Response(body, headers=headers, media_type=_TYPES[path.suffix])


@cache
def _files() -> dict[str, Path]:
    own = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*") if path.suffix in _TYPES}
    return own | {path.name: path for path in (ASSETS / "charts.js", ASSETS / "look.css", plotly_script())}


@cache
def _content(path: Path, zipped: bool) -> tuple[bytes, str]:
    body = gzip.compress(path.read_bytes(), 4, mtime=0) if zipped else path.read_bytes()
    return body, f'"{hashlib.sha256(body).hexdigest()}"'
