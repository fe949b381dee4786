"""A GPU that does nothing: each call into CUDA or TensorRT is counted, releases the GIL, and succeeds."""

import contextlib
import ctypes
import itertools
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from s1rt.runtime.backends.tensorrt.library import library_for
from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.bundle.manifest import Build, GraphFile
from s1rt.runtime.bundle.shapes import shape_at
from s1rt.runtime.errors import BackendError, require

_TYPE_NAMES = {"float32": "FLOAT", "int32": "INT32", "bfloat16": "BF16"}


class _Idle:
    """An object with any method. One that is not among `answers` returns `usual`."""

    def __init__(self, calls: Counter[str], usual: object, **answers: Callable[..., object]) -> None:
        self._calls, self._usual, self._answers = calls, usual, answers

    def __getattr__(self, name: str) -> Any:
        answer = self._answers.get(name)

        def call(*arguments: object) -> object:
            self._calls[name] += 1
            time.sleep(0)  # long enough for a waiting thread to take the GIL
            return answer(*arguments) if answer else self._usual

        setattr(self, name, call)
        return call


@contextlib.contextmanager
def idle_gpu(bundle: Bundle, build: Build) -> Iterator[Counter[str]]:
    """Replace CUDA and TensorRT, for one backend on this bundle. Yields the number of calls, by name."""
    calls: Counter[str] = Counter()
    api = library_for(build.flavour, BackendError).api
    graphs = iter(bundle.engine_graphs(build.kind).values())  # the backend loads them in running order
    runtime = _Idle(
        calls,
        None,
        get_engine_validity=lambda content: (api.EngineValidity.VALID, 0),
        deserialize_cuda_engine=lambda content: _engine(calls, next(graphs), build),
    )
    modules = {"cuda.bindings.runtime": _cuda_runtime(calls, build), "cuda.bindings.driver": _driver(calls)}
    real = {name: sys.modules[name] for name in modules}
    sys.modules.update(modules)
    try:
        with mock.patch.object(api, "Runtime", lambda logger: runtime):
            yield calls
    finally:
        sys.modules.update(real)


def _cuda_runtime(calls: Counter[str], build: Build) -> Any:
    real = require("cuda.bindings.runtime", "rtx")
    major, minor = divmod(build.targets[0], 10)
    properties = SimpleNamespace(
        name=b"an idle GPU", major=major, minor=minor, totalGlobalMem=1 << 40, multiProcessorCount=128
    )
    handles = itertools.count(1 << 40, 1 << 40)
    pinned = []

    def pin(size: int, flags: int) -> tuple[int, int]:
        pinned.append(ctypes.create_string_buffer(size))
        return 0, ctypes.addressof(pinned[-1])

    makers = "cudaMalloc", "cudaStreamCreateWithFlags", "cudaStreamEndCapture", "cudaGraphInstantiate"
    runtime = _Idle(
        calls,
        (0,),
        cudaDriverGetVersion=lambda: (0, real.CUDART_VERSION),
        cudaGetDeviceCount=lambda: (0, 1),
        cudaGetDeviceProperties=lambda device: (0, properties),
        cudaHostAlloc=pin,
        cudaMemGetInfo=lambda: (0, properties.totalGlobalMem, properties.totalGlobalMem),
        **dict.fromkeys(makers, lambda *_: (0, next(handles))),
    )
    constants = "cudaMemcpyKind", "cudaStreamCaptureMode", "cudaStreamNonBlocking", "cudaHostAllocDefault"
    return _with(runtime, real, constants)


def _driver(calls: Counter[str]) -> Any:
    makers = "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuModuleLoadData", "cuModuleGetFunction"
    driver = _Idle(calls, (0,), **dict.fromkeys(makers, lambda *_: (0, 1)))
    return _with(driver, require("cuda.bindings.driver", "rtx"), ("CUstream", "CUfunction_attribute"))


def _with(idle: _Idle, real: object, names: tuple[str, ...]) -> _Idle:
    vars(idle).update({name: getattr(real, name) for name in (*names, "__spec__")})
    return idle


def _engine(calls: Counter[str], graph: GraphFile, build: Build) -> _Idle:
    specs = {spec.name: spec for spec in (*graph.inputs, *graph.outputs)}

    def context(config: object) -> _Idle:
        sizes: dict[str, int] = {}

        def set_input_shape(name: str, shape: tuple[int, ...]) -> bool:
            sizes.update(zip(map(str, specs[name].shape), shape, strict=True))
            return True

        return _Idle(
            calls,
            True,
            set_input_shape=set_input_shape,
            infer_shapes=list,
            get_tensor_shape=lambda name: shape_at(specs[name], sizes),
        )

    engine = _Idle(
        calls,
        False,
        get_tensor_name=list(specs).__getitem__,
        get_tensor_dtype=lambda name: SimpleNamespace(name=_TYPE_NAMES[specs[name].dtype]),
        get_device_memory_size_for_profile_v2=lambda index: build.profiles[index].activation_bytes,
        create_runtime_config=lambda: _Idle(calls, True, create_runtime_cache=lambda: _Idle(calls, b"")),
        create_execution_context=context,
    )
    vars(engine).update(num_io_tensors=len(specs), num_optimization_profiles=len(build.profiles))
    return engine
