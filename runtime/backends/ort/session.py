"""The one way in which s1rt imports ONNX Runtime, gives it a graph, and hears of its errors."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from s1rt.runtime.errors import BackendError, require

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions


def onnx_runtime(extra: str = "cpu") -> ModuleType:
    # Without this, ONNX Runtime 1.32 reports to its makers from any process that lives for some seconds.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return require("onnxruntime", extra)


def open_session(
    path: Path,
    weights: Sequence[Path],
    options: "SessionOptions",
    provider: str | tuple[str, dict[str, str]],
    rewritten: bytes | None = None,
) -> "InferenceSession":
    """Load the graph at `path`, or a rewritten form of it, whose external data lies in `weights`.

    ONNX Runtime 1.32 follows a symbolic link to weights only into the folder of the graph's real file, which
    suffices for the Hub's cache. Other linked weights are handed over in memory, and it copies them.
    """
    with failing_as_backend_error(f"load {path}"):
        folders = {file.resolve().parent for file in weights}
        # It takes a path for UTF-8, whatever the locale.
        by_path = rewritten is None and str(path).isascii() and folders <= {path.resolve().parent}
        if not by_path and folders <= {path.parent.resolve()}:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", bytes(path.parent)
            )
        elif not by_path:
            mapped = [np.memmap(file, mode="r") for file in weights]
            options.add_external_initializers_from_files_in_memory(
                [file.name for file in weights], mapped, [len(content) for content in mapped]
            )
        graph = str(path) if by_path else rewritten or path.read_bytes()
        return onnx_runtime().InferenceSession(graph, options, providers=[provider], enable_fallback=0)


@contextlib.contextmanager
def failing_as_backend_error(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise BackendError(f"ONNX Runtime could not {action}: {error}") from error
