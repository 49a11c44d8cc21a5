"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from calibrant import __version__
from calibrant.spec import JobSpec
from calibrant.spec.rebuild import Rebuild
from calibrant.system.settings import Settings
from calibrant_api.gateway import Gateway
from calibrant_api.metrics import Metrics
from calibrant_api.problems import MEDIA_TYPE, ProblemDocument, handle_errors
from calibrant_api.routes import (
    artifacts,
    console,
    events,
    jobs,
    models,
    operation,
    rebuilds,
    releases,
    uploads,
)
from calibrant_api.service import Service

_SCHEMAS = "#/components/schemas/{model}"
_PROBLEM = {
    "description": "A problem document",
    "content": {MEDIA_TYPE: {"schema": {"$ref": _SCHEMAS.format(model="ProblemDocument")}}},
}


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            document = get_openapi(title=self.title, version=self.version, routes=self.routes)
            _, unlisted = models_json_schema(
                [(JobSpec, "validation"), (Rebuild, "validation"), (ProblemDocument, "serialization")],
                ref_template=_SCHEMAS,
            )
            document["components"]["schemas"] |= unlisted["$defs"]
            self.openapi_schema = document
        return self.openapi_schema


def create_app(settings: Settings) -> FastAPI:
    service = Service(settings)
    metrics = Metrics(service.ledger)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        service.ledger.close()

    # The stock documentation pages load their scripts from elsewhere.
    app = _Application(
        title="Calibrant", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.state.service, app.state.metrics = service, metrics
    for module in (jobs, events, artifacts, uploads, models, releases, rebuilds, operation, console):
        app.include_router(module.router, responses={"4XX": _PROBLEM, "5XX": _PROBLEM})
    handle_errors(app)
    app.add_middleware(Gateway, service=service, metrics=metrics)
    return app
