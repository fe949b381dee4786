"""A strict stand-in for TensorRT's runtime. An engine computes its graph's FP32 twin on ONNX Runtime.

What TensorRT reports, it reports the same way: a logged error, and None or False. What TensorRT
would let pass, to corrupt memory or answer wrongly, is a `Violation`.
"""

import functools
import hashlib
import itertools
import json
import math
from types import SimpleNamespace

import numpy as np
import onnxruntime
import tensorrt_rtx as real

from s1rt.runtime.bundle.shapes import shape_at
from tests.support.stand_in_cuda import poisoned

DTYPES = {"float32": real.DataType.FLOAT, "int32": real.DataType.INT32}
SHARED_NAMES = ("ILogger", "ExecutionContextAllocationStrategy")
RTX_NAMES = (
    "CudaGraphStrategy",
    "DynamicShapesKernelSpecializationStrategy",
    "EngineInvalidityDiagnostics",
    "EngineValidity",
)
_SCRIBBLED_BYTES = 1 << 16


def tensorrt_module(gpu, bundle):
    """What `import tensorrt_rtx` gives, or `import tensorrt` for a bundle of classic engines."""
    rtx = bundle.manifest.build.flavour == "rtx"
    runtime = Runtime if rtx else ClassicRuntime
    return SimpleNamespace(
        __version__=real.__version__,
        Runtime=lambda logger: runtime(SimpleNamespace(gpu=gpu, bundle=bundle, logger=logger, rtx=rtx)),
        **{name: getattr(real, name) for name in (*SHARED_NAMES, *(RTX_NAMES if rtx else ()))},
    )


class _Refusal(Exception):
    pass


def _fails_with(result):
    """A refusal, an injected fault or a lost device makes the method log an error and return `result`."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments):
            with self._world.gpu.call(method.__name__) as code:
                try:
                    if code:
                        raise _Refusal(f"injected fault {code}")
                    return method(self, *arguments)
                except _Refusal as refusal:
                    self._world.logger.log(real.ILogger.Severity.ERROR, f"{method.__name__}: {refusal}")
                    return result

        return call

    return decorate


class ClassicRuntime:
    def __init__(self, world):
        self._world = world

    @_fails_with(None)
    def deserialize_cuda_engine(self, serialized_engine):
        if (name := self._graph_of(serialized_engine)) is None:
            raise _Refusal("these bytes are no engine of the bundle")
        return ICudaEngine(self._world, name)

    def _graph_of(self, content):
        manifest, digest = self._world.bundle.manifest, hashlib.sha256(content).hexdigest()
        engines = manifest.build.engines.items()
        return next((name for name, engine in engines if manifest.files[engine.path].sha256 == digest), None)


class Runtime(ClassicRuntime):
    def get_engine_validity(self, buffer):
        flags = real.EngineInvalidityDiagnostics
        if buffer[:4] != b"vtrt":  # like the real one, it reads only the header
            return real.EngineValidity.INVALID, int(flags.MALFORMED_ENGINE)
        if self._world.gpu.capability != (8, 9):
            return real.EngineValidity.INVALID, int(flags.UNSUPPORTED_CC)
        return real.EngineValidity.VALID, 0


class ICudaEngine:
    def __init__(self, world, name):
        self._world, self._name = world, name
        self._twin = world.bundle.graphs("fp32")[name]
        graph = world.bundle.graphs("bf16")[name]
        self._inputs, self._output = {spec.name: spec for spec in graph.inputs}, graph.outputs[0]
        self._specs = {**self._inputs, self._output.name: self._output}
        self._profiles = world.bundle.manifest.build.profiles
        self.num_io_tensors, self.num_optimization_profiles = len(self._specs), len(self._profiles)

    def get_tensor_name(self, index):
        return sorted(self._specs)[index]  # not the manifest's order

    def get_tensor_dtype(self, name):
        return DTYPES[self._specs[name].dtype]

    def is_shape_inference_io(self, name):
        return False

    def get_device_memory_size_for_profile_v2(self, profile_index):
        """Only the last stage needs all that the build recorded, so asking any one engine will not do."""
        stages = [graph.name for graph in self._world.bundle.manifest.graphs if graph.role == "stage"]
        return self._profiles[profile_index].activation_bytes // (1 if self._name == stages[-1] else 2)

    @_fails_with(None)
    def create_runtime_config(self):
        return (IRuntimeConfig if self._world.rtx else ClassicRuntimeConfig)(self._world)

    @_fails_with(None)
    def create_execution_context(self, runtime_config):
        gpu = self._world.gpu
        user_managed = real.ExecutionContextAllocationStrategy.USER_MANAGED
        gpu.require(runtime_config._strategy == user_managed, "each context would take its own scratch")
        cache = runtime_config._cache
        if self._world.rtx and (cache is None or self._name not in cache._kernels):
            gpu.compilations += 1
        if cache:
            cache._kernels.add(self._name)
        return IExecutionContext(self, runtime_config)

    @functools.cached_property
    def _session(self):
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False
        path = self._world.bundle.folder / self._twin.path
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class ClassicRuntimeConfig:
    __slots__ = ("_cache", "_strategy", "_world")  # as in the bindings, a misspelt setting is an error

    def __init__(self, world):
        self._world, self._cache, self._strategy = world, None, None

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class IRuntimeConfig(ClassicRuntimeConfig):
    __slots__ = ("cuda_graph_strategy", "dynamic_shapes_kernel_specialization_strategy")

    @_fails_with(None)
    def create_runtime_cache(self):
        return IRuntimeCache(self._world)

    @_fails_with(False)
    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class IRuntimeCache:
    def __init__(self, world):
        self._world, self._kernels = world, set()

    @_fails_with(None)
    def serialize(self):
        return memoryview(json.dumps([self._world.gpu.driver, sorted(self._kernels)]).encode())

    @_fails_with(False)
    def deserialize(self, blob):
        try:
            driver, kernels = json.loads(blob)
        except ValueError:
            raise _Refusal("the cache is corrupt") from None
        if driver > self._world.gpu.driver:
            raise _Refusal("the cache is from a newer driver")
        self._kernels.update(kernels)
        return True


class IExecutionContext:
    def __init__(self, engine, config):
        self._engine, self._config, self._world = engine, config, engine._world
        self._profile, self._shapes, self._addresses, self._scratch = 0, {}, {}, None
        self._has_run = False

    @_fails_with(False)
    def set_optimization_profile_async(self, profile_index, stream_handle):
        if not 0 <= profile_index < len(self._engine._profiles):
            raise _Refusal(f"there is no profile {profile_index}")
        self._world.gpu.queue(stream_handle, lambda: None)
        self._profile, self._shapes = profile_index, {}
        return True

    def set_device_memory(self, memory, size):
        self._world.gpu.require(memory and memory % 256 == 0, "the scratch is null or misaligned")
        self._world.gpu.require(not self._has_run, "a captured CUDA graph may hold the old scratch")
        self._scratch = memory, size

    @_fails_with(False)
    def set_input_shape(self, name, shape):
        """On a refusal the last shape stays, as in TensorRT."""
        if (spec := self._engine._inputs.get(name)) is None:
            raise _Refusal(f"{name} is not an input")
        limits = self._engine._profiles[self._profile].limits
        ranges = zip(shape_at(spec, dict.fromkeys(limits, 1)), shape, shape_at(spec, limits), strict=False)
        if len(shape) != len(spec.shape) or not all(low <= size <= high for low, size, high in ranges):
            raise _Refusal(f"{shape} is outside profile {self._profile} of {name}")
        self._shapes[name] = tuple(shape)
        return True

    @_fails_with(False)
    def set_tensor_address(self, name, memory):
        if name not in self._engine._specs:
            raise _Refusal(f"there is no tensor {name}")
        self._world.gpu.require(memory and memory % 256 == 0, f"{name} is null or misaligned")
        self._addresses[name] = memory
        return True

    def infer_shapes(self):
        with self._world.gpu.call("infer_shapes") as code:
            if code:
                raise RuntimeError(f"injected fault {code}")
            self._sizes()
            return [name for name in self._engine._inputs if name not in self._shapes]

    @_fails_with(())
    def get_tensor_shape(self, name):
        sizes = self._sizes()
        return tuple(sizes.get(a, -1) if isinstance(a, str) else a for a in self._engine._specs[name].shape)

    def execute_async_v3(self, stream_handle):
        gpu = self._world.gpu
        gpu.require(not gpu.error, "an engine was enqueued on a lost device")
        with gpu.call("execute_async_v3") as code:
            engine = self._engine
            complete = len(self._shapes) == len(engine._inputs) and len(self._addresses) == len(engine._specs)
            if code or not complete or not self._scratch:
                reason = f"injected fault {code}" if code else "a shape, an address or the scratch is not set"
                self._world.logger.log(real.ILogger.Severity.ERROR, f"execute_async_v3: {reason}")
                return False
            self._launch(stream_handle)
            return True

    def _sizes(self):
        sizes = {}
        for name, shape in self._shapes.items():
            for axis, size in zip(self._engine._inputs[name].shape, shape, strict=True):
                if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
                    raise RuntimeError(f"dimensions named {axis} must be equal")
        return sizes

    def _launch(self, stream):
        gpu, engine, sizes = self._world.gpu, self._engine, self._sizes()
        needed = engine.get_device_memory_size_for_profile_v2(self._profile)
        gpu.require(self._scratch[1] >= needed, f"the scratch is too small for {engine._name}")
        scratch = gpu.memory(*self._scratch)
        tensors = {}
        for name, spec in engine._specs.items():
            shape = shape_at(spec, sizes)
            size = math.prod(shape) * np.dtype(spec.dtype).itemsize
            tensors[name] = gpu.memory(self._addresses[name], size).view(spec.dtype).reshape(shape)
        bindings = {name: (self._addresses[name], tensor.shape) for name, tensor in tensors.items()}
        output = tensors.pop(engine._output.name)
        for written, other in itertools.chain(
            itertools.product((output, scratch), tensors.values()), [(output, scratch)]
        ):
            gpu.require(
                not np.may_share_memory(written, other), f"{engine._name} would overwrite its own data"
            )

        def compute():
            scratch[:_SCRIBBLED_BYTES] = poisoned(min(scratch.size, _SCRIBBLED_BYTES))
            output[...] = 0 if gpu.zero_outputs else engine._session.run(None, tensors)[0]

        gpu.queue(stream, compute)
        gpu.counts.enqueues += 1
        gpu.launches.append(
            SimpleNamespace(graph=engine._name, profile=self._profile, bindings=bindings, config=self._config)
        )
        self._has_run = True
