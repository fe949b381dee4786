"""Bounds what the server holds at once, so that overload is a quick 429 and memory stays flat."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from s1rt.runtime.errors import RequestError


class Quota:
    """A limited amount, such as bytes, that requests share. One that would exceed it is refused at once."""

    def __init__(self, limit: int, refusal: str) -> None:
        self.used = 0
        self._limit = limit
        self._refusal = refusal
        self._lock = threading.Lock()  # an app may be driven by several event loops

    def check(self, amount: int) -> None:
        if self.used + amount > self._limit:
            raise RequestError(429, self._refusal)

    @contextlib.contextmanager
    def reserve(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes an amount or raises a 429. All that it took is released on exit."""
        taken = 0

        def take(amount: int) -> None:
            nonlocal taken
            with self._lock:
                self.check(amount)
                self.used += amount
            taken += amount

        try:
            yield take
        finally:
            with self._lock:
                self.used -= taken
