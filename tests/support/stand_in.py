"""A stand-in GPU, on which the real TensorRT backend runs unchanged. It runs no compiled code."""

import contextlib
import sys
from collections.abc import Iterator

import pytest

from s1rt.runtime.backends.tensorrt.backend import TensorRtBackend
from s1rt.runtime.bundle.bundle import Bundle
from tests.support.stand_in_cuda import Gpu
from tests.support.stand_in_driver import Driver
from tests.support.stand_in_runtime import Cuda
from tests.support.stand_in_tensorrt import tensorrt_module


@contextlib.contextmanager
def stand_in_device(bundle: Bundle, *, settled=False) -> Iterator[Gpu]:
    """Replace CUDA and TensorRT for a bundle that has been built, and still holds its FP32 twins.

    Close every backend inside the block. At its end, a leak or a rule broken on any thread fails the test.
    With `settled`, a model has warmed up before it answers, so that every call after that is a request's.
    """
    gpu = Gpu()
    module = {"rtx": "tensorrt_rtx", "classic": "tensorrt"}[bundle.manifest.build.flavour]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cuda.bindings.runtime", Cuda(gpu))
        patch.setitem(sys.modules, "cuda.bindings.driver", Driver(gpu, bundle))
        patch.setitem(sys.modules, module, tensorrt_module(gpu, bundle))
        if settled:
            patch.setattr(TensorRtBackend, "warm_up", TensorRtBackend.finish_warm_up)
        yield gpu
    # A lost device refuses to free anything.
    problems = gpu.violations + ([] if gpu.error else gpu.leaks())
    assert not problems, problems
