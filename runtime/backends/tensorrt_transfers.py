"""Carries a pass's inputs to the GPU in one copy, and its results back in another."""

import math

import numpy as np

from s1rt.runtime.backends.device import Device, Pinned
from s1rt.runtime.backends.tensorrt_layout import MemoryMap, Place
from s1rt.scoring.arrays import Array, Floats

_SMALLEST_BYTES = 8 << 20
"""More than the tables or the logits of a usual pass take, so that the blocks seldom grow."""


class _Mirror:
    """A block of GPU memory, and a pinned block of the same size."""

    def __init__(self, device: Device, size: int) -> None:
        self.size = size
        self.address = device.allocate(size, "a pass's inputs and results")
        try:
            self.host: Pinned = device.pin(size)
        except BaseException:
            device.free(self.address)
            raise

    def view(self, place: Place, dtype: np.dtype[np.generic]) -> Array:
        end = place.offset + math.prod(place.shape) * dtype.itemsize
        return self.host.content[place.offset : end].view(dtype).reshape(place.shape)


class Transfers:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.inputs = _Mirror(device, _SMALLEST_BYTES)
        self.results = _Mirror(device, _SMALLEST_BYTES)

    def make_room(self, layout: MemoryMap) -> None:
        """Grow the blocks if they are too small. The stream must be idle."""
        self.inputs = self._holding(self.inputs, layout.input_bytes)
        self.results = self._holding(self.results, layout.result_bytes)

    def upload(self, layout: MemoryMap) -> None:
        self.inputs.host.content[: layout.input_bytes] = 0  # the padding
        for array, place in layout.uploads:
            self.inputs.view(place, array.dtype)[_corner(array.shape)] = array
        self._device.upload(self.inputs.address, self.inputs.host, layout.input_bytes)

    def download(self, layout: MemoryMap) -> None:
        if layout.results:
            self._device.download(self.results.host, self.results.address, layout.result_bytes)

    def fetched(self, layout: MemoryMap) -> dict[str, Floats]:
        """Copies of the results, without their padding. The download must have finished."""
        return {
            name: self.results.view(result.place, np.dtype(np.float32))[_corner(result.shape)].copy()
            for name, result in layout.results.items()
        }

    def _holding(self, mirror: _Mirror, size: int) -> _Mirror:
        if size <= mirror.size:
            return mirror
        larger = _Mirror(self._device, 1 << (size - 1).bit_length())
        self._device.free(mirror.address)
        self._device.free(mirror.host.address)
        return larger


def _corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))
