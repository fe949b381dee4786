"""Bicubic resizing of 8-bit images, equal bit for bit to torchvision's.

Pillow's filter has the same shape but rounds its weights differently, which is enough to move answers.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from s1rt.scoring.arrays import Doubles, Ints

Planes: TypeAlias = NDArray[np.uint8]
"""[channels, height, width]"""

_TILE = 32
"""Outputs per matrix product: enough to keep BLAS busy, few enough that the band is not mostly zeros."""


def resize(planes: Planes, width: int, height: int) -> Planes:
    return _resample(_resample(planes, width, axis=2), height, axis=1)


def _resample(planes: Planes, length: int, axis: int) -> Planes:
    if planes.shape[axis] == length:
        return planes
    sources, weights, bits = _taps(planes.shape[axis], length)
    # Every partial sum is a whole number of 2^-bits, so floats are exact while that number fits the mantissa.
    fits = 256 * np.abs(weights).sum(axis=1).max() < 1 << 24
    dtype: type[np.floating] = np.float32 if fits else np.float64
    result = np.empty((*planes.shape[:axis], length, *planes.shape[axis + 1 :]), np.uint8)
    for start in range(0, length, _TILE):
        tile = slice(start, start + _TILE)
        low, high = sources[tile].min(), sources[tile].max() + 1
        band = np.zeros((len(sources[tile]), high - low), dtype)
        np.add.at(band, (np.arange(len(band))[:, None], sources[tile] - low), weights[tile] / (1 << bits))
        if axis == 1:
            sums, target = band @ planes[:, low:high].astype(dtype), result[:, tile]
        else:
            sums, target = planes[:, :, low:high].astype(dtype) @ band.T, result[:, :, tile]
        sums += 0.5
        target[...] = sums.clip(0, 255, out=sums)
    return result


def _taps(inputs: int, outputs: int) -> tuple[Ints, Doubles, int]:
    """Return the [outputs, taps] inputs that each output reads, their weights times 2^bits, and bits."""
    scale = inputs / outputs
    stretch = max(scale, 1.0)
    centres = scale * (np.arange(outputs)[:, None] + 0.5)
    first = np.maximum((centres - 2 * stretch + 0.5).astype(np.int32), 0)
    end = np.minimum((centres + 2 * stretch + 0.5).astype(np.int32), inputs)
    sources = first + np.arange((end - first).max(), dtype=np.int32)

    x = np.abs((sources - centres + 0.5) * (1 / stretch))
    near, far = (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
    weights = np.select([sources >= end, x < 1, x < 2], [0, near, far])
    weights /= weights.cumsum(axis=1)[:, -1:]  # `sum` would add in another order

    peak = weights.max()
    bits = max(bits for bits in range(23) if int(0.5 + peak * (1 << bits)) < 1 << 15)
    return np.minimum(sources, end - 1), np.trunc(weights * (1 << bits) + np.copysign(0.5, weights)), bits
