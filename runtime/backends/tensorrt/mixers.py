"""Launches the mixers' compiled kernels, as the manifest describes them, with neither Triton nor TensorRT."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from s1rt.runtime.backends.tensorrt.buffers import aligned
from s1rt.runtime.backends.tensorrt.device import Device
from s1rt.runtime.bundle.manifest import GraphFile, Kernel, TensorSpec
from s1rt.runtime.errors import require

CHUNK_TABLE = TensorSpec("chunk_table", "int32", ("chunks", 8))
SEGMENT_TABLE = TensorSpec("segment_table", "int32", ("chunks", 3))

_CPU_TABLES = ("tiles", "segments", "query_tiles")
_DEFAULT_SHARED_BYTES = 48 << 10


def as_kernels(mixer: GraphFile) -> GraphFile:
    """Describe a mixer as its kernels take it: with their tables in place of the CPU graph's."""
    tensors = (spec for spec in mixer.inputs if spec.name not in _CPU_TABLES)
    return replace(mixer, inputs=(*tensors, CHUNK_TABLE, SEGMENT_TABLE))


def scratch_offsets(kernels: Sequence[Kernel], chunks: int) -> tuple[dict[str, int], int]:
    """Lay one mixer's scratch buffers end to end. Returns their offsets, and their size in all."""
    offsets, end = {}, 0
    for name, size in {name: size for kernel in kernels for name, size in kernel.scratch.items()}.items():
        offsets[name], end = end, end + aligned(size * chunks)
    return offsets, end


def scratch_bytes(kernels: Sequence[Kernel], chunks: int) -> int:
    """The scratch that the hungriest mixer needs, on any target."""
    groups = (
        [k for k in kernels if (k.mixer, k.target) == key] for key in {(k.mixer, k.target) for k in kernels}
    )
    return max((scratch_offsets(group, chunks)[1] for group in groups), default=0)


class KernelCall:
    """One kernel launch, with its arguments packed, so that a pass only has to make the call."""

    def __init__(
        self,
        driver: Any,
        device: Device,
        function: object,
        kernel: Kernel,
        chunks: int,
        pointers: Sequence[int],
    ) -> None:
        # CUDA takes an array of pointers to the parameters' values.
        self._values = np.array(pointers, np.uint64)
        self._parameters = self._values.ctypes.data + 8 * np.arange(len(pointers), dtype=np.uint64)
        self._launch, self._check = driver.cuLaunchKernel, device.check
        grid = kernel.grid_for(chunks, device.multiprocessors)
        block, stream = (kernel.threads, 1, 1), driver.CUstream(device.stream)
        self._arguments = (
            *(function, *grid, *block, kernel.shared_bytes, stream),
            *(self._parameters.ctypes.data, 0),
        )

    def __call__(self) -> None:
        self._check("cuLaunchKernel", self._launch(*self._arguments)[0])


class Mixers:
    """The kernels for one GPU, loaded from the cubins under `folder`. Close it before the device."""

    def __init__(self, device: Device, folder: Path, kernels: Sequence[Kernel]) -> None:
        self._device, self._driver = device, require("cuda.bindings.driver", "rtx")
        self._modules: dict[str, object] = {}
        self._kernels = [kernel for kernel in kernels if kernel.target == device.capability]
        try:
            self._functions = [self._load(folder, kernel) for kernel in self._kernels]
        except BaseException:
            self.close()
            raise

    def launches(
        self, mixer: str, addresses: Mapping[str, int], chunks: int, scratch: int
    ) -> list[Callable[[], None]]:
        """Prepare a mixer's launches. `addresses` are those of its tensors and weight, by name."""
        own = [pair for pair in zip(self._functions, self._kernels, strict=True) if pair[1].mixer == mixer]
        offsets, _ = scratch_offsets([kernel for _, kernel in own], chunks)
        pointers = {"": 0, **addresses} | {name: scratch + offset for name, offset in offsets.items()}
        return [
            KernelCall(
                self._driver, self._device, function, kernel, chunks, [pointers[p] for p in kernel.parameters]
            )
            for function, kernel in own
        ]

    def close(self) -> None:
        while self._modules:
            self._driver.cuModuleUnload(self._modules.popitem()[1])  # fails only on a lost GPU

    def _load(self, folder: Path, kernel: Kernel) -> object:
        if kernel.path not in self._modules:
            image = ctypes.create_string_buffer((folder / kernel.path).read_bytes())
            (self._modules[kernel.path],) = self._device.call_driver(
                "cuModuleLoadData", ctypes.addressof(image)
            )
        (function,) = self._device.call_driver(
            "cuModuleGetFunction", self._modules[kernel.path], kernel.name.encode()
        )
        if kernel.shared_bytes > _DEFAULT_SHARED_BYTES:
            limit = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._device.call_driver("cuFuncSetAttribute", function, limit, kernel.shared_bytes)
        return function
