"""Cuts an image into patches, and says where each patch and each token of a prompt lies."""

from dataclasses import dataclass

import numpy as np

from s1rt.runtime.images.resize import Planes, resize
from s1rt.runtime.images.vision import Vision
from s1rt.scoring.arrays import Array, Floats, Ints


@dataclass(frozen=True, eq=False)
class Patches:
    """An image as the vision tower reads it: I image tokens row by row, each a square of M patches."""

    vision: Vision
    rows: int
    columns: int
    """Both count image tokens."""
    pixels: Floats
    """[I, M, channel * frame * y * x]"""

    @classmethod
    def cut(cls, planes: Planes, vision: Vision) -> "Patches":
        rows, columns = vision.token_grid(planes.shape[2], planes.shape[1]).tolist()
        merge, side = vision.merge_size, vision.patch_size
        resized = resize(planes, columns * vision.token_side, rows * vision.token_side)
        ordered = resized.reshape(3, rows, merge, side, columns, merge, side).transpose(1, 4, 2, 5, 0, 3, 6)
        mean, std = np.array([vision.mean, vision.std], np.float32)[..., None, None] * np.float32(255)
        pixels = np.empty((rows * columns, merge**2, 3, vision.frames, side**2), np.float32)
        pixels[...] = ordered.reshape(rows * columns, merge**2, 3, 1, side**2)
        pixels -= mean
        pixels /= std
        return cls(vision, rows, columns, pixels.reshape(rows * columns, merge**2, -1))

    @property
    def grid_thw(self) -> tuple[int, int, int]:
        """Frames, rows and columns of patches, as transformers gives them."""
        return 1, self.rows * self.vision.merge_size, self.columns * self.vision.merge_size

    @property
    def pixel_values(self) -> Floats:
        """[patches, values], as transformers gives them."""
        return self.pixels.reshape(-1, self.vision.patch_values)

    def tower_inputs(self) -> dict[str, Array]:
        merge, side, tokens = self.vision.merge_size, self.vision.table_side, len(self.pixels)
        corners = np.indices((self.rows, self.columns)).reshape(2, -1).T * merge
        places = corners[:, None] + np.indices((merge, merge)).reshape(2, -1).T  # [I, M, (row, column)]

        # The position table is stretched over the grid, corner to corner; in FP32, as in transformers.
        last = np.maximum(np.array(self.grid_thw[1:]) - 1, 1).astype(np.float32)
        stretched = places.astype(np.float32) * (side - 1) / last
        before = np.floor(stretched)
        cells = np.minimum(np.stack([before, before + 1], axis=-1), side - 1).astype(np.int32)
        shares = np.stack([1 - (stretched - before), stretched - before], axis=-1)  # [I, M, (row, column), 2]
        return {
            "pixels": self.pixels,
            "table_rows": (cells[:, :, 0, :, None] * side + cells[:, :, 1, None, :]).reshape(tokens, -1, 4),
            "table_weights": (shares[:, :, 0, :, None] * shares[:, :, 1, None, :]).reshape(tokens, -1, 4),
            "grid_positions": places.astype(np.int32, order="C"),
            "valid": np.ones(tokens, np.int32),
        }


def rotary_positions(length: int, start: int, rows: int, columns: int) -> Ints:
    """Return [3, length] time, height and width, for tokens with an image of rows x columns at `start`."""
    image = start + np.indices((1, rows, columns)).reshape(3, -1)
    after = start + max(rows, columns) + np.arange(length - start - rows * columns)
    return np.hstack([np.tile(np.arange(start), (3, 1)), image, np.tile(after, (3, 1))], dtype=np.int32)
