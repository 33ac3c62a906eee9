"""The application: its routes, its errors and its OpenAPI document."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from master.admission.accounts import READ_ONLY, NewToken
from master.admission.tenancy import Limits
from master.api import accounts, bodies, history, loans, nodes, overview, shapes, shells, shortcuts, workloads
from master.api.context import Context, allow
from master.console import pages
from master.problem import Problem, unavailable
from qosagent import __version__
from qosagent.model.cluster import Report
from qosagent.model.errors import BadInput
from qosagent.model.fields import not_a_name
from qosagent.model.wire import Json
from qosagent.model.workload import Workload

_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")

log = logging.getLogger(__name__)


def _bad_parameter(wrong: Json) -> str:
    name, message = wrong["loc"][-1], f"{wrong['msg']}."
    if wrong["type"] == "string_pattern_mismatch":
        message = "give `next` from the page before." if name == "cursor" else not_a_name(wrong["input"])
    return f"{name}: {message}"


def _problem_for(request: Request, error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, BadInput):
        return Problem("invalid", str(error))
    if isinstance(error, RequestValidationError):
        return Problem("invalid", "\n".join(map(_bad_parameter, error.errors())))
    if isinstance(error, HTTPException):
        kind = "method-not-allowed" if error.status_code == 405 else "not-found"
        return Problem(kind, f"there is no route {request.method} {request.url.path[:200]}. See /openapi.json.")
    return Problem("internal", "the request failed. Please report the master's log.")


async def _refuse(request: Request, error: Exception) -> Response:
    problem = _problem_for(request, error)
    request.scope["qos.context"].metrics.refusals[problem.kind] += 1
    response = bodies.refusal(problem)
    if problem.status == 405:
        routes, scopes = request.app.routes, [{**request.scope, "method": method} for method in _METHODS]
        allowed = (scope["method"] for scope in scopes if any(r.matches(scope)[0] is Match.FULL for r in routes))
        response.headers["Allow"] = ", ".join(allowed)
    return response


class Application(FastAPI):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (route := shortcuts.route_for(scope)):
            return await super().__call__(scope, receive, send)
        request = Request(scope, receive)
        try:
            response = await route(request)
        except Exception as error:
            response = await _refuse(request, error)
            if not isinstance(error, Problem | BadInput):
                log.exception("a request failed")
        return await response(scope, receive, send)

    def openapi(self) -> Json:
        """Adds the bodies, which the routes read themselves."""
        if self.openapi_schema is None:
            components = super().openapi()["components"]
            models = (Workload, Report, NewToken, Limits, shapes.Problem)
            _, found = models_json_schema(
                [(m, "validation") for m in models], ref_template="#/components/schemas/{model}"
            )
            patch = {"type": "object", "description": "Any part of a Workload; null removes a field."}
            components["schemas"] |= found["$defs"] | {"WorkloadPatch": patch}
            components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return self.openapi_schema or {}


def build(context: Context) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        pages.warn_if_missing()
        writing = asyncio.create_task(context.writer.serve())
        yield
        writing.cancel()

    app = Application(
        title="qosmaster",
        version=__version__,
        docs_url=None,  # those pages load scripts from other hosts
        redoc_url=None,
        redirect_slashes=False,
        lifespan=lifespan,
        exception_handlers=dict.fromkeys(
            (Problem, BadInput, RequestValidationError, HTTPException, Exception), _refuse
        ),
    )
    for routes in (workloads, loans, nodes, accounts, overview, history, shells, pages):
        app.router.routes += routes.router.routes  # include_router adds a layer to every request

    @app.get("/healthz", responses={200: {"model": shapes.Health}})
    async def health() -> Response:
        return bodies.reply({"status": "ok"})

    @app.get("/readyz", responses={200: {"model": shapes.Health}, 503: shapes.PROBLEM})
    async def readiness() -> Response:
        """Whether changes can be stored, for a load balancer."""
        if context.writer.outage:
            raise unavailable("see its log")
        if cause := context.starting():
            raise Problem("unavailable", cause, title="The master is starting")
        return bodies.reply({"status": "ok"})

    @app.get("/metrics", response_class=PlainTextResponse, **shapes.gives(s200=None))
    async def metrics(request: Request) -> Response:
        allow(request, READ_ONLY)
        return Response(context.metrics.text(), media_type="text/plain; version=0.0.4")

    return app
