"""Preprocessing against torch and transformers, on sizes that no recording has."""

import numpy as np
import pytest
import torch
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from s1rt.runtime.images.patches import Patches
from s1rt.runtime.images.resize import resize
from tests.support.cua_cases import planner_for

RANDOM_SIZES = np.random.default_rng(0).integers(1, 300, (20, 4)).tolist()


@pytest.mark.parametrize(
    ("width", "height", "new_width", "new_height"),
    [(1920, 1080, 1920, 1088), (2000, 10, 3648, 32), (1, 1, 256, 256), (1500, 900, 32, 64), *RANDOM_SIZES],
)
def test_resizing_equals_torchs_8_bit_bicubic_kernel(width, height, new_width, new_height):
    # A third of the noise is black and a third white, so that the filter overshoots.
    planes = np.random.default_rng(1).integers(-255, 510, (3, height, width)).clip(0, 255).astype(np.uint8)
    expected = torch.nn.functional.interpolate(
        torch.from_numpy(planes)[None], (new_height, new_width), mode="bicubic", antialias=True
    )
    assert np.array_equal(resize(planes, new_width, new_height), expected[0].numpy())


@pytest.mark.parametrize(("width", "height"), [(320, 240), (270, 410), (2000, 10)])
def test_the_towers_tables_equal_those_of_transformers(width, height):
    vision = planner_for("multimodal").config.vision
    patches = Patches.cut(np.zeros((3, height, width), np.uint8), vision)
    grid, tokens = torch.tensor([patches.grid_thw]), patches.rows * patches.columns
    rows, weights = get_vision_interpolation_indices_and_weights(
        grid, vision.table_side, align_corners=True, spatial_merge_size=vision.merge_size
    )
    expected = {
        "pixels": np.full((tokens, 4, 1536), -1, np.float32),
        "table_rows": rows.int().numpy().reshape(tokens, 4, 4),
        "table_weights": weights.numpy().reshape(tokens, 4, 4),
        "grid_positions": get_vision_position_ids(grid, vision.merge_size)
        .int()
        .numpy()
        .reshape(tokens, 4, 2),
        "valid": np.ones(tokens, np.int32),
    }
    inputs = patches.tower_inputs()
    assert inputs.keys() == expected.keys()
    for name, tensor in inputs.items():
        assert tensor.flags.c_contiguous
        np.testing.assert_allclose(tensor, expected[name], rtol=0, atol=1e-7, strict=True)
