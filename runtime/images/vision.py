"""The settings of Qwen3.5's image processor, and the size to which they bring an image."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from s1rt.scoring.arrays import Ints

Size = Annotated[int, msgspec.Meta(gt=0)]
Deviation = Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class Vision:
    """How an image becomes the patches that the vision tower reads."""

    patch_size: Size
    merge_size: Size
    """An image token is a square of this many patches a side."""
    frames: Size
    """The tower was made for video, so each patch holds the image this many times."""
    table_side: Size
    """The side of the square table of position embeddings."""
    min_area: Size
    max_area: Size
    mean: tuple[float, float, float]
    std: tuple[Deviation, Deviation, Deviation]

    @property
    def patch_values(self) -> int:
        return 3 * self.frames * self.patch_size**2

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.merge_size

    def token_grid(self, width: ArrayLike, height: ArrayLike) -> Ints:
        """Return [2, ...]: the rows and columns of tokens that images of these sizes are resized to."""
        sides = np.array(np.broadcast_arrays(height, width), np.float64)
        area, step = sides[0] * sides[1], self.token_side
        nearest = np.rint(sides / step)
        enlarged = np.ceil(sides * np.sqrt(self.min_area / area) / step)
        shrunk = np.maximum(np.floor(sides / np.sqrt(area / self.max_area) / step), 1)
        rounded_area = nearest[0] * nearest[1] * step**2
        outside = [rounded_area > self.max_area, rounded_area < self.min_area]
        return np.asarray(np.select(outside, [shrunk, enlarged], nearest), np.int32)
