import json

import numpy as np
import pytest

from s1rt.export.families.cua.config import read_cua_config
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.families.cua.config import largest_image
from tests.support.cua_cases import BASE, planner_for


def base_with(folder, processor=(), text=(), tower=(), encoding="utf-8"):
    config = json.loads((BASE / "config.json").read_bytes())
    config["text_config"].update(text)
    config["vision_config"].update(tower)
    settings = json.loads((BASE / "preprocessor_config.json").read_bytes()) | dict(processor)
    (folder / "config.json").write_text(json.dumps(config), encoding)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings), encoding)
    return folder


@pytest.mark.parametrize(
    ("max_pixels", "limits"),
    [
        (None, (2048, 4 << 20, 8 << 20, 1056, 4096)),
        (1920 * 1080, (2880, 8_294_400, 16_588_800, 2075, 5115)),
        (2560 * 1440, (3840, 14_745_600, 29_491_200, 3663, 6703)),
        (3840 * 2160, (5760, 33_177_600, 66_355_200, 8200, 11_240)),
    ],
)
def test_the_other_limits_follow_max_pixels(max_pixels, limits):
    c = read_cua_config(BASE, "multimodal", max_pixels)
    assert (c.max_side, c.max_image_bytes, c.max_body_bytes, c.max_image_tokens, c.max_tokens) == limits


def test_text_mode_needs_no_processor_and_stays_inside_the_window(tmp_path):
    (base_with(tmp_path, text={"max_position_embeddings": 900}) / "preprocessor_config.json").unlink()
    assert read_cua_config(tmp_path, "text").max_tokens == 900
    assert read_cua_config(BASE, "text").max_tokens == 16_384


@pytest.mark.parametrize(
    ("size", "resized"),
    [((400, 240), (384, 256)), ((2000, 10), (3648, 32)), ((1, 1), (256, 256)), ((1920, 1080), (1920, 1088))],
)
def test_sides_round_to_even_multiples_and_small_images_are_enlarged(size, resized):
    rows, columns = planner_for("multimodal").config.vision.token_grid(*size)
    assert (32 * columns, 32 * rows) == resized


def test_images_over_the_processors_area_are_shrunk(tmp_path):
    vision = read_cua_config(base_with(tmp_path, {"max_pixels": 200_000}), "multimodal").vision
    assert vision.token_grid(1000, 500).tolist() == [9, 19]


@pytest.mark.parametrize("max_pixels", [1, 3000, 70_000])
def test_max_image_tokens_is_the_most_over_all_accepted_sizes(max_pixels):
    config = read_cua_config(BASE, "multimodal", max_pixels)
    w, h = np.indices((config.max_side, config.max_side)) + 1
    accepted = (w * h <= max_pixels) & (np.maximum(w, h) <= 200 * np.minimum(w, h))
    assert config.vision.token_grid(w[accepted], h[accepted]).prod(axis=0).max() == config.max_image_tokens
    width, height = largest_image(config.vision, max_pixels)
    assert accepted[width - 1, height - 1]


def test_configs_saved_as_utf16_give_the_same_result(tmp_path):
    config = read_cua_config(base_with(tmp_path, encoding="utf-16"), "multimodal")
    assert config == planner_for("multimodal").config


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"processor": {"resample": 2}}, "sets resample to 2"),
        ({"processor": {"do_normalize": False}}, "do_normalize"),
        ({"processor": {"rescale_factor": 1}}, "rescale_factor"),
        ({"processor": {"image_processor_type": "CLIPImageProcessor"}}, "image_processor_type"),
        ({"processor": {"image_std": [0.5, 0, 0.5]}}, "image_std"),
        ({"processor": {"patch_size": 14}}, "same checkpoint"),
        ({"tower": {"num_position_embeddings": 2300}}, "square"),
        ({"text": {"max_position_embeddings": 1000}}, "Lower --max-pixels"),
    ],
)
def test_settings_that_are_not_implemented_are_named(tmp_path, changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        read_cua_config(base_with(tmp_path, **changes), "multimodal")


@pytest.mark.parametrize(
    ("mode", "max_pixels"), [("text", 1 << 20), ("multimodal", 0), ("multimodal", 10**9)]
)
def test_a_senseless_max_pixels_is_refused(mode, max_pixels):
    with pytest.raises(CheckpointError, match="--max-pixels"):
        read_cua_config(BASE, mode, max_pixels)
