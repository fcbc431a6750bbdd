"""The application."""

from importlib.metadata import version

from fastapi import FastAPI

from evoprune.service.api import artifacts, budgets, checks, events, files, jobs, monitoring, owners
from evoprune.service.api.bodies import SmallBodies
from evoprune.service.api.context import Context
from evoprune.service.api.guard import Guard
from evoprune.service.api.monitoring import Measured, new_registry
from evoprune.service.api.problems import PROBLEM, answer_errors, problem_schema
from evoprune.service.dashboard import routes as dashboard
from evoprune.service.storage.keys import Keys


def create_app(context: Context) -> FastAPI:
    # FastAPI's own pages load their scripts from a public site, onto the origin that stores the API key.
    app = FastAPI(title="evoprune", version=version("evoprune"), docs_url=None, redoc_url=None)
    app.state.context = context
    app.state.registry = new_registry(context.backends.engine)
    # The last one added sees a request first.
    app.add_middleware(SmallBodies, settings=context.backends.settings)
    app.add_middleware(Guard, keys=Keys(context.backends.engine))
    app.add_middleware(Measured, registry=app.state.registry)
    answer_errors(app)
    refusal = {"description": "An RFC 9457 problem", "content": {PROBLEM: {"schema": problem_schema()}}}
    for routes in (files, jobs, checks, budgets, events, artifacts, owners, monitoring):
        app.include_router(routes.router, responses={"4XX": refusal})
    app.include_router(dashboard.router)
    return app
