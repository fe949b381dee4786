"""Collects what TensorRT's builder logs."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Literal

from s1rt.runtime.backends.tensorrt.library import Library

if TYPE_CHECKING:
    import tensorrt_rtx as trt


class Log:
    """Collects what TensorRT logs, from any thread. Its calls fail with a bare None or False, and log why."""

    def __init__(self, library: Library, level: Literal["ERROR", "INFO", "VERBOSE"]) -> None:
        base = library.api.ILogger
        threshold = int(getattr(base.Severity, level))
        self._error = int(base.Severity.ERROR)
        self._lines: list[tuple[int, str]] = []
        self._lock = threading.Lock()

        def log(_: object, severity: trt.ILogger.Severity, message: str) -> None:
            if int(severity) <= threshold:
                with self._lock:
                    self._lines.append((int(severity), message))

        self.logger: trt.ILogger = type("Logger", (base,), {"log": log})()

    def drain(self, *, errors_only: bool = False) -> list[str]:
        """The lines since the last call."""
        with self._lock:
            lines, self._lines = self._lines, []
        return [line for severity, line in lines if not errors_only or severity <= self._error]

    def explained(self, failure: str) -> str:
        """A sentence about a failed call, followed by the last errors that TensorRT logged."""
        errors = self.drain(errors_only=True)[-5:]
        return f"{failure}. TensorRT says: {' | '.join(errors)}" if errors else f"{failure}."
