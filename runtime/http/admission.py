"""Bounds what the server holds at once, so that overload is a quick 429 and memory stays flat."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from s1rt.runtime.errors import RequestError


class Allowance:
    """An amount that requests borrow from. Nothing waits for it."""

    def __init__(self, limit: int, refusal: str) -> None:
        self.used = 0
        self._limit = limit
        self._refusal = refusal
        self._lock = threading.Lock()  # an app may be driven by several event loops

    def check(self, amount: int) -> None:
        if self.used + amount > self._limit:
            raise RequestError(429, self._refusal)

    @contextlib.contextmanager
    def loan(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that borrows an amount or raises a 429. All of it returns at the block's end."""
        borrowed = 0

        def borrow(amount: int) -> None:
            nonlocal borrowed
            with self._lock:
                self.check(amount)
                self.used += amount
            borrowed += amount

        try:
            yield borrow
        finally:
            with self._lock:
                self.used -= borrowed
