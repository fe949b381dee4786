"""A strict stand-in for TensorRT's runtime. An engine computes its graph's FP32 twin on ONNX Runtime.

What TensorRT reports, it reports the same way: an error to its recorder, and None or False. What TensorRT
would let pass, to corrupt memory or answer wrongly, is a `Violation`.
"""

import functools
import hashlib
import itertools
import json
import weakref
from types import SimpleNamespace

import numpy as np
import onnxruntime
import tensorrt_rtx as real

from s1rt.runtime.bundle.shapes import shape_at
from tests.support.stand_in_cuda import scribble

DTYPES = {"float32": real.DataType.FLOAT, "int32": real.DataType.INT32, "bfloat16": real.DataType.BF16}
SHARED_NAMES = ("Logger", "IErrorRecorder", "ExecutionContextAllocationStrategy")
RTX_NAMES = (
    "CudaGraphStrategy",
    "DynamicShapesKernelSpecializationStrategy",
    "EngineInvalidityDiagnostics",
    "EngineValidity",
)
_serials = itertools.count()


def tensorrt_module(gpu, bundle):
    """What `import tensorrt_rtx` gives, or `import tensorrt` for a bundle of classic engines."""
    rtx = bundle.manifest.build.flavour == "rtx"
    runtime = Runtime if rtx else ClassicRuntime
    return SimpleNamespace(
        __version__=real.__version__,
        Runtime=lambda logger: runtime(SimpleNamespace(gpu=gpu, bundle=bundle, recorder=None, rtx=rtx)),
        **{name: getattr(real, name) for name in (*SHARED_NAMES, *(RTX_NAMES if rtx else ()))},
    )


def twin_session(bundle, name):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena, options.intra_op_num_threads = False, 1
    path = bundle.folder / _graph(bundle, name).variants["fp32"].path
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_twin(session, feed):
    results = session.run(None, {value.name: feed[value.name] for value in session.get_inputs()})
    return dict(zip((value.name for value in session.get_outputs()), results, strict=True))


def _graph(bundle, name):
    return next(graph for graph in bundle.manifest.all_graphs if graph.name == name)


def _report(world, text):
    if world.recorder:
        world.recorder.report_error(real.ErrorCodeTRT.UNSPECIFIED_ERROR, text)


class _Refusal(Exception):
    pass


def _fails_with(result):
    """A refusal, an injected fault or a lost device makes the method report an error and return `result`."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments):
            with self._world.gpu.call(method.__name__) as code:
                self._world.gpu.require_no_capture(method.__name__)
                try:
                    if code:
                        raise _Refusal(f"injected fault {code}")
                    return method(self, *arguments)
                except _Refusal as refusal:
                    _report(self._world, f"{method.__name__}: {refusal}")
                    return result

        return call

    return decorate


class ClassicRuntime:
    def __init__(self, world):
        self._world = world

    @property
    def error_recorder(self):
        return self._world.recorder

    @error_recorder.setter
    def error_recorder(self, recorder):
        self._world.recorder = recorder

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
        if self._world.gpu.target not in self._world.bundle.manifest.build.targets:
            return real.EngineValidity.INVALID, int(flags.UNSUPPORTED_CC)
        return real.EngineValidity.VALID, 0


class ICudaEngine:
    def __init__(self, world, name):
        self._world, self._name = world, name
        graph = _graph(world.bundle, name).variants["bf16"]
        self._inputs = {spec.name: spec for spec in graph.inputs}
        self._specs = self._inputs | {spec.name: spec for spec in graph.outputs}
        self._profiles = world.bundle.manifest.build.profiles
        self.num_io_tensors, self.num_optimization_profiles = len(self._specs), len(self._profiles)

    def get_tensor_name(self, index):
        return sorted(self._specs)[index]  # not the manifest's order

    def get_tensor_dtype(self, name):
        return DTYPES[self._specs[name].dtype]

    def is_shape_inference_io(self, name):
        return False

    def get_device_memory_size_for_profile_v2(self, profile_index):
        """Only one engine needs all that the build recorded, so asking any other will not do."""
        manifest = self._world.bundle.manifest
        *_, last = (g.name for g in manifest.running_order(manifest.build.kind) if g.role != "head")
        return self._profiles[profile_index].activation_bytes // (1 if self._name == last else 2)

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
        return twin_session(self._world.bundle, self._name)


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
        self._settled = self._captured = False
        """Whether it has run with its present shapes, and whether a CUDA graph holds such a run."""
        self._serial = next(_serials)
        self._world.gpu.contexts.add(self._serial)
        weakref.finalize(self, self._world.gpu.contexts.discard, self._serial)

    @_fails_with(False)
    def set_optimization_profile_async(self, profile_index, stream_handle):
        if not 0 <= profile_index < len(self._engine._profiles):
            raise _Refusal(f"there is no profile {profile_index}")
        self._rebind()
        self._world.gpu.stream(stream_handle)
        self._profile, self._shapes = profile_index, {}
        return True

    @_fails_with(None)
    def set_device_memory(self, memory, size):
        self._world.gpu.require(memory and memory % 512 == 0, "the scratch is null or misaligned")
        self._rebind()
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
        self._rebind()
        self._shapes[name] = tuple(shape)
        return True

    @_fails_with(False)
    def set_tensor_address(self, name, memory):
        if name not in self._engine._specs:
            raise _Refusal(f"there is no tensor {name}")
        self._world.gpu.require(memory and memory % 256 == 0, f"{name} is null or misaligned")
        self._rebind()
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
                _report(self._world, f"execute_async_v3: {reason}")
                return False
            if (stream := gpu.stream(stream_handle)).captured is not None and not self._capture(stream):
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

    def _rebind(self):
        self._world.gpu.require(not self._captured, "a context that a CUDA graph holds was bound again")
        self._settled = False

    def _capture(self, stream):
        gpu, config = self._world.gpu, self._config
        if gpu.refuses_capture:
            stream.invalidated = True
            _report(self._world, "execute_async_v3: operation not permitted when stream is capturing")
            return False
        gpu.require(self._settled, "a context's first run with its bindings was captured")
        if self._world.rtx:
            strategy = config.dynamic_shapes_kernel_specialization_strategy
            gpu.require(strategy.name != "LAZY", "kernels that will be swapped were captured")
            gpu.require(config.cuda_graph_strategy.name == "DISABLED", "TensorRT would capture in a capture")
        self._captured = True
        return True

    def _launch(self, stream):
        gpu, engine, sizes, serial = self._world.gpu, self._engine, self._sizes(), self._serial
        name, scratch = engine._name, self._scratch
        needed = engine.get_device_memory_size_for_profile_v2(self._profile)
        gpu.require(scratch[1] >= needed, f"the scratch is too small for {name}")
        bindings = {key: (self._addresses[key], shape_at(s, sizes)) for key, s in engine._specs.items()}

        def tensors():
            """Look the addresses up, which is done again at each run, since memory may have been freed."""
            views = {key: gpu.tensor(at, engine._specs[key].dtype, s) for key, (at, s) in bindings.items()}
            return {key: views.pop(key) for key in engine._inputs}, views, gpu.memory(*scratch)

        inputs, outputs, memory = tensors()
        written = [*outputs.values(), memory]
        for pair in (*itertools.product(written, inputs.values()), *itertools.combinations(written, 2)):
            gpu.require(not np.may_share_memory(*pair), f"{name} would overwrite its own data")

        def compute():
            gpu.require(serial in gpu.contexts, f"a context of {name} was destroyed before its work ran")
            inputs, outputs, memory = tensors()
            scribble(memory)
            if gpu.zero_outputs or not gpu.computes:
                gpu.compute(name, lambda _: {k: np.zeros(v.shape) for k, v in outputs.items()}, {}, outputs)
            else:
                gpu.compute(name, functools.partial(run_twin, engine._session), inputs, outputs)

        record = SimpleNamespace(graph=name, profile=self._profile, bindings=bindings, config=self._config)
        gpu.queue(stream, compute, log=lambda: gpu.launches.append(record))
        gpu.counts.enqueues += 1
        self._settled = True
