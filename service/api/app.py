"""The application."""

from importlib.metadata import version

from fastapi import FastAPI

from service.api import artifacts, events, files, jobs, monitoring
from service.api.bodies import SmallBodies
from service.api.context import Context
from service.api.guard import Guard
from service.api.monitoring import Measured, new_registry
from service.api.problems import PROBLEM, Problem, answer_errors
from service.dashboard import routes as dashboard
from service.storage.keys import Keys


def create_app(context: Context) -> FastAPI:
    app = FastAPI(title="evoprune", version=version("evoprune"), redoc_url=None)
    app.state.context = context
    app.state.registry = new_registry(context.backends.engine)
    # The last one added sees a request first.
    app.add_middleware(SmallBodies, settings=context.backends.settings)
    app.add_middleware(Guard, keys=Keys(context.backends.engine))
    app.add_middleware(Measured, registry=app.state.registry)
    answer_errors(app)
    refusal = {"description": "An RFC 9457 problem", "content": {PROBLEM: {"schema": Problem.model_json_schema()}}}
    for routes in (files, jobs, events, artifacts, monitoring):
        app.include_router(routes.router, responses={"4XX": refusal})
    app.include_router(dashboard.router)
    return app
