"""A strict stand-in for `cuda.bindings.runtime`."""

import functools
import itertools
import threading

import numpy as np
from cuda.bindings import runtime as real

from tests.support.stand_in_cuda import Stream, poisoned

SUCCESS = real.cudaError_t.cudaSuccess
_CAPTURE_INVALIDATED = 901


def cuda_call(values=0, *, needs_device=True, capturable=False):
    """Give a method the bindings' convention: a tuple of the status and `values` results."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments):
            with self._gpu.call(method.__name__, needs_device=needs_device) as code:
                if not capturable:
                    self._gpu.require_no_capture(method.__name__)
                try:
                    if code:
                        raise Status(code)
                    return (self._status(0), *(method(self, *arguments) or ()))
                except Status as status:
                    return (self._status(status.args[0]), *[None] * values)

        return call

    return decorate


class Status(Exception):
    pass


class Cuda:
    cudaMemcpyKind = real.cudaMemcpyKind
    cudaStreamNonBlocking = real.cudaStreamNonBlocking
    cudaHostAllocDefault = real.cudaHostAllocDefault
    cudaStreamCaptureMode = real.cudaStreamCaptureMode
    _status = real.cudaError_t

    def __init__(self, gpu):
        self._gpu, self._handles = gpu, itertools.count(0x100, 0x100)

    def cudaGetLastError(self):
        return (real.cudaError_t(self._gpu.error),)

    @cuda_call(1, needs_device=False)
    def cudaDriverGetVersion(self):
        return (self._gpu.driver,)

    @cuda_call(1, needs_device=False)
    def cudaGetDeviceCount(self):
        if self._gpu.driver < 13_000 or not self._gpu.count:
            raise Status(100 if self._gpu.driver >= 13_000 else 35)
        return (self._gpu.count,)

    @cuda_call(1, needs_device=False)
    def cudaGetDeviceProperties(self, device):
        properties = real.cudaDeviceProp()
        properties.name = self._gpu.name.encode().ljust(256, b"\0")
        properties.totalGlobalMem = self._gpu.memory_bytes
        properties.multiProcessorCount = self._gpu.multiprocessors
        properties.major, properties.minor = self._gpu.capability_of(device)
        return (properties,)

    @cuda_call(2)
    def cudaMemGetInfo(self):
        return self._gpu.memory_bytes - self._gpu.allocated_bytes, self._gpu.memory_bytes

    @cuda_call(1)
    def cudaStreamCreateWithFlags(self, flags):
        self._gpu.require(flags == real.cudaStreamNonBlocking, "the stream would wait for the default one")
        stream = next(self._handles)
        self._gpu.streams[stream] = Stream(self._gpu.device)
        return (real.cudaStream_t(stream),)

    @cuda_call()
    def cudaStreamDestroy(self, stream):
        self._gpu.require(not self._gpu.stream(stream).queued, "the stream is busy")
        del self._gpu.streams[int(stream)]

    @cuda_call()
    def cudaStreamBeginCapture(self, stream, mode):
        own = real.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        self._gpu.require(mode == own, "the capture would break other threads' calls, or allow unsafe ones")
        state = self._gpu.stream(stream)
        state.captured, state.thread = [], threading.get_ident()

    def cudaStreamEndCapture(self, stream):
        """Even if it fails, the capture is over."""
        with self._gpu.call("cudaStreamEndCapture") as code:
            state = self._gpu.stream(stream)
            self._gpu.require(state.captured is not None, "no capture had begun")
            code = code or state.invalidated * _CAPTURE_INVALIDATED
            captured, state.captured, state.invalidated = state.captured, None, False
            state.thread = state.thread if state.queued else None
            return self._status(code), None if code else real.cudaGraph_t(self._keep(captured))

    @cuda_call(1)
    def cudaGraphInstantiate(self, graph, flags):
        return (real.cudaGraphExec_t(self._keep(self._gpu.graphs[int(graph)])),)

    @cuda_call()
    def cudaGraphLaunch(self, graphExec, stream):
        self._gpu.require(int(graphExec) in self._gpu.graphs, "the CUDA graph was destroyed")
        self._gpu.counts.enqueues += 1
        for work, log in self._gpu.graphs[int(graphExec)]:
            self._gpu.queue(stream, work, log=log)

    @cuda_call()
    def cudaGraphDestroy(self, graph):
        del self._gpu.graphs[int(graph)]

    @cuda_call()
    def cudaGraphExecDestroy(self, graphExec):
        del self._gpu.graphs[int(graphExec)]

    @cuda_call(1)
    def cudaMalloc(self, size):
        self._gpu.require(size > 0, "an empty allocation has a null address")
        if self._gpu.allocated_bytes + size > self._gpu.memory_bytes:
            raise Status(2)
        self._gpu.counts.allocations += 1
        return (self._gpu.allocate(size),)

    @cuda_call(1)
    def cudaHostAlloc(self, size, flags):
        self._gpu.counts.allocations += 1
        block = poisoned(size)
        self._gpu.pinned[block.ctypes.data] = block
        return (block.ctypes.data,)

    @cuda_call()
    def cudaFree(self, devPtr):
        if devPtr:
            self._free(self._gpu.blocks, devPtr)

    @cuda_call()
    def cudaFreeHost(self, ptr):
        self._free(self._gpu.pinned, ptr)

    def cudaStreamSynchronize(self, stream):
        gpu = self._gpu
        with gpu.call("cudaStreamSynchronize") as code:
            gpu.require_no_capture("cudaStreamSynchronize")
            gpu.counts.synchronises += 1
            state = gpu.stream(stream)
            queued, state.queued = state.queued, []
            try:
                for work in [] if code else queued:
                    work()
            finally:
                state.thread, state.computing = None, False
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

    def _keep(self, graph):
        self._gpu.graphs[handle := next(self._handles)] = graph
        return handle

    def _free(self, blocks, address):
        busy = any(stream.queued for stream in self._gpu.own_streams())
        self._gpu.require(not busy, "memory was freed while work was queued")
        self._gpu.require(blocks.pop(address, None) is not None, f"{address:#x} is not an allocation")
