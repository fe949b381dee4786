"""Writes replies, so that neither a large one nor a client that does not read it holds up others."""

import contextlib
import io
import json
import logging

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from s1rt.runtime.files.text import Json
from s1rt.runtime.http.admission import SMALL_BYTES, ByteBudget, Reservation

_JSON = "application/json"
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
_log = logging.getLogger("s1rt")


def encode(response: Json, *, large: bool) -> bytes:
    """Write a response as JSON. A large one is written in pieces, between which other threads can run."""
    if not large:
        return _ENCODER.encode(response).encode()
    written = io.BytesIO()
    for piece in _ENCODER.iterencode(response):
        written.write(piece.encode())
    return written.getvalue()


def reply_with(content: bytes, budget: ByteBudget, seconds: float) -> Response:
    if len(content) <= SMALL_BYTES:
        return Response(content, media_type=_JSON)
    reservation = Reservation(budget)
    reservation.take(len(content))
    return _LargeReply(content, reservation, seconds)


class _LargeReply(Response):
    """Goes out as fast as the client reads it, and counts in the budget until it has gone."""

    def __init__(self, content: bytes, reservation: Reservation, seconds: float) -> None:
        super().__init__(content, media_type=_JSON)
        self._reservation, self._seconds = reservation, seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sent, size = 0, len(self.body)
        with contextlib.closing(self._reservation), contextlib.suppress(TimeoutError):
            async with self._reservation.transfer(self._seconds):
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                while sent < size:
                    chunk = self.body[sent : sent + SMALL_BYTES]
                    await send(
                        {"type": "http.response.body", "body": chunk, "more_body": sent + len(chunk) < size}
                    )
                    sent += len(chunk)
                    await self._reservation.moved(len(chunk))
        if sent < size:
            _log.warning(
                "Dropped the reply to request %s: it was read too slowly.", self.headers["x-request-id"]
            )
