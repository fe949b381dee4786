"""The threads that parse, plan and score, in lanes by size, so that small work never queues behind large."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from s1rt.runtime.errors import RequestError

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
