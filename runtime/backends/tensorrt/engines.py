"""Loads a bundle's engines, and enqueues them. Most of TensorRT's calls fail only by what they return."""

from __future__ import annotations

import logging
import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.library import Library, Log, Specialisation
from s1rt.runtime.bundle.manifest import Graph
from s1rt.runtime.errors import BackendError
from s1rt.runtime.files.atomic import write_atomically

if TYPE_CHECKING:
    import tensorrt_rtx as trt

_logger = logging.getLogger(__name__)
_DTYPES = {"FLOAT": "float32", "INT32": "int32", "BF16": "bfloat16"}


@dataclass(frozen=True)
class Binding:
    address: int
    shape: tuple[int, ...]


@dataclass
class _Context:
    """Runs one engine under one profile. A context that switched profiles would slow its next run."""

    handle: trt.IExecutionContext
    config: trt.IRuntimeConfig
    """Must outlive the handle."""
    bound: Mapping[str, Binding] | None = None


class Engines:
    """The loaded engines, their execution contexts, and the cache of kernels compiled for them."""

    def __init__(
        self, library: Library, device: Device, specialisation: Specialisation, jit_path: Path | None
    ) -> None:
        self._library, self._device = library, device
        self._specialisation, self._jit_path = specialisation, jit_path
        self._log = Log(library, "ERROR")
        self._runtime = library.api.Runtime(self._log.logger)
        self._graphs: dict[str, Graph] = {}
        self._engines: dict[str, trt.ICudaEngine] = {}
        self._contexts: dict[tuple[str, int], _Context] = {}
        self._scratch = (0, 0)
        self._jit_cache: trt.IRuntimeCache | None = None
        self._saved_jit_bytes = 0

    def load(self, graph: Graph, path: Path, profiles: int) -> None:
        try:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                why_unloadable = self._library.why_unloadable(self._runtime, content)
                engine = None if why_unloadable else self._runtime.deserialize_cuda_engine(content)
        except (OSError, ValueError) as cause:  # ValueError: an empty file cannot be mapped
            raise BackendError(f"Cannot read {path}: {cause}. Run `s1rt build` on the bundle.") from cause
        if engine is None:
            reason = f": {why_unloadable}" if why_unloadable else ""
            raise self._failure(f"{self._device.name} cannot load {path}{reason}")
        source = graph.variants["bf16"]
        declared = {spec.name: spec.dtype for spec in (*source.inputs, *source.outputs)}
        if _tensors(engine) != declared or engine.num_optimization_profiles != profiles:
            raise BackendError(
                f"{path} does not have the tensors and profiles of the graph {graph.name}. "
                "Run `s1rt build` on the bundle."
            )
        self._graphs[graph.name], self._engines[graph.name] = graph, engine

    def scratch_bytes(self, profile: int) -> int:
        sizes: list[int] = [e.get_device_memory_size_for_profile_v2(profile) for e in self._engines.values()]
        return max(sizes)

    def share_scratch(self, address: int, size: int) -> None:
        """Give all engines one block, which is safe as they run in turn on one stream.

        The contexts go, since a CUDA graph that one has captured holds addresses in the last block.
        """
        self._contexts.clear()
        self._scratch = address, size

    def prepare(self, profile: int) -> None:
        """Create every context of a profile now. This compiles kernels, unless the JIT cache has them."""
        for name in self._engines:
            self._context(name, profile)

    def enqueue(self, name: str, profile: int, bindings: Mapping[str, Binding]) -> None:
        context = self._context(name, profile)
        if bindings != context.bound:
            context.bound = None  # a failure leaves it half bound
            self._bind(name, context.handle, bindings)
            context.bound = bindings
        self._require(
            context.handle.execute_async_v3(self._device.stream), f"The engine {name} did not start"
        )

    def save_jit_cache(self) -> None:
        if self._jit_cache is None or self._jit_path is None or self._device.lost:
            return
        try:
            content = self._jit_cache.serialize()
            self._require(content is not None, "It could not be serialised")
            if (size := memoryview(content).nbytes) != self._saved_jit_bytes:
                self._saved_jit_bytes = size  # also if the write fails: one warning is enough
                write_atomically(self._jit_path, bytes(content))
        except (BackendError, OSError) as cause:
            _logger.warning(
                "Cannot save the JIT cache, so the next start compiles its kernels again "
                "(S1RT_CACHE names the folder): %s",
                cause,
            )

    def close(self) -> None:
        """Each object goes before the one that made it."""
        self._contexts.clear()
        self._jit_cache = None
        self._engines.clear()
        self._runtime = None

    def _context(self, name: str, profile: int) -> _Context:
        if context := self._contexts.get((name, profile)):
            return context
        engine, failure = self._engines[name], f"Cannot prepare the engine {name}"
        config = engine.create_runtime_config()
        self._require(config is not None, failure)
        config.set_execution_context_allocation_strategy(
            self._library.api.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if self._jit_cache is None:
            self._open_jit_cache(config)
        # Only stages are many kernels at steady addresses. A head is a few, and its inputs move about.
        capture = self._graphs[name].role == "stage"
        self._require(
            self._library.configure_runtime(config, self._jit_cache, self._specialisation, capture=capture),
            failure,
        )
        handle = engine.create_execution_context(config)
        self._require(handle is not None, failure)
        self._require(
            profile == 0 or handle.set_optimization_profile_async(profile, self._device.stream), failure
        )
        handle.set_device_memory(*self._scratch)
        context = self._contexts[name, profile] = _Context(handle, config)
        return context

    def _open_jit_cache(self, config: trt.IRuntimeConfig) -> None:
        self._jit_cache = self._library.new_jit_cache(config)
        if self._jit_cache is None or self._jit_path is None:
            return
        try:
            content = self._jit_path.read_bytes()
        except OSError:
            content = b""
        if content and self._jit_cache.deserialize(content):
            self._saved_jit_bytes = len(content)
        else:  # absent, damaged, or from another driver
            self._log.drain()
            _logger.info(
                "Compiling kernels for %s, as %s does not hold them.", self._device.name, self._jit_path
            )

    def _bind(self, name: str, handle: trt.IExecutionContext, bindings: Mapping[str, Binding]) -> None:
        outputs = [spec.name for spec in self._graphs[name].variants["bf16"].outputs]
        for tensor, binding in bindings.items():
            accepted = tensor in outputs or handle.set_input_shape(tensor, binding.shape)
            if not (accepted and handle.set_tensor_address(tensor, binding.address)):
                raise self._failure(f"The engine {name} refused {tensor} with the shape {binding.shape}")
        try:
            unspecified = handle.infer_shapes()
        except RuntimeError as cause:
            raise self._failure(f"The engine {name} refused its inputs' shapes ({cause})") from cause
        self._require(not unspecified, f"The engine {name} lacks the shapes of {unspecified}")
        # TensorRT is never told a buffer's size, so only this keeps it from writing past the end.
        for output in outputs:
            shape, expected = tuple(handle.get_tensor_shape(output)), bindings[output].shape
            self._require(shape == expected, f"The engine {name} would put out {shape}, not {expected}")

    def _require(self, succeeded: bool, failure: str) -> None:
        if not succeeded:
            raise self._failure(failure)

    def _failure(self, failure: str) -> BackendError:
        return BackendError(self._log.explained(failure))


def _tensors(engine: trt.ICudaEngine) -> dict[str, str | None]:
    """The dtype of each input and output; None for those that the backend cannot bind."""
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    return {
        name: None if engine.is_shape_inference_io(name) else _DTYPES.get(engine.get_tensor_dtype(name).name)
        for name in names
    }
