"""What operators watch: probes, /metrics, /v1/workers and a log line for each request that changes or fails."""

import logging
import time
from collections.abc import Iterator
from http import HTTPMethod

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import Engine, func, select
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evoprune.service.api.context import After, Limit, Service
from evoprune.service.records import STATUSES, DeviceRecord, Page
from evoprune.service.storage.devices import list_devices
from evoprune.service.storage.tables import jobs, orphans, webhooks

log = logging.getLogger(__name__)
router = APIRouter(tags=["operations"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@router.get("/readyz")
def readiness(request: Request) -> dict[str, str]:
    """The database and the store answer too."""
    backends = request.app.state.context.backends
    with backends.engine.connect() as connection:
        connection.execute(select(jobs.c.id).limit(1))
    backends.store.ping()
    return {"status": "ok"}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def metrics(request: Request, _: Service) -> Response:
    """For Prometheus."""
    return Response(generate_latest(request.app.state.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/workers")
def workers(service: Service, after: After = None, limit: Limit = 1000) -> Page[DeviceRecord]:
    """The devices of all live schedulers, by id. Other owners' jobs are not named."""
    with service.backends.engine.connect() as connection:
        rows = [each for each in list_devices(connection, service.owner) if each.id > (after or "")]
    return Page(data=rows[:limit], has_more=len(rows) > limit)


class _FromDatabase(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with self._engine.connect() as connection:
            rows = connection.execute(select(jobs.c.status, func.count()).filter_by(kind="job").group_by(jobs.c.status))
            counts = dict.fromkeys(STATUSES, 0) | {status: count for status, count in rows}  # noqa: C416
            devices = [each.status for each in list_devices(connection)]
            noted = connection.execute(select(func.count()).select_from(orphans)).scalar_one()
            unsent = connection.execute(select(func.count()).select_from(webhooks)).scalar_one()
        for name, values in {"jobs": counts, "devices": {s: devices.count(s) for s in ("free", "busy")}}.items():
            gauge = GaugeMetricFamily(f"evoprune_{name}", f"All {name}, by status.", labels=["status"])
            for status, count in values.items():
                gauge.add_metric([status], count)
            yield gauge
        yield GaugeMetricFamily("evoprune_orphans", "Prefixes in the store that wait to be removed.", noted)
        yield GaugeMetricFamily("evoprune_webhooks", "Webhooks that wait to be sent.", unsent)


def new_registry(engine: Engine) -> CollectorRegistry:
    (registry := CollectorRegistry(auto_describe=False)).register(_FromDatabase(engine))
    ProcessCollector(registry=registry)
    return registry


class Measured:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app, labels = app, ["method", "route", "status"]
        self._seconds = Histogram("evoprune_http_request_seconds", "Until an answer begins.", labels, registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._note(scope, message["status"], time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, sending)

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        route = getattr(scope.get("route"), "path", "other")
        self._seconds.labels(method, route, status).observe(seconds)
        facts = {"status": status, "seconds": round(seconds, 4), "owner": scope.get("state", {}).get("owner")}
        level = logging.DEBUG if method in ("GET", "HEAD") and status < 400 else logging.INFO
        log.log(level, "%s %s %d", method, scope["path"][:200], status, extra=facts)
