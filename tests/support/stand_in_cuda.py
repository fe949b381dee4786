"""A strict stand-in for `cuda.bindings.runtime`, with the state of the GPU behind it.

"Device" addresses cannot be dereferenced. Queued work runs only at a synchronise, and fresh memory is
poisoned, so code that reads too early or relies on zeros gets NaN and wild indices.
"""

import contextlib
import functools
import threading
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from cuda.bindings import runtime as real

POISON = 0x7FFFFFFF  # NaN as float32, and the largest int32
STICKY = {700, 702, 710, 719}
SUCCESS = real.cudaError_t.cudaSuccess


class Violation(BaseException):
    """A rule was broken that a real GPU punishes with wrong numbers, if at all. No handler may swallow it."""


@dataclass
class Counts:
    allocations: int = 0
    uploads: int = 0
    downloads: int = 0
    synchronises: int = 0
    enqueues: int = 0


class Gpu:
    """What a test may set, read and break."""

    def __init__(self):
        self.name, self.capability = "Stand-in RTX 4090", (8, 9)
        self.driver, self.count, self.memory_bytes = 13_000, 1, 24_564 << 20
        self.zero_outputs = False
        """Engines run without complaint and put out zeros, as one did on an unsupported card."""
        self.counts = Counts()
        self.launches = []
        """The graph, profile and {tensor: (address, shape)} of every enqueue."""
        self.compilations = 0
        """Contexts whose kernels the JIT cache did not hold."""
        self.error = 0
        """The sticky error, once there is one."""
        self.violations = []
        self.blocks, self.pinned, self.streams = {}, {}, {}
        self._calls, self._faults = Counter(), {}
        self._next_address = 0x7000_0000_0000_0000
        self._busy, self._thread = threading.RLock(), threading.local()

    def fail(self, function, *, on_call=1, code=700):
        """Make the n-th call from now of a CUDA function or a TensorRT method fail."""
        self._faults[function, self._calls[function] + on_call] = code

    def reset_counts(self):
        self.counts = Counts()

    @property
    def allocated_bytes(self):
        return sum(block.size for block in self.blocks.values())

    def require(self, condition, rule):
        if not condition:
            self.violations.append(rule)
            raise Violation(rule)

    @contextlib.contextmanager
    def call(self, function, *, needs_device=True):
        """Guards every call, and yields the error code that it must fail with, or 0."""
        self.require(self._busy.acquire(blocking=False), f"{function} was called by two threads at once")
        try:
            if function == "cudaSetDevice":
                self._thread.entered = True
            entered = getattr(self._thread, "entered", False)
            self.require(entered or not needs_device or self.error, f"{function} came before cudaSetDevice")
            self._calls[function] += 1
            code = self._faults.pop((function, self._calls[function]), 0)
            if code in STICKY:
                self.error = code
            yield self.error or code
        finally:
            self._busy.release()

    def allocate(self, size):
        address = self._next_address
        self._next_address += (size // 512 + 2) * 512  # never reused, so a stale address is caught
        self.blocks[address] = poisoned(size)
        return address

    def memory(self, address, size, blocks=None):
        """The bytes at an address, which must lie inside one live allocation."""
        for start, block in (self.blocks if blocks is None else blocks).items():
            if start <= address and address + size <= start + block.size:
                return block[address - start : address - start + size]
        kind = "device" if blocks is None else "pinned"
        return self.require(False, f"{size} bytes at {address:#x} are not inside a {kind} allocation")

    def queue(self, stream, work):
        self.require(int(stream) in self.streams, "work was queued on the default stream, or a destroyed one")
        self.streams[int(stream)].append(work)

    def leaks(self):
        held = {"device blocks": self.blocks, "pinned blocks": self.pinned, "streams": self.streams}
        return [f"{len(items)} {kind} leaked" for kind, items in held.items() if items]


def poisoned(size):
    return np.full(-(-size // 4), POISON, np.uint32).view(np.uint8)[:size]


def _cuda_call(values=0, *, needs_device=True):
    """Give a method the bindings' convention: a tuple of the status and `values` results."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments):
            with self._gpu.call(method.__name__, needs_device=needs_device) as code:
                try:
                    if code:
                        raise _Status(code)
                    return (SUCCESS, *(method(self, *arguments) or ()))
                except _Status as status:
                    return (real.cudaError_t(status.args[0]), *[None] * values)

        return call

    return decorate


class _Status(Exception):
    pass


class Cuda:
    cudaMemcpyKind = real.cudaMemcpyKind
    cudaStreamNonBlocking = real.cudaStreamNonBlocking
    cudaHostAllocDefault = real.cudaHostAllocDefault
    cudaGetErrorString = staticmethod(real.cudaGetErrorString)

    def __init__(self, gpu):
        self._gpu = gpu

    def cudaGetLastError(self):
        return (real.cudaError_t(self._gpu.error),)

    @_cuda_call(1, needs_device=False)
    def cudaDriverGetVersion(self):
        return (self._gpu.driver,)

    @_cuda_call(1, needs_device=False)
    def cudaGetDeviceCount(self):
        if self._gpu.driver < 13_000 or not self._gpu.count:
            raise _Status(100 if self._gpu.driver >= 13_000 else 35)
        return (self._gpu.count,)

    @_cuda_call()
    def cudaSetDevice(self, device):
        self._gpu.require(0 <= device < self._gpu.count, "there is no such device")

    @_cuda_call(1)
    def cudaGetDeviceProperties(self, device):
        major, minor = self._gpu.capability
        return (SimpleNamespace(name=self._gpu.name.encode(), major=major, minor=minor),)

    @_cuda_call(2)
    def cudaMemGetInfo(self):
        return self._gpu.memory_bytes - self._gpu.allocated_bytes, self._gpu.memory_bytes

    @_cuda_call(1)
    def cudaStreamCreateWithFlags(self, flags):
        self._gpu.require(flags == real.cudaStreamNonBlocking, "the stream would wait for the default one")
        stream = max(self._gpu.streams, default=0) + 0x100
        self._gpu.streams[stream] = []
        return (real.cudaStream_t(stream),)

    @_cuda_call()
    def cudaStreamDestroy(self, stream):
        self._gpu.require(self._gpu.streams.pop(int(stream), None) == [], "the stream is busy or unknown")

    @_cuda_call(1)
    def cudaMalloc(self, size):
        self._gpu.require(size > 0, "an empty allocation has a null address")
        if self._gpu.allocated_bytes + size > self._gpu.memory_bytes:
            raise _Status(2)
        self._gpu.counts.allocations += 1
        return (self._gpu.allocate(size),)

    @_cuda_call(1)
    def cudaHostAlloc(self, size, flags):
        self._gpu.counts.allocations += 1
        block = poisoned(size)
        self._gpu.pinned[block.ctypes.data] = block
        return (block.ctypes.data,)

    @_cuda_call()
    def cudaFree(self, devPtr):
        if devPtr:
            self._free(self._gpu.blocks, devPtr)

    @_cuda_call()
    def cudaFreeHost(self, ptr):
        self._free(self._gpu.pinned, ptr)

    def cudaStreamSynchronize(self, stream):
        gpu = self._gpu
        with gpu.call("cudaStreamSynchronize") as code:
            gpu.require(int(stream) in gpu.streams, "the stream is unknown")
            gpu.counts.synchronises += 1
            queued, gpu.streams[int(stream)] = gpu.streams[int(stream)], []
            for work in [] if code else queued:
                work()
            return (real.cudaError_t(code),)

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        gpu = self._gpu
        gpu.require(not gpu.error, "a copy was queued on a lost device")
        with gpu.call("cudaMemcpyAsync") as code:
            if code:
                return (real.cudaError_t(code),)
            if kind == real.cudaMemcpyKind.cudaMemcpyHostToDevice:
                gpu.counts.uploads += 1
                target, source = gpu.memory(dst, count), gpu.memory(src, count, gpu.pinned)
            else:
                gpu.require(kind == real.cudaMemcpyKind.cudaMemcpyDeviceToHost, f"{kind!r} is not modelled")
                gpu.counts.downloads += 1
                target, source = gpu.memory(dst, count, gpu.pinned), gpu.memory(src, count)
                target[:] = poisoned(count)
            gpu.queue(stream, lambda: np.copyto(target, source))
            return (SUCCESS,)

    def _free(self, blocks, address):
        self._gpu.require(not any(self._gpu.streams.values()), "memory was freed while work was queued")
        self._gpu.require(blocks.pop(address, None) is not None, f"{address:#x} is not an allocation")
