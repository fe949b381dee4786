"""The one way in which s1rt imports ONNX Runtime, and hears of its errors."""

import contextlib
import os
from collections.abc import Iterator
from types import ModuleType

from s1rt.runtime.errors import BackendError, require


def onnx_runtime(extra: str = "cpu") -> ModuleType:
    # Without this, ONNX Runtime 1.32 reports to its makers from any process that lives for some seconds.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return require("onnxruntime", extra)


@contextlib.contextmanager
def failing_as_backend_error(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise BackendError(f"ONNX Runtime could not {action}: {error}") from error
