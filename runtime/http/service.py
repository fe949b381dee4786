"""Takes an HTTP request to its answer: read, admit, plan, run, respond."""

import asyncio
import hmac
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.families.contract import Family
from s1rt.runtime.http import bodies
from s1rt.runtime.http.admission import Quota
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Planner

BODY_TIMEOUT = 30.0
_LARGEST_BODIES = 16
"""The bodies in memory may together be as large as this many of the largest."""
_THREADS = 4
"""Threads that parse, plan and score. Parsed JSON can take thirty times its bytes, so they are few."""

State = Literal["loading", "ready", "failed"]
T = TypeVar("T")


class Service:
    """Answers requests for one model. It starts before the model loads, and early requests wait for it."""

    def __init__(
        self,
        family: Family[Planner],
        planner: Planner,
        *,
        max_queue: int,
        name: str | None = None,
        api_key: str | None = None,
        body_timeout: float = BODY_TIMEOUT,
    ) -> None:
        self.api = family.make_api(planner, name)
        self.card = planner.card
        if api_key is None:
            api_key = os.environ.get("S1RT_API_KEY") or self.api.api_key
        if not self.api.name.strip():
            raise S1rtError("The served name is blank. Give one, or leave it out for the model's own.")
        if api_key is not None and not api_key.strip():
            raise S1rtError("The API key is blank. Give one, or leave it out to serve without a key.")
        if not body_timeout > 0:
            raise S1rtError(f"The body timeout must be more than 0 seconds, not {body_timeout}.")
        self._key = None if api_key is None else os.fsencode(api_key.strip())
        self._body_timeout = body_timeout
        self.request_slots = Quota(
            max_queue, f"The server is busy with {max_queue} requests. Try again shortly."
        )
        self._bytes = Quota(
            _LARGEST_BODIES * self.api.max_body_bytes,
            "The server is busy with large bodies. Try again shortly.",
        )
        self._threads = _thread_pool()
        self._loaded: Future[Model[Planner] | None] = Future()
        self._loaded.set_running_or_notify_cancel()  # so that no waiting request can cancel it for the rest

    def start(self, model: Model[Planner] | None) -> None:
        """Hand over the model, or None if it did not load."""
        self._loaded.set_result(model)

    def stop_threads(self) -> None:
        """Wait for the worker threads to end. Another request would start new ones, as an app may restart."""
        threads, self._threads = self._threads, _thread_pool()
        threads.shutdown()

    @property
    def model(self) -> Model[Planner] | None:
        return self._loaded.result() if self._loaded.done() else None

    @property
    def state(self) -> State:
        if not self._loaded.done():
            return "loading"
        return "ready" if self.model and self.model.healthy else "failed"

    @property
    def needs_key(self) -> bool:
        return self._key is not None

    def check_key(self, request: Request) -> None:
        if self._key is None:
            return
        scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if not hmac.compare_digest(given.strip(), self._key) or scheme.lower() != b"bearer":
            raise RequestError(401, "Missing or invalid API key")

    async def answer(self, request: Request) -> Response:
        """Answer a request. Raise `RequestError` to refuse it, and `ClientDisconnect` if the client left."""
        self.check_key(request)
        limit, encoding = self.api.max_body_bytes, bodies.encoding_of(request.headers)
        bodies.check_headers(request.headers, limit)
        self.api.check_headers(request.headers)
        self.request_slots.check(1)
        with self._bytes.reserve() as take_bytes, self.request_slots.reserve() as take_slots:
            # The slot is taken only after the upload, so that stalled uploads cannot fill the server.
            body = await bodies.read(request, limit, self._body_timeout, take_bytes)
            take_slots(1)
            disconnected = asyncio.create_task(_disconnection(request))
            try:
                # A thread cannot be stopped, so the request keeps its slot until it is planned.
                plan = await self._in_thread(lambda: self.api.plan(bodies.decode(body, encoding, limit)))
                model = self.model or await _cancel_on_disconnect(
                    disconnected, lambda: asyncio.wrap_future(self._loaded)
                )
                if not (model and model.healthy):
                    raise RequestError(503, "The model is not running. The server's log says why.")
                logits = await _cancel_on_disconnect(disconnected, lambda: model.run_async(plan))
                return await self._in_thread(lambda: JSONResponse(plan.respond(logits)))
            finally:
                disconnected.cancel()

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


def _thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "s1rt-http")


async def _disconnection(request: Request) -> None:
    if (await request.receive())["type"] != "http.disconnect":
        await asyncio.Event().wait()  # a middleware is replaying the body, so no disconnect can be seen


async def _cancel_on_disconnect(disconnected: asyncio.Task[None], start: Callable[[], Awaitable[T]]) -> T:
    """Await some work, which is cancelled, or never started, if the client disconnects."""
    if disconnected.done():
        raise ClientDisconnect
    work = asyncio.ensure_future(start())
    try:
        await asyncio.wait((work, disconnected), return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise ClientDisconnect
        return work.result()
    finally:
        work.cancel()
