"""Carries a pass's inputs to the GPU in one copy, and its results back in another."""

import math

import numpy as np

from s1rt.runtime.backends.tensorrt.device import Device, HostBuffer
from s1rt.runtime.backends.tensorrt.memory import Area, MemoryMap, Place
from s1rt.scoring.arrays import Array, Floats

USUAL_BYTES = 8 << 20
"""More than the tables or the logits of a usual pass take."""


class _StagingBuffer:
    """A block of GPU memory, and a pinned block of the same size."""

    def __init__(self, device: Device, size: int) -> None:
        self.size = size
        self.address = device.allocate(size, "a pass's inputs and results")
        try:
            self.host: HostBuffer = device.pin(size)
        except BaseException:
            device.free(self.address)
            raise

    def write(self, place: Place, array: Array) -> None:
        self._view(place)[_unpadded(array.shape)] = _to_bf16(array) if place.dtype == "bfloat16" else array

    def read(self, place: Place, shape: tuple[int, ...]) -> Floats:
        """Copy a tensor out, without its padding."""
        values = self._view(place)[_unpadded(shape)]
        return (
            (values.astype(np.uint32) << 16).view(np.float32) if place.dtype == "bfloat16" else values.copy()
        )

    def _view(self, place: Place) -> Array:
        dtype = np.dtype(np.uint16 if place.dtype == "bfloat16" else place.dtype)
        end = place.offset + math.prod(place.shape) * dtype.itemsize
        return self.host.content[place.offset : end].view(dtype).reshape(place.shape)


class Transfers:
    """The usual blocks never move, since CUDA graphs hold their addresses. A larger pass borrows others."""

    def __init__(self, device: Device, image_bytes: int) -> None:
        self._device = device
        self._blocks: dict[Area, list[_StagingBuffer]] = {
            "inputs": [_StagingBuffer(device, USUAL_BYTES + image_bytes)],
            "results": [_StagingBuffer(device, USUAL_BYTES)],
        }
        self.inputs, self.results = self._blocks["inputs"][0], self._blocks["results"][0]

    def make_room(self, layout: MemoryMap) -> None:
        """Choose the blocks for a pass. The stream must be idle."""
        self.inputs = self._holding("inputs", layout.input_bytes)
        self.results = self._holding("results", layout.result_bytes)

    def upload(self, layout: MemoryMap) -> None:
        self.inputs.host.content[: layout.input_bytes] = 0  # the padding
        for array, place in layout.uploads:
            self.inputs.write(place, array)
        self._device.upload(self.inputs.address, self.inputs.host, layout.input_bytes)

    def download(self, layout: MemoryMap) -> None:
        if layout.results:
            self._device.download(self.results.host, self.results.address, layout.result_bytes)

    def fetched(self, layout: MemoryMap) -> dict[str, Floats]:
        """Copy the results out, without their padding. The download must have finished."""
        return {
            name: self.results.read(result.place, result.shape) for name, result in layout.results.items()
        }

    def _holding(self, area: Area, size: int) -> _StagingBuffer:
        blocks = self._blocks[area]
        if size > blocks[-1].size:
            if len(blocks) > 1:
                outgrown = blocks.pop()
                self._device.free(outgrown.address)
                self._device.free(outgrown.host.address)
            blocks.append(_StagingBuffer(self._device, 1 << (size - 1).bit_length()))
        return next(block for block in blocks if size <= block.size)


def _to_bf16(values: Floats) -> Array:
    """Return the bits of the nearest BF16 values, with ties to even."""
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)  # rounding could make a NaN zero


def _unpadded(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))
