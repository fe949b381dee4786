"""Takes an HTTP request to its answer: read, admit, plan, run, respond."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from s1rt.runtime.api.json_checks import MAX_BODY_VALUES, holds_too_many_values
from s1rt.runtime.errors import RequestError
from s1rt.runtime.execution.jobs import Job
from s1rt.runtime.execution.steps import Done, Steps, advance
from s1rt.runtime.families.api import Api
from s1rt.runtime.files.text import Json
from s1rt.runtime.http import bodies, replies
from s1rt.runtime.http.access_log import RequestRecord
from s1rt.runtime.http.admission import ByteBudget, Lane, Reservation, Slots, make_lanes
from s1rt.runtime.http.keys import ApiKeys
from s1rt.runtime.http.models import Served, ServedModels, not_running, route
from s1rt.runtime.http.routes import ROUTES
from s1rt.runtime.http.settings import ServerSettings
from s1rt.runtime.plan import Planner
from s1rt.scoring.arrays import Floats

BUDGET_BYTES = 96 * 2**20
"""For the large bodies and replies in memory, unless a model takes bodies of over a quarter of it."""


@dataclass(frozen=True, eq=False)
class _Upload:
    headers: Mapping[str, str]
    chunks: list[bytes]
    reservation: Reservation
    limit: int


@dataclass(frozen=True, eq=False)
class _Planned:
    served: Served
    steps: Steps[Json]
    first: Job | bytes
    """The first job to run, or the reply if there is none."""


class Service:
    """Answers requests. It starts before the models load, and early requests wait for them."""

    def __init__(
        self, apis: Sequence[Api[Planner]], max_queues: Sequence[int], settings: ServerSettings
    ) -> None:
        self.models = ServedModels(apis, settings.max_request_tokens)
        self.settings = settings
        self.keys = ApiKeys(settings.api_keys, settings.api_key_file, (api.api_key for api in apis))
        self.slots = Slots(sum(max_queues), "requests")
        # They leave a quarter of every model's queue to the small ones.
        self._large_slots = Slots(min(max_queues) - min(max_queues) // 4, "large requests")
        self.budget = ByteBudget(max(BUDGET_BYTES, 4 * self._max_body_bytes))
        self._lanes = make_lanes()

    def stop_threads(self) -> None:
        for lane in self._lanes:
            lane.stop()

    async def answer(self, request: Request, record: RequestRecord) -> Response:
        """Answer a request. Raise `RequestError` to refuse it, and `ClientDisconnect` if the client left."""
        if len(served := self.models.served) == 1:
            record.served = served[0]
        record.key = self.keys.check(request.headers)
        limit = self._max_body_bytes
        bodies.check_headers(request.headers, limit)
        if len(apis := self.models.apis) == 1:
            apis[0].check_headers(request.headers)
        self.slots.check()
        with contextlib.ExitStack() as stack:
            reservation = stack.enter_context(contextlib.closing(Reservation(self.budget)))
            chunks = await bodies.read(request, limit, self.settings.body_timeout, reservation)
            stack.callback(chunks.clear)
            record.body_bytes = reservation.size
            stack.enter_context(self.slots.take())  # only now, so that stalled uploads hold none
            held = stack.pop_all()
        work = asyncio.create_task(
            self._work(_Upload(request.headers, chunks, reservation, limit), record, held)
        )
        # A thread cannot be stopped, so work that is dropped keeps what it holds until it has really ended.
        work.add_done_callback(lambda _: held.close())
        content = await _while_wanted(work, request, self.settings.deadline)
        return replies.reply_with(content, self.budget, self.settings.body_timeout)

    @property
    def _max_body_bytes(self) -> int:
        return max(api.max_body_bytes for api in self.models.apis)

    async def _work(self, upload: _Upload, record: RequestRecord, held: contextlib.ExitStack) -> bytes:
        await self.models.wait_until_loaded()
        models = held.enter_context(self.models.lease())
        small, medium, _ = self._lanes
        # Only decompressing a body tells its size, so it moves on until a lane is wide enough.
        for lane in self._lanes:
            if lane is medium:
                held.enter_context(self._large_slots.take())
            if upload.reservation.size <= lane.max_bytes and (
                planned := await lane.run(partial(self._plan, upload, lane, models, record))
            ):
                break
        assert planned
        model, step = planned.served.model, planned.first
        while isinstance(step, Job):
            if step.long and lane is small:
                held.enter_context(self._large_slots.take())
                lane = medium
            if not model.healthy:
                raise not_running()
            logits = await asyncio.wrap_future(model.scheduler.enqueue(step, overlap=True))
            step = await lane.run(
                partial(self._advance, planned.steps, logits, record, large=lane is not small)
            )
        return step

    def _plan(
        self, upload: _Upload, lane: Lane, models: Sequence[Served], record: RequestRecord
    ) -> _Planned | None:
        """Decompress, route and plan a body. Return None if it turns out too large for the lane."""
        chunks = upload.chunks
        if (encoding := bodies.encoding_of(upload.headers)) != "identity":
            try:
                chunks[:] = [bodies.decode(b"".join(chunks), encoding, min(lane.max_bytes, upload.limit))]
            except RequestError as error:
                if error.status == 413 and lane.max_bytes < upload.limit:
                    return None
                raise
            upload.reservation.take(
                max(0, len(chunks[0]) - upload.reservation.size)
            )  # the plan will hold the text
        if holds_too_many_values(*chunks):
            raise RequestError(413, f"A body may hold {MAX_BODY_VALUES:,} JSON values. Send fewer.")
        raw = b"".join(chunks)
        chunks.clear()
        served, body = route(models, raw)
        record.served = served
        if upload.reservation.size > served.api.max_body_bytes:
            raise bodies.too_large(served.api.max_body_bytes)
        served.api.check_headers(upload.headers)
        steps = ROUTES[record.route](served, body, record)
        del body
        return _Planned(served, steps, self._advance(steps, None, record, large=lane is not self._lanes[0]))

    def _advance(
        self, steps: Steps[Json], logits: list[Floats] | None, record: RequestRecord, *, large: bool
    ) -> Job | bytes:
        """Take a request to its next job, or to its reply."""
        assert record.served
        step = advance(steps, logits)
        if isinstance(step, Done):
            return replies.encode(step.result, large=large)
        job = record.served.model.scheduler.prepare(step)
        record.job, record.tokens = record.job or job, (record.tokens or 0) + job.tokens
        if (cap := self.settings.max_request_tokens) and record.tokens > cap:
            raise RequestError(
                413, f"The request needs {record.tokens:,} tokens, and this server allows {cap:,}. Send less."
            )
        return job


async def _while_wanted(work: asyncio.Task[bytes], request: Request, deadline: float | None) -> bytes:
    """Await some work, and cancel it at the deadline or when the client disconnects."""
    disconnected = asyncio.create_task(_disconnection(request))
    try:
        await asyncio.wait((work, disconnected), timeout=deadline, return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            return work.result()
        if disconnected.done():
            raise ClientDisconnect
        raise RequestError(504, f"There was no answer within {deadline:g} seconds. Send less, or try again.")
    finally:
        work.cancel()
        disconnected.cancel()


async def _disconnection(request: Request) -> None:
    if (await request.receive())["type"] != "http.disconnect":
        await asyncio.Event().wait()  # a middleware is replaying the body, so no disconnect can be seen
