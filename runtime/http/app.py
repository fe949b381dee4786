"""The FastAPI app: routes, error responses and headers."""

import contextlib
import logging
import traceback
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import TypeAlias

import msgspec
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
from s1rt.runtime.files.text import Json, valid_unicode
from s1rt.runtime.http.access_log import REQUEST_ID_HEADERS, RequestRecord, log_access, open_access_log
from s1rt.runtime.http.metrics import Metrics
from s1rt.runtime.http.openapi import ListedModel, Models, describe
from s1rt.runtime.http.routes import ROUTES
from s1rt.runtime.http.service import Service
from s1rt.runtime.http.settings import BODY_TIMEOUT, ServerSettings
from s1rt.runtime.loading import load
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Planner

ModelOrBundle: TypeAlias = Model[Planner] | str | PathLike[str]

_MODELS = "/v1/models"
_CLIENT_LEFT = 499
_ADVICE = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
}
_log = logging.getLogger("s1rt")


def create_app(
    model: ModelOrBundle | Mapping[str, ModelOrBundle],
    backend: BackendChoice = "auto",
    *,
    name: str | None = None,
    api_key: str | Sequence[str] | None = None,
    body_timeout: float = BODY_TIMEOUT,
    device: int | None = None,
    deadline: float | None = None,
    max_request_tokens: int | None = None,
    access_log: bool = False,
) -> FastAPI:
    """Create the System One API for a loaded model, for a bundle, or for several of either by served name.

    Bundles are first loaded on `backend` and `device`. The app needs no lifespan events, so it can be mounted
    in another. A model that it loaded is closed at shutdown, or else when the process exits; one that it was
    given stays the caller's to close. The other arguments are the options of `s1rt serve`.
    """
    if isinstance(model, Mapping) and name is not None:
        raise S1rtError("The mapping's keys are the served names. Leave `name` out.")
    keys = [api_key] if isinstance(api_key, str) else api_key
    if keys is not None and not keys:
        raise S1rtError("The list of API keys is empty. Give one, or leave it out to serve without a key.")
    settings = ServerSettings(keys or (), None, body_timeout, deadline, max_request_tokens, access_log)
    given = list(model.items()) if isinstance(model, Mapping) else [(name, model)]
    with contextlib.ExitStack() as stack:
        models = [(served, _loaded(each, backend, device, stack)) for served, each in given]
        apis = [family_named(each.family).make_api(each.planner, served) for served, each in models]
        service = Service(apis, [each.max_queue for _, each in models], settings)
        service.models.start([each for _, each in models])
        owned = stack.pop_all()

    @contextlib.asynccontextmanager
    async def closing(_: FastAPI) -> AsyncIterator[None]:
        yield
        await run_in_threadpool(service.stop_threads)
        await run_in_threadpool(owned.close)

    return SystemOneApp(service, closing)


def _loaded(
    model: ModelOrBundle, backend: BackendChoice, device: int | None, owned: contextlib.ExitStack
) -> Model[Planner]:
    if not isinstance(model, Model):
        return owned.enter_context(load(model, backend, device=device or 0))
    if backend not in ("auto", model.backend):
        raise S1rtError(f"The model already runs on {model.backend}. Give a bundle to choose {backend}.")
    if device is not None:
        raise S1rtError("The model is already loaded. Give a bundle to choose its device.")
    return model


class SystemOneApp(FastAPI):
    """The routes. Each is a coroutine that does no heavy work, so that probes are answered under load."""

    def __init__(self, service: Service, lifespan: Lifespan[FastAPI] | None = None) -> None:
        super().__init__(title=", ".join(service.models.names), redoc_url=None, lifespan=lifespan)
        self._service, self._served_models = service, service.models
        self._metrics = Metrics(service)
        if service.settings.access_log:
            open_access_log()
        for path in ROUTES:
            self.add_route(path, partial(self._answer, path), methods=["POST"], name=path)
        self.add_api_route(_MODELS, self._models)
        for path, probe in (
            ("/health", self._health),
            ("/ready", self._ready),
            ("/metrics", self._metrics_page),
        ):
            self.add_api_route(path, probe, methods=["GET", "HEAD"])

    def openapi(self) -> Json:
        return describe(self._service)

    async def _answer(self, path: str, request: Request) -> Response:
        record = RequestRecord.of(request, path)
        try:
            response = await self._service.answer(request, record)
        except RequestError as error:
            response = self._refusal(error, record)
            error.__traceback__ = None  # its frames hold the plan, in a cycle
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_LEFT)
        except HTTPException:  # from the app that this one is mounted in, such as its own limit on bodies
            raise
        except Exception as error:
            _log.error("Request %s failed: %s", record.request_id, _without_request_text(error))
            response = self._refusal(
                RequestError(500, "The model failed. The server's log says why."), record
            )
        self._metrics.observe(record, response.status_code)
        return self._finish(response, record)

    async def _models(self, request: Request) -> Response:
        record = RequestRecord.of(request, _MODELS)
        try:
            record.key = self._service.keys.check(request.headers)
        except RequestError as error:
            return self._finish(self._refusal(error, record), record)
        loaded = {each.name: (each.model.digest, each.model.verdict) for each in self._served_models.served}
        cards = [
            ListedModel(api.name, card.release_date, card.description, *loaded.get(api.name, ("", None)))
            for api in self._served_models.apis
            for card in [api.planner.card]
        ]
        listing = Models(cards, self._served_models.last_reload)
        return self._finish(JSONResponse(msgspec.to_builtins(listing)), record)

    async def _health(self) -> Response:
        """Answer in the first model's form, for all the models."""
        state, body = self._served_models.state, self._served_models.apis[0].health
        if state == "ready":
            return JSONResponse(body)
        if state == "loading":
            return JSONResponse(body | {"status": state})
        failures = [
            f"{each.name}: {why}"
            for each in self._served_models.served
            if (why := each.model.scheduler.failure)
        ]
        reason = " ".join(failures) or "A model did not load. The server's log says why."
        return JSONResponse(body | {"status": state, "reason": valid_unicode(reason)}, 503)

    async def _ready(self) -> Response:
        ready = self._served_models.state == "ready"
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    async def _metrics_page(self) -> Response:
        return Response(self._metrics.page(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _refusal(self, error: RequestError, record: RequestRecord) -> Response:
        api = record.served.api if record.served else self._served_models.apis[0]
        return JSONResponse(api.error_body(error), error.status, _ADVICE.get(error.status))

    def _finish(self, response: Response, record: RequestRecord) -> Response:
        response.headers.update(dict.fromkeys(REQUEST_ID_HEADERS, record.request_id))
        if record.served:
            response.headers["x-model-digest"] = record.served.model.digest
        if self._service.settings.access_log:
            log_access(record, response.status_code)
        return response


def _without_request_text(error: Exception) -> str:
    """Describe an error for the log. Only a backend's message is shown, as others may quote the request."""
    if isinstance(error, BackendError):
        return str(error)
    return f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__))}"
