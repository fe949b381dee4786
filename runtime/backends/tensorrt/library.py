"""TensorRT-RTX and classic TensorRT: the one place that knows how they differ."""

from __future__ import annotations

import logging
import re
from abc import ABC, abstractmethod
from collections import deque
from functools import cache
from typing import TYPE_CHECKING, Literal

from s1rt.runtime.bundle.manifest import TensorRtFlavour
from s1rt.runtime.errors import BackendError, S1rtError, UnavailableError, require

if TYPE_CHECKING:
    import tensorrt_rtx as trt

Specialisation = Literal["lazy", "eager", "none"]
"""When kernels for a new shape are compiled: in the background, before it first runs, or never."""

_DIAGNOSES = {
    "VERSION_MISMATCH": "it was built by another version of TensorRT",
    "UNSUPPORTED_CC": "it was built for another kind of GPU",
    "OLD_CUDA_DRIVER": "the NVIDIA driver is too old",
    "OLD_CUDA_RUNTIME": "the CUDA runtime is too old",
    "INSUFFICIENT_GPU_MEMORY": "the GPU has too little memory",
    "MALFORMED_ENGINE": "the file is not an engine",
    "CUDA_ERROR": "CUDA reported an error",
}
_NOT_THIS_MACHINE = re.compile(
    "|".join(["out ?of ?memory", *(text for flag, text in _DIAGNOSES.items() if flag != "MALFORMED_ENGINE")]),
    re.IGNORECASE,
)


class Library(ABC):
    """An imported TensorRT."""

    title: str
    module: str
    extra: str

    def __init__(self) -> None:
        self.api = require(self.module, self.extra)
        self.version: str = self.api.__version__

    @abstractmethod
    def why_unloadable(self, runtime: trt.Runtime, engine: bytes) -> str | None:
        """Why this GPU cannot load a serialised engine, where that is known without trying."""

    @abstractmethod
    def new_jit_cache(self, config: trt.IRuntimeConfig) -> trt.IRuntimeCache | None:
        """An empty cache of compiled kernels; None if engines hold their kernels."""

    @abstractmethod
    def configure_runtime(
        self, config: trt.IRuntimeConfig, cache: trt.IRuntimeCache, specialisation: Specialisation
    ) -> bool:
        """Set how kernels are compiled. False on a refusal."""


class Rtx(Library):
    title, module, extra = "TensorRT-RTX", "tensorrt_rtx", "rtx"

    def why_unloadable(self, runtime: trt.Runtime, engine: bytes) -> str | None:
        validity, bits = runtime.get_engine_validity(engine)
        if validity == self.api.EngineValidity.SUBOPTIMAL:
            logging.getLogger(__name__).warning("An engine is not optimised for this GPU, and may be slow.")
        if validity != self.api.EngineValidity.INVALID:
            return None
        flags = self.api.EngineInvalidityDiagnostics
        reasons = [reason for flag, reason in _DIAGNOSES.items() if int(bits) & int(getattr(flags, flag))]
        return " and ".join(reasons) or f"{self.title} finds it invalid"

    def new_jit_cache(self, config: trt.IRuntimeConfig) -> trt.IRuntimeCache:
        return config.create_runtime_cache()

    def configure_runtime(
        self, config: trt.IRuntimeConfig, cache: trt.IRuntimeCache, specialisation: Specialisation
    ) -> bool:
        strategies = self.api.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = getattr(strategies, specialisation.upper())
        # The backend captures engines and kernels together.
        config.cuda_graph_strategy = self.api.CudaGraphStrategy.DISABLED
        return cache is not None and bool(config.set_runtime_cache(cache))


class Classic(Library):
    """Chooses its kernels by timing them on the GPU that is present, and stores them in the engine."""

    title, module, extra = "TensorRT", "tensorrt", "tensorrt"

    def why_unloadable(self, runtime: trt.Runtime, engine: bytes) -> None:
        return None

    def new_jit_cache(self, config: trt.IRuntimeConfig) -> None:
        return None

    def configure_runtime(
        self, config: trt.IRuntimeConfig, cache: trt.IRuntimeCache, specialisation: Specialisation
    ) -> bool:
        return True


_LIBRARIES: dict[TensorRtFlavour, type[Library]] = {"rtx": Rtx, "classic": Classic}


def library_for(flavour: TensorRtFlavour, error: type[S1rtError]) -> Library:
    """Import a flavour of TensorRT, or raise `error`."""
    if flavour not in _LIBRARIES:
        raise error(f"There is no TensorRT flavour {flavour!r}. Choose {' or '.join(_LIBRARIES)}.")
    try:
        return _LIBRARIES[flavour]()
    except S1rtError as cause:
        raise error(str(cause)) from cause


class ErrorLog:
    """Keeps TensorRT's last errors, since its calls fail with a bare None or False.

    A logger written in Python would take the GIL for every message, also on the threads that compile kernels.
    So the logger is TensorRT's own, and only errors come here.
    """

    def __init__(self, library: Library) -> None:
        self._texts: deque[str] = deque(maxlen=5)
        self.count = 0
        """Of all errors so far. Some calls return nothing, and fail only by adding to it."""

        def report_error(_: object, code: object, description: str) -> bool:
            self._texts.append(description)
            self.count += 1
            return False  # not fatal

        # To TensorRT it stays empty, and is read through `explain`. The 1.7 bindings call `get_num_errors`,
        # though they document `num_errors`.
        methods = {
            "report_error": report_error,
            "get_num_errors": lambda _: 0,
            "has_overflowed": lambda _: False,
            "clear": lambda _: None,
        }
        self.recorder: trt.IErrorRecorder = type("Recorder", (library.api.IErrorRecorder,), methods)()
        self.logger: trt.ILogger = _native_logger(library.api.Logger)

    def clear(self) -> None:
        self._texts.clear()

    def explain(self, failure: str) -> BackendError:
        """Make an error of a sentence about a failed call, and what TensorRT has reported since the last."""
        said = [self._texts.popleft() for _ in range(len(self._texts))]
        message = f"{failure}. TensorRT says: {' | '.join(said)}" if said else f"{failure}."
        return UnavailableError(message) if _NOT_THIS_MACHINE.search(message) else BackendError(message)


@cache
def _native_logger(logger_class: type[trt.Logger]) -> trt.ILogger:
    """TensorRT keeps using the first logger that it is given, so that one must never be freed."""
    return logger_class(logger_class.Severity.ERROR)
