from dataclasses import replace

import numpy as np
import pytest

from s1rt.runtime.bundle.manifest import Backbone
from s1rt.runtime.errors import RequestError
from s1rt.runtime.hidden_states import tree_from_token_ids

BACKBONE = Backbone(
    hidden_size=4, vocab_size=10, max_tokens=64, conv_width=4, matrix_weights=1, image_token_id=9
)
IDS = np.array([0, 9, 9, 3, 9])
FEATURES = np.arange(12, dtype=np.float32).reshape(3, 4)
POSITIONS = np.arange(15).reshape(3, 5)


def tree_with(token_ids=IDS, image_features=FEATURES, position_ids=POSITIONS, backbone=BACKBONE):
    return tree_from_token_ids(backbone, token_ids, image_features, position_ids)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"token_ids": IDS[None], "position_ids": POSITIONS[:, None]},
        {"token_ids": IDS.tolist(), "image_features": FEATURES.tolist(), "position_ids": POSITIONS.tolist()},
        {"token_ids": IDS.astype(np.uint8), "image_features": np.asfortranarray(FEATURES, np.float16)},
    ],
    ids=["flat", "batch of one", "lists", "other types and orders"],
)
def test_every_form_of_the_inputs_gives_the_same_tree(form):
    tree = tree_with(**form)
    np.testing.assert_array_equal(tree.prefix, IDS.astype(np.int32), strict=True)
    np.testing.assert_array_equal(tree.positions, POSITIONS.astype(np.int32), strict=True)
    np.testing.assert_array_equal(tree.image.features, FEATURES, strict=True)
    assert tree.image.tokens.tolist() == [1, 2, 4]


def test_without_features_a_placeholder_is_a_token_like_any_other():
    tree = tree_with(image_features=None, position_ids=None)
    assert tree.image is None and tree.positions is None


def test_no_placeholders_and_no_feature_rows_is_text():
    assert tree_with([1, 2], FEATURES[:0], None).image is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"token_ids": []}, "token_ids must not be empty"),
        ({"token_ids": 3}, r"\[S\] or \[1, S\], not \[\]"),
        ({"token_ids": [IDS, IDS]}, r"\[S\] or \[1, S\], not \[2, 5\]"),
        ({"token_ids": [[1], [1, 2]]}, "token_ids cannot be read as an array"),
        ({"token_ids": IDS.astype(float)}, "token_ids must be integers"),
        ({"token_ids": "hello"}, "token_ids must be integers"),
        ({"token_ids": [10**30]}, "token_ids must be integers"),
        ({"token_ids": IDS - 1}, "between 0 and 9, but they run from -1"),
        ({"token_ids": IDS + 1}, "between 0 and 9, but they run from 1 to 10"),
        ({"token_ids": IDS + 2**32}, "token_ids must lie between"),
        ({"image_features": FEATURES[:2]}, r"\[3, 4\], one row for each placeholder \(id 9\).* not \[2, 4\]"),
        ({"image_features": np.zeros((4, 4))}, r"not \[4, 4\]"),
        ({"image_features": FEATURES[:, :3]}, r"not \[3, 3\]"),
        ({"image_features": FEATURES.astype(str)}, "must be numbers"),
        ({"image_features": FEATURES * 1j}, "must be numbers"),
        ({"image_features": FEATURES + np.nan}, "must be finite"),
        ({"image_features": np.full((3, 4), 1e300)}, "must be finite in FP32"),
        ({"position_ids": None}, "image_features need position_ids"),
        ({"position_ids": POSITIONS[0]}, r"\[3, 1, 5\] or \[3, 5\], not \[5\]"),
        ({"position_ids": POSITIONS.T}, r"not \[5, 3\]"),
        ({"position_ids": POSITIONS[:, :4]}, r"not \[3, 4\]"),
        ({"position_ids": POSITIONS - 1}, "position_ids must lie between 0"),
        ({"position_ids": POSITIONS + 2**32}, "position_ids must lie between 0"),
        ({"position_ids": POSITIONS / 2}, "position_ids must be integers"),
        ({"backbone": replace(BACKBONE, image_token_id=None)}, "takes no image_features"),
    ],
)
def test_a_wrong_count_width_range_or_type_is_a_422(fault, message):
    with pytest.raises(RequestError, match=message) as refusal:
        tree_with(**fault)
    assert refusal.value.status == 422
