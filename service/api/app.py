"""The application."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.responses import RedirectResponse

from service.api import artifacts, events, files, jobs
from service.api.context import Context
from service.api.guard import LocalOnly
from service.api.problems import Problem, answer_errors


def create_app(context: Context) -> FastAPI:
    app = FastAPI(title="evoprune", version=version("evoprune"), redoc_url=None)
    app.state.context = context
    app.add_middleware(LocalOnly)
    answer_errors(app)
    for routes in (files, jobs, events, artifacts):
        app.include_router(routes.router, responses={"4XX": {"model": Problem, "description": "An RFC 9457 problem"}})

    @app.get("/healthz", tags=["probes"])
    def health() -> dict[str, str]:
        """The process answers."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["probes"])
    def readiness() -> dict[str, str]:
        """The database answers too."""
        context.files.page(None, 1)
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    def front_page() -> RedirectResponse:
        return RedirectResponse("/docs")

    return app
