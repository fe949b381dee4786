"""Bounds the requests, memory and threads that the server gives out, so that overload is a quick 429."""

import asyncio
import contextlib
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from s1rt.runtime.errors import RequestError

SMALL_BYTES = 2**16
"""A body or reply of up to this size always has room. A connection's own buffer is as large."""
SLOW_SECONDS = 1.0
"""A transfer that needs this long for `SMALL_BYTES` gives up its memory to any request that needs it."""
_UNPACED_BYTES = 2**20
_BYTES_PER_SECOND = 100 * 2**20
"""For all transfers together, after the first MiB of each. Unpaced, a few would fill the event loop."""


class Slots:
    """A limited number of places. A request that finds none is refused at once."""

    def __init__(self, limit: int, what: str) -> None:
        self.used = 0
        self._limit = limit
        self._refusal = f"The server is busy with {limit} {what}. Try again shortly."
        self._lock = threading.Lock()  # an app may be driven by several event loops

    def check(self) -> None:
        if self.used >= self._limit:
            raise RequestError(429, self._refusal)

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        with self._lock:
            self.check()
            self.used += 1
        try:
            yield
        finally:
            with self._lock:
                self.used -= 1


@dataclass(frozen=True)
class _Transfer:
    upload_bytes: float | None
    """The length that an upload declared, or 0. None for a reply."""
    stop: Callable[[], object]


class ByteBudget:
    """The memory for large bodies and replies.

    Clients that stall cannot keep others out with it: a request that finds no room evicts slow transfers,
    and unfinished uploads that are larger than itself, oldest first.
    """

    def __init__(self, limit: int) -> None:
        self.moved_at = 0.0
        """When a client last sent some of a body, or read some of a large reply."""
        self._paced_until = 0.0
        self._limit = limit
        self._large: dict[Reservation, None] = {}  # oldest first
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        with self._lock:
            return sum(reservation.size for reservation in self._large)

    def grow(self, reservation: "Reservation", size: int) -> None:
        """Let a reservation hold `size` bytes, or raise a 429."""
        with self._lock:
            if size > SMALL_BYTES and not reservation.evicted:
                self._make_room(reservation, size)
                self._large[reservation] = None
            reservation.size = size

    async def pace(self, size: int) -> None:
        now = time.monotonic()
        self._paced_until = max(now, self._paced_until) + size / _BYTES_PER_SECOND
        await asyncio.sleep(self._paced_until - now)

    def release(self, reservation: "Reservation") -> None:
        with self._lock:
            self._large.pop(reservation, None)

    def _make_room(self, reservation: "Reservation", size: int) -> None:
        others = [other for other in self._large if other is not reservation]
        lacking = size + sum(other.size for other in others) - self._limit
        whole = max(size, (reservation.moving and reservation.moving.upload_bytes) or 0)
        victims = []
        for other in others:
            if lacking <= 0:
                break
            moving = other.moving
            if moving and (other.slow or (moving.upload_bytes is not None and other.size > whole)):
                victims.append((other, moving))
                lacking -= other.size
        if lacking > 0:
            raise RequestError(429, "The server is busy with large bodies. Try again shortly.")
        for other, moving in victims:
            del self._large[other]
            other.evicted = True
            moving.stop()


class Reservation:
    """The bytes of one body or reply. Close it to give them back."""

    def __init__(self, budget: ByteBudget) -> None:
        self.size = 0
        self.moving: _Transfer | None = None
        self.evicted = False
        self._budget = budget
        self._moved_bytes, self._progress_at = 0, time.monotonic()

    @property
    def slow(self) -> bool:
        return time.monotonic() - self._progress_at >= SLOW_SECONDS

    async def moved(self, size: int) -> None:
        """Record that the client has sent or read some bytes, and wait for the turn to move more."""
        self._budget.moved_at = now = time.monotonic()
        before, self._moved_bytes = self._moved_bytes, self._moved_bytes + size
        if before // SMALL_BYTES < self._moved_bytes // SMALL_BYTES:
            self._progress_at = now
        if self._moved_bytes > _UNPACED_BYTES:
            await self._budget.pace(size)

    def take(self, size: int) -> None:
        self._budget.grow(self, self.size + size)

    def close(self) -> None:
        self._budget.release(self)

    @contextlib.asynccontextmanager
    async def transfer(self, seconds: float, upload_bytes: float | None = None) -> AsyncIterator[None]:
        """Wait on the client. Raise `TimeoutError` after `seconds`, or when the reservation is evicted."""
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(seconds) as timeout:

            def expire() -> None:
                with contextlib.suppress(RuntimeError):  # the transfer has just ended
                    timeout.reschedule(0)

            self.moving = _Transfer(upload_bytes, lambda: loop.call_soon_threadsafe(expire))
            try:
                yield
            finally:
                self.moving = None
        if self.evicted:
            raise TimeoutError


T = TypeVar("T")


class Lane:
    def __init__(self, max_bytes: int, threads: int) -> None:
        self.max_bytes = max_bytes
        self._threads = threads
        self._pool = self._new_pool()

    async def run(self, work: Callable[[], T]) -> T:
        """Do some work in a thread. Cancelling drops it if it has not begun, and otherwise waits for it."""
        future = self._pool.submit(_without_frames, work)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if not future.cancel():
                with contextlib.suppress(Exception):
                    await asyncio.wrap_future(future)
            raise

    def stop(self) -> None:
        """Wait for the threads to end. More work would start new ones, as an app may be served again."""
        pool, self._pool = self._pool, self._new_pool()
        pool.shutdown()

    def _new_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._threads, "s1rt-http")


def make_lanes() -> tuple[Lane, Lane, Lane]:
    """Make the small, medium and large lanes. Planning takes many times a body's size, so threads are few."""
    return Lane(2**14, threads=4), Lane(2**20, threads=3), Lane(sys.maxsize, threads=1)


def _without_frames(work: Callable[[], T]) -> T:
    """Raise a refusal afresh: its traceback would hold the parsed body until the next full collection."""
    try:
        return work()
    except RequestError as error:
        status, detail = error.status, error.detail
    raise RequestError(status, detail)
