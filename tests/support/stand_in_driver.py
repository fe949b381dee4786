"""A strict stand-in for `cuda.bindings.driver`. It checks each launch against the cubin that was loaded."""

import ctypes
import hashlib
import itertools
from types import SimpleNamespace

from cuda.bindings import driver as real

from s1rt.engines.kernels.compile import SHARED_MEMORY
from tests.support.stand_in_cubin import cubin_at
from tests.support.stand_in_mixers import MixerRuns
from tests.support.stand_in_runtime import Status, cuda_call

_INVALID_VALUE, _INVALID_IMAGE, _NO_BINARY_FOR_GPU, _NOT_FOUND = 1, 200, 209, 500
_DEFAULT_SHARED_BYTES = 48 << 10


class Driver:
    CUfunction_attribute = real.CUfunction_attribute
    CUstream = real.CUstream
    _status = real.CUresult

    def __init__(self, gpu, bundle):
        self._gpu, self._manifest, self._runs = gpu, bundle.manifest, MixerRuns(gpu, bundle)
        self._functions, self._handles = {}, itertools.count(0x100, 0x100)

    @cuda_call(needs_device=False)
    def cuInit(self, Flags):
        pass

    @cuda_call(1, needs_device=False)
    def cuDeviceGet(self, ordinal):
        self._gpu.require(0 <= ordinal < self._gpu.count, "there is no such device")
        return (real.CUdevice(ordinal),)

    @cuda_call(1, needs_device=False)
    def cuDevicePrimaryCtxRetain(self, dev):
        return (real.CUcontext(int(dev) + 1),)

    @cuda_call(needs_device=False)
    def cuCtxPushCurrent(self, ctx):
        self._gpu.current.append(int(ctx) - 1)

    def cuCtxPopCurrent(self):
        with self._gpu.call("cuCtxPopCurrent"):
            return self._status(0), real.CUcontext(self._gpu.current.pop() + 1)

    @cuda_call(1)
    def cuModuleLoadData(self, image):
        if (cubin := cubin_at(image)) is None:
            raise Status(_INVALID_IMAGE)
        if cubin.target != self._gpu.target:
            raise Status(_NO_BINARY_FOR_GPU)
        self._gpu.modules[handle := next(self._handles)] = cubin
        return (real.CUmodule(handle),)

    @cuda_call()
    def cuModuleUnload(self, hmod):
        held = {
            getattr(work, "module", None) for graph in list(self._gpu.graphs.values()) for work, _ in graph
        }
        self._gpu.require(int(hmod) not in held, "a module was unloaded under a CUDA graph")
        del self._gpu.modules[int(hmod)]

    @cuda_call(1)
    def cuModuleGetFunction(self, hmod, name):
        cubin = self._gpu.modules[int(hmod)]
        if (entry := cubin.entries.get(name.decode())) is None:
            raise Status(_NOT_FOUND)
        # Two mixers may have a kernel in common.
        digest, files = hashlib.sha256(cubin.content).hexdigest(), self._manifest.files
        kernels = [kernel for kernel in self._manifest.build.kernels if files[kernel.path].sha256 == digest]
        self._gpu.require(kernels, "the cubin is none of the bundle's")
        self._functions[handle := next(self._handles)] = SimpleNamespace(
            module=int(hmod), entry=entry, kernels=kernels, shared_limit=_DEFAULT_SHARED_BYTES
        )
        return (real.CUfunction(handle),)

    @cuda_call()
    def cuFuncSetAttribute(self, hfunc, attrib, value):
        modelled = real.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._gpu.require(attrib == modelled, f"{attrib!r} is not modelled")
        if value > SHARED_MEMORY[self._gpu.target]:
            raise Status(_INVALID_VALUE)
        self._functions[int(hfunc)].shared_limit = value

    @cuda_call(capturable=True)
    def cuLaunchKernel(
        self, f, gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes, hStream,
        kernelParams, extra,
    ):  # fmt: skip
        gpu, function, grid = self._gpu, self._functions[int(f)], (gridDimX, gridDimY, gridDimZ)
        kernel, entry = function.kernels[0], function.entry
        gpu.require(function.module in gpu.modules and not extra, "the module is gone, or `extra` is set")
        if (
            (blockDimX, blockDimY, blockDimZ) != (entry.threads, 1, 1)
            or sharedMemBytes > function.shared_limit
            or min(grid) < 1
            or max(grid[1:]) > 0xFFFF
        ):
            raise Status(_INVALID_VALUE)
        # A cubin does not say how much dynamic shared memory it uses, so this is the compiler's figure.
        gpu.require(sharedMemBytes >= kernel.shared_bytes, f"{kernel.name} has too little shared memory")
        # CUDA is not told how many parameters it is given, so only the cubin's own count is safe.
        gpu.require(len(kernel.parameters) == entry.parameters, f"{kernel.name} has other parameters")
        cells = (ctypes.c_uint64 * entry.parameters).from_address(kernelParams)
        pointers = [ctypes.c_uint64.from_address(cell).value for cell in cells]
        work = self._runs.work(function.kernels, grid, pointers)
        work.module = function.module
        record = SimpleNamespace(name=kernel.name, grid=grid, pointers=pointers)
        gpu.queue(hStream, work, log=lambda: gpu.kernel_launches.append(record))
        gpu.counts.enqueues += 1
