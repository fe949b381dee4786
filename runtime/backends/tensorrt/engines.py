"""Loads a bundle's engines, and enqueues them. Most of TensorRT's calls fail only by what they return."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.backends.tensorrt.library import ErrorLog, Library, Specialisation
from s1rt.runtime.bundle.manifest import Graph
from s1rt.runtime.errors import BackendError
from s1rt.runtime.files.paths import write_atomically

if TYPE_CHECKING:
    import tensorrt_rtx as trt

_logger = logging.getLogger(__name__)
_DTYPES = {"FLOAT": "float32", "INT32": "int32", "BF16": "bfloat16"}


class Binding(NamedTuple):
    address: int
    shape: tuple[int, ...]


class Context:
    """Runs one engine under one profile. A context that switched profiles would slow its next run."""

    def __init__(
        self,
        graph: Graph,
        handle: trt.IExecutionContext,
        config: trt.IRuntimeConfig,
        stream: int,
        errors: ErrorLog,
    ) -> None:
        self._name, self._stream, self._errors = graph.name, stream, errors
        self._outputs = [spec.name for spec in graph.variants["bf16"].outputs]
        self._handle, self._config = handle, config  # the config must outlive the handle
        self._bound: Mapping[str, Binding] = {}
        self._checked: set[tuple[tuple[int, ...], ...]] = set()

    def select_profile(self, profile: int) -> None:
        """Leave the first profile. This queues work, so no other thread may be using the stream."""
        if profile and not self._handle.set_optimization_profile_async(profile, self._stream):
            raise self._failure(f"refused its profile {profile}")

    def is_bound_to(self, bindings: Mapping[str, Binding]) -> bool:
        return bindings == self._bound

    def enqueue(self, bindings: Mapping[str, Binding]) -> None:
        if bindings is not self._bound:
            earlier, self._bound = self._bound, {}  # a failure leaves it half bound
            self._bind(bindings, earlier)
            self._bound = bindings
        if not self._handle.execute_async_v3(self._stream):
            raise self._failure("did not start")

    def close(self) -> None:
        self._handle = self._config = None

    def _bind(self, bindings: Mapping[str, Binding], earlier: Mapping[str, Binding]) -> None:
        """Tell TensorRT only what has changed."""
        for tensor, (address, shape) in bindings.items():
            old_address, old_shape = earlier.get(tensor, (None, None))
            sized = (
                shape == old_shape or tensor in self._outputs or self._handle.set_input_shape(tensor, shape)
            )
            if not (sized and (address == old_address or self._handle.set_tensor_address(tensor, address))):
                raise self._failure(f"refused {tensor} with the shape {shape}")
        if (shapes := tuple(bindings[name].shape for name in sorted(bindings))) not in self._checked:
            self._check_shapes(bindings)
            self._checked.add(shapes)

    def _check_shapes(self, bindings: Mapping[str, Binding]) -> None:
        """TensorRT is never told a buffer's size, so only this keeps it from writing past the end."""
        try:
            unspecified = self._handle.infer_shapes()
        except RuntimeError as cause:
            raise self._failure(f"refused its inputs' shapes ({cause})") from cause
        if unspecified:
            raise self._failure(f"lacks the shapes of {unspecified}")
        for output in self._outputs:
            if (shape := tuple(self._handle.get_tensor_shape(output))) != bindings[output].shape:
                raise self._failure(f"would put out {shape}, not {bindings[output].shape}")

    def _failure(self, what: str) -> BackendError:
        return self._errors.explain(f"The engine {self._name} {what}")


class ContextPool:
    """Contexts of one engine and profile. A run takes one that is bound as it needs, or the longest idle."""

    def __init__(self) -> None:
        self._contexts: list[Context] = []

    def add(self, context: Context) -> None:
        self._contexts.insert(0, context)

    def enqueue(self, bindings: Mapping[str, Binding]) -> None:
        context = next((each for each in self._contexts if each.is_bound_to(bindings)), self._contexts[0])
        self._contexts.remove(context)
        self._contexts.append(context)
        context.enqueue(bindings)


class Engines:
    """The loaded engines, their execution contexts, and the cache of kernels compiled for them."""

    def __init__(
        self, library: Library, device: Device, specialisation: Specialisation, jit_path: Path | None
    ) -> None:
        self._library, self._device = library, device
        self._specialisation, self._jit_path = specialisation, jit_path
        self._errors = ErrorLog(library)
        self._runtime = library.api.Runtime(self._errors.logger)
        self._runtime.error_recorder = self._errors.recorder  # its engines and contexts inherit it
        self._graphs: dict[str, Graph] = {}
        self._engines: dict[str, trt.ICudaEngine] = {}
        self._contexts: list[Context] = []
        self._jit_cache: trt.IRuntimeCache | None = None
        self._jit_config: trt.IRuntimeConfig | None = None
        """It made the cache, and so must outlive it."""
        self._saved_jit_bytes = 0

    def load(self, graph: Graph, path: Path, profiles: int) -> None:
        try:
            content = path.read_bytes()  # if it were mapped, writing over the file would end the process
        except OSError as cause:
            raise BackendError(
                f"Cannot read {path}: {cause}. Run `s1rt build` on the full bundle."
            ) from cause
        refusal = self._library.why_unloadable(self._runtime, content) if content else "the file is empty"
        engine = None if refusal else self._runtime.deserialize_cuda_engine(content)
        if engine is None:
            reason = f": {refusal}" if refusal else ""
            raise self._errors.explain(f"{self._device.name} cannot load {path}{reason}")
        source = graph.variants["bf16"]
        declared = {spec.name: spec.dtype for spec in (*source.inputs, *source.outputs)}
        if _tensors(engine) != declared or engine.num_optimization_profiles != profiles:
            raise BackendError(
                f"{path} does not have the tensors and profiles of the graph {graph.name}. "
                "Run `s1rt build` on the full bundle."
            )
        self._graphs[graph.name], self._engines[graph.name] = graph, engine

    @property
    def context_count(self) -> int:
        return len(self._contexts)

    def scratch_bytes(self, profile: int) -> int:
        sizes: list[int] = [e.get_device_memory_size_for_profile_v2(profile) for e in self._engines.values()]
        return max(sizes)

    def new_context(self, name: str, scratch: tuple[int, int], *, captured: bool = False) -> Context:
        """Create a context. This compiles kernels, unless the JIT cache has them.

        All contexts may share one `scratch`, an address and a size, since they run in turn on one stream.
        """
        engine, failure = self._engines[name], f"Cannot prepare the engine {name}"
        config = engine.create_runtime_config()
        self._require(config is not None, failure)
        config.set_execution_context_allocation_strategy(
            self._library.api.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if self._jit_cache is None:
            self._open_jit_cache(config)
        # A CUDA graph holds the kernels that it was captured with, so they may not be swapped later.
        specialisation = "eager" if captured and self._specialisation == "lazy" else self._specialisation
        self._require(self._library.configure_runtime(config, self._jit_cache, specialisation), failure)
        handle = engine.create_execution_context(config)
        self._require(handle is not None, failure)
        errors = self._errors.count
        handle.set_device_memory(*scratch)
        self._require(self._errors.count == errors, failure)
        self._contexts.append(Context(self._graphs[name], handle, config, self._device.stream, self._errors))
        return self._contexts[-1]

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
        while self._contexts:
            self._contexts.pop().close()
        self._jit_cache = self._jit_config = None
        self._engines.clear()
        self._runtime = None

    def _open_jit_cache(self, config: trt.IRuntimeConfig) -> None:
        self._jit_cache, self._jit_config = self._library.new_jit_cache(config), config
        if self._jit_cache is None or self._jit_path is None:
            return
        try:
            content = self._jit_path.read_bytes()
        except OSError:
            content = b""
        if content and self._jit_cache.deserialize(content):
            self._saved_jit_bytes = len(content)
        else:  # absent, damaged, or from another driver
            self._errors.clear()
            _logger.info(
                "Compiling kernels for %s, as %s does not hold them.", self._device.name, self._jit_path
            )

    def _require(self, succeeded: bool, failure: str) -> None:
        if not succeeded:
            raise self._errors.explain(failure)


def _tensors(engine: trt.ICudaEngine) -> dict[str, str | None]:
    """The dtype of each input and output; None for those that the backend cannot bind."""
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    return {
        name: None if engine.is_shape_inference_io(name) else _DTYPES.get(engine.get_tensor_dtype(name).name)
        for name in names
    }
