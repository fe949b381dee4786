"""One GPU and one stream, through CUDA calls whose every status is checked."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from s1rt.runtime.backends.contract import FATAL_ERRORS
from s1rt.runtime.errors import BackendError, DeviceLostError, S1rtError, UnavailableError, require

_OUT_OF_MEMORY, _OLD_DRIVER, _BUSY, _NO_DEVICE = 2, 35, 46, 100


@dataclass(frozen=True, eq=False)
class HostBuffer:
    """Page-locked host memory, which the GPU copies from and to without blocking the host."""

    address: int
    content: NDArray[np.uint8]


class Device:
    """Owns the stream and all memory that it hands out. Use it only inside `current`."""

    def __init__(self, ordinal: int = 0) -> None:
        """`ordinal` counts the GPUs that CUDA_VISIBLE_DEVICES leaves."""
        self._ordinal = ordinal
        try:
            self._cuda = require("cuda.bindings.runtime", "rtx")
            self._driver = require("cuda.bindings.driver", "rtx")
        except S1rtError as cause:
            raise BackendError(str(cause)) from cause
        self.lost: str | None = None
        """The failure after which the GPU cannot be trusted."""
        self._owned: dict[int, str] = {}  # address: the call that frees it
        self._graphs: list[int] = []
        (self.driver,) = self._call("cudaDriverGetVersion")
        """The newest CUDA that the driver supports, such as 13010 for 13.1."""
        self._require_gpu()
        status, properties = self._cuda.cudaGetDeviceProperties(self._ordinal)
        self.check("cudaGetDeviceProperties", status)
        self.name: str = properties.name.decode()
        self.capability: int = 10 * properties.major + properties.minor
        self.memory_bytes: int = properties.totalGlobalMem
        self.multiprocessors: int = properties.multiProcessorCount
        self.call_driver("cuInit", 0)
        # Like the one that cudaSetDevice makes, it stays for the life of the process.
        (self._context,) = self.call_driver(
            "cuDevicePrimaryCtxRetain", *self.call_driver("cuDeviceGet", ordinal)
        )
        with self.current():
            (self.stream,) = self._call("cudaStreamCreateWithFlags", self._cuda.cudaStreamNonBlocking)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the GPU current on the calling thread, and afterwards restore what the thread had.

        Restoring with cudaSetDevice would take memory on GPU 0 in a program that has never used it.
        """
        (status,) = self._driver.cuCtxPushCurrent(self._context)
        with contextlib.suppress(DeviceLostError):  # what is left on a lost GPU must still be closed
            self.check("cuCtxPushCurrent", status)
        try:
            yield
        finally:
            if not int(status):
                self._driver.cuCtxPopCurrent()

    def require_alive(self) -> None:
        if self.lost:
            raise self._loss()

    def allocate(self, size: int, purpose: str) -> int:
        status, address = self._cuda.cudaMalloc(size)
        if int(status) == _OUT_OF_MEMORY:
            self._cuda.cudaGetLastError()  # or TensorRT would find the error, and take it for its own
            free = self.free_bytes()
            raise UnavailableError(
                f"{self.name} has {free / 1e9:.2f} GB free, but {purpose} needs {size / 1e9:.2f} GB. "
                "Stop other programs that use the GPU, or build with a smaller --max-tokens."
            )
        self.check("cudaMalloc", status)
        self._owned[int(address)] = "cudaFree"
        return int(address)

    def free_bytes(self) -> int:
        return self._call("cudaMemGetInfo")[0]

    def disown(self, address: int) -> None:
        """Let some GPU memory outlive this object, until another adopts it."""
        del self._owned[address]

    def adopt(self, address: int) -> None:
        self._owned[address] = "cudaFree"

    def pin(self, size: int) -> HostBuffer:
        (address,) = self._call("cudaHostAlloc", size, self._cuda.cudaHostAllocDefault)
        self._owned[address] = "cudaFreeHost"
        return HostBuffer(address, np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address)))

    def store(self, content: bytes, purpose: str) -> int:
        """Copy some constants to new memory on the GPU, and return its address."""
        address, staged = self.allocate(len(content), purpose), self.pin(len(content))
        staged.content[:] = np.frombuffer(content, np.uint8)
        self.upload(address, staged, len(content))
        self.synchronise()
        self.free(staged.address)
        return address

    def free(self, address: int) -> None:
        self._call(self._owned[address], address)
        del self._owned[address]

    def upload(self, target: int, source: HostBuffer, size: int) -> None:
        kind = self._cuda.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._call("cudaMemcpyAsync", target, source.address, size, kind, self.stream)

    def download(self, target: HostBuffer, source: int, size: int) -> None:
        kind = self._cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._call("cudaMemcpyAsync", target.address, source, size, kind, self.stream)

    def capture(self, enqueue: Callable[[], object]) -> Callable[[], object]:
        """Record what `enqueue` puts on the stream as a CUDA graph, and return a call that replays it."""
        # Other threads of a program that embeds us may go on using CUDA meanwhile.
        mode = self._cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        self._call("cudaStreamBeginCapture", self.stream, mode)
        try:
            enqueue()
        except BaseException:
            with contextlib.suppress(BackendError):  # it would say only that the capture was invalidated
                self._call("cudaGraphDestroy", *self._call("cudaStreamEndCapture", self.stream))
            raise
        (graph,) = self._call("cudaStreamEndCapture", self.stream)
        try:
            (executable,) = self._call("cudaGraphInstantiate", graph, 0)
        finally:
            self._call("cudaGraphDestroy", graph)
        self._graphs.append(executable)
        return partial(self._call, "cudaGraphLaunch", executable, self.stream)

    def synchronise(self) -> None:
        """Wait for the stream. Whatever the code of a failure here, queued work went wrong."""
        (status,) = self._cuda.cudaStreamSynchronize(self.stream)
        self.check("cudaStreamSynchronize", status, fatal=True)

    def destroy_graphs(self) -> None:
        """Destroy the CUDA graphs, which must go before the contexts and kernels that they hold."""
        while self._graphs:
            with contextlib.suppress(BackendError):
                self._call("cudaGraphExecDestroy", self._graphs.pop())

    def close(self) -> None:
        """Free everything. On a lost GPU these calls fail, and nothing is left to do about it."""
        with self.current():
            self.destroy_graphs()
            for address in list(self._owned):
                with contextlib.suppress(BackendError):
                    self.free(address)
            with contextlib.suppress(BackendError):
                self._call("cudaStreamDestroy", self.stream)

    def _require_gpu(self) -> None:
        driver = self.driver
        if not driver:
            raise BackendError("No NVIDIA driver is installed, so there is no GPU to use.")
        status, count = self._cuda.cudaGetDeviceCount()
        if int(status) == _OLD_DRIVER:
            raise BackendError(
                f"The NVIDIA driver supports CUDA {driver // 1000}.{driver % 1000 // 10}, which is too old. "
                "CUDA 13 needs driver 580 or later, and TensorRT-RTX may need 590."
            )
        if int(status) == _NO_DEVICE or count == 0:
            raise BackendError(
                "The NVIDIA driver finds no GPU. Check CUDA_VISIBLE_DEVICES and, in Docker, --gpus."
            )
        self.check("cudaGetDeviceCount", status)
        if not 0 <= self._ordinal < count:
            raise BackendError(f"There is no GPU {self._ordinal}. Choose a device from 0 to {count - 1}.")

    def _call(self, function: str, *arguments: object) -> list[int]:
        status, *values = getattr(self._cuda, function)(*arguments)
        self.check(function, status)
        return [int(value) for value in values]

    def call_driver(self, function: str, *arguments: object) -> list[object]:
        status, *values = getattr(self._driver, function)(*arguments)
        self.check(function, status)
        return list(values)

    def check(self, function: str, status: int, *, fatal: bool = False) -> None:
        """Raise unless a call succeeded. The driver API numbers its fatal errors as the runtime API does."""
        if not (code := int(status)):
            return
        failure = f"{function} failed with CUDA error {code} ({getattr(status, 'name', 'unknown')})"
        if fatal or code in FATAL_ERRORS:
            self.lost = self.lost or failure
            raise self._loss()
        self._cuda.cudaGetLastError()
        raise (UnavailableError if code in (_OUT_OF_MEMORY, _BUSY) else BackendError)(f"{failure}.")

    def _loss(self) -> DeviceLostError:
        return DeviceLostError(f"The GPU is lost: {self.lost}. Restart the process.")
