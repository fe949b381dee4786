"""Reads a request's body and undoes its compression, within limits on size and time."""

import asyncio
import sys
import zlib
from collections.abc import Callable, Mapping

from starlette.requests import Request

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.api import media_type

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
    length = headers.get("content-length", "")
    if length.isdecimal() and float(length) > limit:  # int() refuses very long numbers
        raise _too_large(limit)


def encoding_of(headers: Mapping[str, str]) -> str:
    return headers.get("content-encoding", "").strip().lower() or "identity"


async def read(request: Request, limit: int, seconds: float, reserve: Callable[[int], None]) -> bytes:
    """Read the body as it was sent. `reserve` is told of each chunk's size, and may refuse it."""
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                if len(body) + len(chunk) > limit:
                    raise _too_large(limit)
                reserve(len(chunk))
                body += chunk
    except TimeoutError:
        raise RequestError(408, f"The body did not arrive within {seconds:g} seconds.") from None
    return bytes(body)


def decode(body: bytes, encoding: str, limit: int) -> bytes:
    """Decompress a body, stopping one byte over `limit` whatever it would expand to."""
    if encoding == "identity":
        return body
    decoded = bytearray()
    for _ in range(_MAX_FRAMES):
        frame = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(zlib.MAX_WBITS | 16)
        try:
            decoded += frame.decompress(body, limit + 1 - len(decoded))
        except (zlib.error, zstd.ZstdError) as error:
            raise RequestError(400, f"The body is not valid {encoding} ({error}).") from error
        if len(decoded) > limit:
            raise _too_large(limit)
        if not frame.eof:
            raise RequestError(400, f"The {encoding} body is cut short.")
        if not (body := frame.unused_data):
            return bytes(decoded)
    raise RequestError(400, f"The {encoding} body has more than {_MAX_FRAMES} frames. Compress it in one.")


def _too_large(limit: int) -> RequestError:
    return RequestError(413, f"A body may have {limit:,} bytes, as sent and once decompressed. Send less.")
