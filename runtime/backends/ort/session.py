"""The one way in which s1rt imports ONNX Runtime, gives it a graph, and hears of its errors."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from s1rt.runtime.errors import BackendError, require
from s1rt.scoring.arrays import Array

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

_log = logging.getLogger("s1rt")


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

    The session gets its own copy of the weights. Given their paths, ONNX Runtime would keep the files mapped,
    and writing over one would then change its answers, or end the process with SIGBUS.
    """
    with failing_as_backend_error(f"load {path}"):
        # The input graph looks up rows of its table as it is, where the others repack their matrices. Using
        # the table in place saves a copy, which ONNX Runtime 1.32 refuses to make of more than 2 GiB.
        in_place = path.name.startswith("input.")
        contents = [_mapped_copy(file) if in_place else np.fromfile(file, np.uint8) for file in weights]
        options.add_external_initializers_from_files_in_memory(
            [file.name for file in weights], contents, [len(content) for content in contents]
        )
        if in_place:
            options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        graph = rewritten or path.read_bytes()
        session = onnx_runtime().InferenceSession(graph, options, providers=[provider], enable_fallback=0)
        session.weights = contents if in_place else None  # they must live as long as the session
        return session


def _mapped_copy(path: Path) -> Array:
    """Map a nameless copy of a file, of which only the pages in use need memory; or else read it whole."""
    try:
        with path.open("rb") as source, tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(source, copy, 2**20)
            copy.flush()
            return np.memmap(copy, mode="r")
    except OSError as error:
        _log.warning("Holding all of %s in memory, since TMPDIR cannot take a copy: %s", path, error.strerror)
        return np.fromfile(path, np.uint8)


@contextlib.contextmanager
def failing_as_backend_error(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise BackendError(f"ONNX Runtime could not {action}: {error}") from error
