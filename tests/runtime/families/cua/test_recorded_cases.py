import hashlib
import io
import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.cua.api import CuaApi
from s1rt.runtime.images.patches import Patches, rotary_positions
from tests.support.cua_cases import (
    CASES,
    COMBINING_MARKS,
    ERRORS,
    FIXTURES,
    GREY_16_BIT,
    IMAGE_CASES,
    TEXT_CASES,
    UNSAFE,
    load_case,
    planner_for,
)


def planned(name):
    case = load_case(name)
    return case, planner_for(case["adapter"], legacy=name in UNSAFE).plan(case["request"])


def status_of(action):
    try:
        action()
    except RequestError as error:
        assert isinstance(error.detail, str) and 0 < len(error.detail.encode()) < 400
        return error.status
    return 200


@pytest.mark.parametrize("name", TEXT_CASES + IMAGE_CASES)
def test_prefix_plus_block_is_the_recorded_prompt(name):
    case, plan = planned(name)
    [tree] = plan.trees
    assert [block.name for block in tree.blocks] == list(case["questions"])
    for prompt, block, recorded in zip(plan.prompts, tree.blocks, case["questions"].values(), strict=True):
        ids = recorded.get("token_ids_with_tokenizer_json_pattern", recorded["token_ids"])
        assert prompt.text == recorded["prompt"]
        assert [*tree.prefix, *block.ids] == ids
        assert (block.readout.last, block.readout.options) == (len(ids) - 1, len(recorded["letter_logits"]))


@pytest.mark.parametrize("name", CASES["multimodal"])
def test_pixels_are_bit_exact(name):
    case, plan = planned(name)
    screenshot, patches = plan.image.screenshot, plan.image.patches
    assert {
        "size_wh": [screenshot.width, screenshot.height],
        "grid_thw": list(patches.grid_thw),
        "pixel_values_sha256": hashlib.sha256(patches.pixel_values.tobytes()).hexdigest(),
    } == case["image"]
    assert sum(len(prompt.ids) for prompt in plan.prompts) == case["response"]["usage"]["input_tokens"]


def test_16_bit_grey_departs_from_the_recording_which_clips_to_white():
    case, plan = planned(GREY_16_BIT)
    image = Image.open(io.BytesIO(plan.image.screenshot.file))
    clipped = np.asarray(image.convert("RGB")).transpose(2, 0, 1)
    recorded = Patches.cut(clipped, planner_for("multimodal").config.vision).pixel_values
    assert hashlib.sha256(recorded.tobytes()).hexdigest() == case["image"]["pixel_values_sha256"]
    assert (clipped == 255).mean() > 0.5
    assert np.abs(plan.image.screenshot.decode() - np.asarray(image) / 257).max() < 1
    assert not np.array_equal(plan.image.patches.pixel_values, recorded)


@pytest.mark.parametrize("name", TEXT_CASES + IMAGE_CASES)
def test_recorded_logits_give_the_recorded_response(name):
    case, plan = planned(name)
    logits = [np.array(question["letter_logits"], np.float32) for question in case["questions"].values()]
    response, recorded = plan.respond(logits), case["response"]
    assert list(response) == list(recorded)
    assert response["model"] == recorded["model"]
    assert (response["usage"] == recorded["usage"]) == (name != COMBINING_MARKS)
    assert list(response["answers"]) == list(recorded["answers"])
    for decision, (question, expected) in zip(
        plan.decisions(logits), recorded["answers"].items(), strict=True
    ):
        answer = response["answers"][question]
        assert list(answer) == list(expected)
        assert list(answer["probabilities"]) == list(expected["probabilities"])
        assert answer == expected | {
            "probabilities": pytest.approx(expected["probabilities"], abs=2e-7),
            "confidence": pytest.approx(expected["confidence"], abs=1e-6),
        }
        assert (decision.question, decision.kind) == (question, "choice")
        assert dict(zip(decision.names, decision.probabilities, strict=True)) == answer["probabilities"]


def test_positions_are_the_recorded_ones_up_to_a_second_image():
    tensors = load_file(FIXTURES / "cases" / "language" / "two-spans.safetensors")
    rows, columns = tensors["image_grid_thw"][0, 1:] // 2
    start, second = tensors["image_token_indices"][[0, rows * columns]]
    assert rows != columns
    assert np.array_equal(
        rotary_positions(second, start, rows, columns), tensors["position_ids"][:, 0, :second]
    )


@pytest.mark.parametrize("case", ERRORS, ids=str)
def test_bodies_get_the_recorded_status_over_http_and_in_the_library(case):
    planner, raw = planner_for(case.adapter, legacy=case.name.startswith("unknown")), case.raw
    assert status_of(lambda: planner.plan(CuaApi(planner, None).parse(raw))) == case.status
    if case.status != 400 or case.name in (
        "array body",
        "NaN",
        "Infinity",
        "float overflow",
        "lone surrogate",
    ):
        assert status_of(lambda: planner.plan(json.loads(raw))) == case.status
