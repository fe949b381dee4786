"""Reads a request's body and undoes its compression, within limits on size and time."""

import sys
import zlib
from collections.abc import Mapping

from starlette.requests import Request

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.api import media_type
from s1rt.runtime.http.admission import Reservation

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ENCODINGS = ("identity", "gzip", "x-gzip", "zstd")
_MAX_FRAMES = 64
"""Each one costs a copy of the rest of the body. Clients send one."""


def check_headers(headers: Mapping[str, str], limit: int) -> None:
    if media_type(headers).startswith("multipart/"):
        raise RequestError(
            415,
            "Multipart bodies are not supported. Send application/json; "
            "a model that reads screenshots takes its image as a data URL in state.image.",
        )
    if encoding_of(headers) not in _ENCODINGS:
        raise RequestError(415, "This Content-Encoding is not supported. Send gzip, zstd or plain JSON.")
    if _declared_length(headers) > limit:
        raise too_large(limit)


def _declared_length(headers: Mapping[str, str]) -> float:
    length = headers.get("content-length", "")
    return float(length) if length.isdecimal() else 0  # int() refuses very long numbers


def encoding_of(headers: Mapping[str, str]) -> str:
    return headers.get("content-encoding", "").strip().lower() or "identity"


async def read(request: Request, limit: int, seconds: float, reservation: Reservation) -> list[bytes]:
    """Read the body as it was sent, counting it in `reservation`. Joining the chunks is work for a thread."""
    chunks: list[bytes] = []
    try:
        async with reservation.transfer(seconds, _declared_length(request.headers)):
            async for chunk in request.stream():
                if reservation.size + len(chunk) > limit:
                    raise too_large(limit)
                reservation.take(len(chunk))
                chunks.append(chunk)
                await reservation.moved(len(chunk))
    except BaseException as error:
        chunks.clear()  # the traceback would keep them
        if not isinstance(error, TimeoutError):
            raise
        late = "while the server needed its memory" if reservation.evicted else f"within {seconds:g} seconds"
        raise RequestError(408, f"The body did not arrive {late}. Send it again.") from None
    return chunks


def decode(body: bytes, encoding: str, limit: int) -> bytes:
    """Undo gzip or zstd, stopping one byte over `limit` whatever it would expand to."""
    frames, room = [], limit
    for _ in range(_MAX_FRAMES):
        frame = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(zlib.MAX_WBITS | 16)
        try:
            frames.append(frame.decompress(body, room + 1))
        except (zlib.error, zstd.ZstdError) as error:
            raise RequestError(400, f"The body is not valid {encoding} ({error}).") from error
        if (room := room - len(frames[-1])) < 0:
            raise too_large(limit)
        if not frame.eof:
            raise RequestError(400, f"The {encoding} body is cut short.")
        if not (body := frame.unused_data):
            return b"".join(frames)
    raise RequestError(400, f"The {encoding} body has more than {_MAX_FRAMES} frames. Compress it in one.")


def too_large(limit: int) -> RequestError:
    return RequestError(413, f"A body may have {limit:,} bytes, as sent and once decompressed. Send less.")
