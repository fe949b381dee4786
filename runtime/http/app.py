"""The FastAPI app: routes, error responses and request ids."""

import contextlib
import logging
import re
import time
import traceback
import uuid
from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from os import PathLike

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Lifespan

from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.errors import BackendError, RequestError, S1rtError
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.files.text import Json
from s1rt.runtime.http.metrics import Metrics
from s1rt.runtime.http.openapi import describe
from s1rt.runtime.http.service import BODY_TIMEOUT, Service
from s1rt.runtime.loading import load
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Planner

_REQUEST_IDS = ("x-typesafe-request-id", "x-request-id")
_HARMLESS_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")
_CLIENT_LEFT = 499
_ADVICE = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
}
_log = logging.getLogger("s1rt")


def create_app(
    model: Model[Planner] | str | PathLike[str],
    backend: BackendChoice = "auto",
    *,
    name: str | None = None,
    api_key: str | None = None,
    body_timeout: float = BODY_TIMEOUT,
    device: int | None = None,
) -> FastAPI:
    """Create the System One API for a loaded model, or for a bundle, which it first loads on `backend`.

    The app needs no lifespan events, so it can be mounted in another. A model that it loaded is closed at
    shutdown, or else when the process exits; one that it was given stays the caller's to close.
    `name` and `api_key` default to the environment's settings, and `device`, the GPU's number, to 0.
    """
    if isinstance(model, Model) and backend not in ("auto", model.backend):
        raise S1rtError(f"The model already runs on {model.backend}. Give a bundle to choose {backend}.")
    if isinstance(model, Model) and device is not None:
        raise S1rtError("The model is already loaded. Give a bundle to choose its device.")
    loaded = model if isinstance(model, Model) else load(model, backend, device=device or 0)
    service = Service(
        family_named(loaded.family),
        loaded.planner,
        max_queue=loaded.max_queue,
        name=name,
        api_key=api_key,
        body_timeout=body_timeout,
    )
    service.start(loaded)

    @contextlib.asynccontextmanager
    async def closing(_: FastAPI) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(service.stop_threads)
        if loaded is not model:
            await run_in_threadpool(loaded.close)

    return SystemOneApp(service, closing)


class SystemOneApp(FastAPI):
    """The routes. Each is a coroutine that does no heavy work, so that probes are answered under load."""

    def __init__(self, service: Service, lifespan: Lifespan[FastAPI] | None = None) -> None:
        super().__init__(title=service.api.name, redoc_url=None, lifespan=lifespan)
        self._service = service
        self._metrics = Metrics(service)
        self.add_api_route("/v1/systemone", self._system_one, methods=["POST"])
        self.add_api_route("/v1/models", self._models)
        self.add_api_route("/health", self._health)
        self.add_api_route("/ready", self._ready)
        self.add_api_route("/metrics", self._metrics_page)

    def openapi(self) -> Json:
        return describe(self._service)

    async def _system_one(self, request: Request) -> Response:
        started, request_id = time.perf_counter(), _request_id(request)
        try:
            response = await self._service.answer(request)
        except RequestError as error:
            response = self._refusal(error)
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_LEFT)
        except HTTPException:  # from the app that this one is mounted in, such as its own limit on bodies
            raise
        except Exception as error:
            _log.error("Request %s failed: %s", request_id, _without_request_text(error))
            response = self._refusal(RequestError(500, "The model failed. The server's log says why."))
        self._metrics.observe(response.status_code, time.perf_counter() - started)
        return _identified(response, request_id)

    async def _models(self, request: Request) -> Response:
        try:
            self._service.check_key(request)
        except RequestError as error:
            return _identified(self._refusal(error), _request_id(request))
        card = replace(self._service.card, name=self._service.api.name)
        return _identified(JSONResponse({"models": [asdict(card)]}), _request_id(request))

    async def _health(self) -> Response:
        state, body = self._service.state, self._service.api.health
        if state == "ready":
            return JSONResponse(body)
        return JSONResponse(body | {"status": state}, 200 if state == "loading" else 503)

    async def _ready(self) -> Response:
        ready = self._service.state == "ready"
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    async def _metrics_page(self) -> Response:
        return Response(self._metrics.page(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _refusal(self, error: RequestError) -> Response:
        return JSONResponse(self._service.api.error_body(error), error.status, _ADVICE.get(error.status))


def _request_id(request: Request) -> str:
    given = (request.headers.get(header, "") for header in _REQUEST_IDS)
    return next(filter(_HARMLESS_ID.fullmatch, given), None) or uuid.uuid4().hex


def _identified(response: Response, request_id: str) -> Response:
    response.headers.update(dict.fromkeys(_REQUEST_IDS, request_id))
    return response


def _without_request_text(error: Exception) -> str:
    """Describe an error for the log. Only a backend's message is shown, as others may quote the request."""
    if isinstance(error, BackendError):
        return str(error)
    return f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__))}"
