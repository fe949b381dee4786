"""TensorRT-RTX and classic TensorRT: the one place that knows how they differ."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from mmap import mmap
from typing import TYPE_CHECKING, Literal

from s1rt.runtime.bundle.manifest import TensorRtEdition
from s1rt.runtime.errors import S1rtError, require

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


class Library(ABC):
    """An imported TensorRT."""

    title: str
    module: str
    extra: str

    def __init__(self) -> None:
        self.api = require(self.module, self.extra)
        self.version: str = self.api.__version__

    @abstractmethod
    def why_unloadable(self, runtime: trt.Runtime, engine: mmap) -> str | None:
        """Why this GPU cannot load a serialised engine, where that is known without trying."""

    @abstractmethod
    def new_jit_cache(self, config: trt.IRuntimeConfig) -> trt.IRuntimeCache | None:
        """An empty cache of compiled kernels; None if engines hold their kernels."""

    @abstractmethod
    def configure_runtime(
        self,
        config: trt.IRuntimeConfig,
        cache: trt.IRuntimeCache,
        specialisation: Specialisation,
        *,
        capture: bool,
    ) -> bool:
        """Set how kernels are compiled, and whether they are captured as CUDA graphs. False on a refusal."""


class Rtx(Library):
    title, module, extra = "TensorRT-RTX", "tensorrt_rtx", "rtx"

    def why_unloadable(self, runtime: trt.Runtime, engine: mmap) -> str | None:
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
        self,
        config: trt.IRuntimeConfig,
        cache: trt.IRuntimeCache,
        specialisation: Specialisation,
        *,
        capture: bool,
    ) -> bool:
        strategies = self.api.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = getattr(strategies, specialisation.upper())
        graphs = self.api.CudaGraphStrategy
        config.cuda_graph_strategy = graphs.WHOLE_GRAPH_CAPTURE if capture else graphs.DISABLED
        return cache is not None and bool(config.set_runtime_cache(cache))


class Classic(Library):
    """Chooses its kernels by timing them on the GPU that is present, and stores them in the engine."""

    title, module, extra = "TensorRT", "tensorrt", "tensorrt"

    def why_unloadable(self, runtime: trt.Runtime, engine: mmap) -> None:
        return None

    def new_jit_cache(self, config: trt.IRuntimeConfig) -> None:
        return None

    def configure_runtime(
        self,
        config: trt.IRuntimeConfig,
        cache: trt.IRuntimeCache,
        specialisation: Specialisation,
        *,
        capture: bool,
    ) -> bool:
        return True


_LIBRARIES: dict[TensorRtEdition, type[Library]] = {"rtx": Rtx, "classic": Classic}


def library_for(flavour: TensorRtEdition, error: type[S1rtError]) -> Library:
    """Import a flavour of TensorRT, or raise `error`."""
    if flavour not in _LIBRARIES:
        raise error(f"There is no TensorRT flavour {flavour!r}. Choose {' or '.join(_LIBRARIES)}.")
    try:
        return _LIBRARIES[flavour]()
    except S1rtError as cause:
        raise error(str(cause)) from cause


class Log:
    """Collects what TensorRT logs, from any thread. Its calls fail with a bare None or False, and log why."""

    def __init__(self, library: Library, level: Literal["ERROR", "INFO"]) -> None:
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
