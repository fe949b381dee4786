"""One GPU and one stream, through CUDA calls whose every status is checked."""

import contextlib
import ctypes
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from s1rt.runtime.backends.cuda_errors import FATAL_ERRORS
from s1rt.runtime.errors import BackendError, DeviceLostError, S1rtError, require

_ORDINAL = 0
"""CUDA_VISIBLE_DEVICES chooses which GPU this is."""

_OUT_OF_MEMORY, _OLD_DRIVER, _NO_DEVICE = 2, 35, 100


@dataclass(frozen=True, eq=False)
class HostBuffer:
    """Page-locked host memory, which the GPU copies from and to without blocking the host."""

    address: int
    content: NDArray[np.uint8]


class Device:
    """Owns the stream and all memory that it hands out."""

    def __init__(self) -> None:
        try:
            self._cuda = require("cuda.bindings.runtime", "rtx")
        except S1rtError as cause:
            raise BackendError(str(cause)) from cause
        self.lost: str | None = None
        """The failure after which the GPU cannot be trusted."""
        self._owned: dict[int, str] = {}  # address: the call that frees it
        self._require_gpu()
        self.enter()
        self._call("cudaFree", 0)  # creates the context, which TensorRT's JIT cache expects to find
        status, properties = self._cuda.cudaGetDeviceProperties(_ORDINAL)
        self._check("cudaGetDeviceProperties", status)
        self.name: str = properties.name.decode()
        self.capability: int = 10 * properties.major + properties.minor
        (self.stream,) = self._call("cudaStreamCreateWithFlags", self._cuda.cudaStreamNonBlocking)

    def enter(self) -> None:
        """Make the GPU current on the calling thread, unless it is lost."""
        if self.lost:
            raise self._loss()
        self._call("cudaSetDevice", _ORDINAL)

    def allocate(self, size: int, purpose: str) -> int:
        status, address = self._cuda.cudaMalloc(size)
        if int(status) == _OUT_OF_MEMORY:
            self._cuda.cudaGetLastError()  # or TensorRT would find the error, and take it for its own
            free, _ = self._call("cudaMemGetInfo")
            raise BackendError(
                f"{self.name} has {free / 1e9:.2f} GB free, but {purpose} needs {size / 1e9:.2f} GB. "
                "Stop other programs that use the GPU, or build with a smaller --max-tokens."
            )
        self._check("cudaMalloc", status)
        self._owned[int(address)] = "cudaFree"
        return int(address)

    def pin(self, size: int) -> HostBuffer:
        (address,) = self._call("cudaHostAlloc", size, self._cuda.cudaHostAllocDefault)
        self._owned[address] = "cudaFreeHost"
        return HostBuffer(address, np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address)))

    def free(self, address: int) -> None:
        self._call(self._owned[address], address)
        del self._owned[address]

    def upload(self, target: int, source: HostBuffer, size: int) -> None:
        kind = self._cuda.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._call("cudaMemcpyAsync", target, source.address, size, kind, self.stream)

    def download(self, target: HostBuffer, source: int, size: int) -> None:
        kind = self._cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._call("cudaMemcpyAsync", target.address, source, size, kind, self.stream)

    def synchronise(self) -> None:
        """Wait for the stream. Whatever the code of a failure here, queued work went wrong."""
        (status,) = self._cuda.cudaStreamSynchronize(self.stream)
        self._check("cudaStreamSynchronize", status, fatal=True)

    def close(self) -> None:
        """Free everything. On a lost GPU these calls fail, and nothing is left to do about it."""
        for address in list(self._owned):
            with contextlib.suppress(BackendError):
                self.free(address)
        with contextlib.suppress(BackendError):
            self._call("cudaStreamDestroy", self.stream)

    def _require_gpu(self) -> None:
        (driver,) = self._call("cudaDriverGetVersion")
        if not driver:
            raise BackendError("No NVIDIA driver is installed, so there is no GPU to use.")
        status, count = self._cuda.cudaGetDeviceCount()
        if int(status) == _OLD_DRIVER:
            raise BackendError(
                f"The NVIDIA driver supports CUDA {driver // 1000}.{driver % 1000 // 10}, which is too old. "
                "CUDA 13 needs driver 580 or later."
            )
        if int(status) == _NO_DEVICE or count == 0:
            raise BackendError(
                "The NVIDIA driver finds no GPU. Check CUDA_VISIBLE_DEVICES and, in Docker, --gpus."
            )
        self._check("cudaGetDeviceCount", status)

    def _call(self, function: str, *arguments: object) -> list[int]:
        status, *values = getattr(self._cuda, function)(*arguments)
        self._check(function, status)
        return [int(value) for value in values]

    def _check(self, function: str, status: int, *, fatal: bool = False) -> None:
        if not (code := int(status)):
            return
        failure = (
            f"{function} failed with CUDA error {code} ({self._cuda.cudaGetErrorString(status)[1].decode()})"
        )
        if fatal or code in FATAL_ERRORS:
            self.lost = self.lost or failure
            raise self._loss()
        self._cuda.cudaGetLastError()
        raise BackendError(f"{failure}.")

    def _loss(self) -> DeviceLostError:
        return DeviceLostError(f"The GPU is lost: {self.lost}. Restart the process.")
