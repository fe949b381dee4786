"""Turns a matrix into 7-bit codes, and chooses how the rows that it multiplies are prepared.

For rows x, smoothing factors f and an orthogonal rotation R, x Wᵀ = (x f R) (W / f R)ᵀ. Smoothing evens out
the channels between the two sides, and the rotation spreads what still stands out over a block of channels.
Then one scale for each token and one for each row of W lose little.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from s1rt.scoring.arrays import Array, Floats

BLOCK = 64
"""The channels that are rotated together. Other widths are padded with zeros to a multiple of it."""

LARGEST_CODE = 127
LARGEST_WEIGHT_CODE = 63
"""Without VNNI, x86 adds two products of a u8 and an s8 in 16 bits, and 2 * 255 * 63 still fits those."""

_QUIET_CHANNEL = 0.1
"""No channel of the rows counts as less than this share of the median, since other requests may use it."""
_UNUSED_CHANNEL = 1e-6
"""The same for the weights, where it only keeps the factors from zero."""


@dataclass(frozen=True, eq=False)
class Quantised:
    codes: Array
    """int8 [rows, padded channels]"""
    scales: Floats
    """[rows]"""


def rotation() -> Floats:
    """Build Sylvester's Hadamard matrix of one block, scaled so that it is its own inverse."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < BLOCK:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix * np.float32(BLOCK**-0.5)


def padded(channels: int) -> int:
    return channels + -channels % BLOCK


def in_blocks(matrix: Floats) -> Floats:
    """Cut a matrix's padded rows into blocks, as [blocks, BLOCK]."""
    return np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % BLOCK))).reshape(-1, BLOCK)


def channel_energy(rows: Floats) -> Floats:
    """Sum each channel's share of its token's squared length, so that every token counts alike."""
    squares = np.square(rows)
    energy: Floats = (squares / squares.sum(axis=1, keepdims=True).clip(1e-30)).sum(axis=0)
    return energy


def smoothing_factors(energy: Floats, matrices: Iterable[Floats]) -> Floats:
    """Choose a factor for each channel of the rows, from their `channel_energy` and what multiplies them.

    After the rotation, rounding adds a variance that is proportional to Σ x² f² Σ W² / f², which is least at
    f⁴ = W² / x². Random signs keep an offset that the channels share from collecting in one of them.
    """
    weights = np.sum([np.einsum("rc,rc->c", matrix, matrix) for matrix in matrices], axis=0)
    factors = (_relative(weights, _UNUSED_CHANNEL) / _relative(energy, _QUIET_CHANNEL)) ** 0.25
    signs = np.random.default_rng(0).choice([-1, 1], len(factors))
    signed: Floats = (factors * signs).astype(np.float32)
    return signed


def quantise(matrix: Floats, largest_code: int) -> Quantised:
    """Rotate each row of a matrix, and round it so that its largest value gets the largest code."""
    rotated = (in_blocks(matrix) @ rotation()).reshape(len(matrix), -1)
    scales = np.maximum(rotated.max(axis=1), -rotated.min(axis=1)).clip(1e-30) / np.float32(largest_code)
    rotated /= scales[:, None]
    return Quantised(np.rint(rotated, out=rotated).astype(np.int8), scales)


def _relative(energy: Array, least: float) -> Array:
    typical = np.median(energy) or energy.mean() or 1
    relative: Array = np.maximum(energy / typical, least)
    return relative
