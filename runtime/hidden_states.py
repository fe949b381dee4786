"""Runs the language model alone: token ids, image features and positions in, hidden states out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from s1rt.runtime.bundle.manifest import Backbone
from s1rt.runtime.errors import RequestError
from s1rt.runtime.execution.passes import STATES
from s1rt.runtime.plan import Block, GraphCall, Image, Tree
from s1rt.scoring.arrays import Array, Floats, Ints

MAX_POSITION = 1 << 24
"""Beyond it, FP32 cannot tell one position from the next."""


@dataclass(frozen=True)
class _EveryState:
    length: int

    def calls(self) -> Sequence[GraphCall]:
        return [GraphCall(STATES, rows={"rows": np.arange(self.length, dtype=np.int32)})]

    def logits(self, outputs: Sequence[Floats]) -> Floats:
        return outputs[0]


def tree_from_token_ids(
    backbone: Backbone, token_ids: ArrayLike, image_features: ArrayLike | None, position_ids: ArrayLike | None
) -> Tree:
    """Build a tree from raw ids. Every index is checked, since a GPU reads out of bounds in silence."""
    ids = _indices("token_ids", token_ids, backbone.vocab_size)
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1:
        raise RequestError(422, f"token_ids must have the shape [S] or [1, S], not {list(ids.shape)}.")
    image = None if image_features is None else _image(backbone, ids, image_features)
    if position_ids is None and image is not None:
        raise RequestError(422, "image_features need position_ids, since only you know each image's grid.")
    positions = None if position_ids is None else _positions(position_ids, len(ids))
    return Tree(ids, (Block("token_ids", ids[:0], _EveryState(len(ids))),), image, positions, trim=True)


def _image(backbone: Backbone, ids: Ints, image_features: ArrayLike) -> Image | None:
    if backbone.image_token_id is None:
        raise RequestError(422, "This model has no image placeholder token, so it takes no image_features.")
    tokens = np.flatnonzero(ids == backbone.image_token_id).astype(np.int32)
    given = _array("image_features", image_features)
    if given.shape != (len(tokens), backbone.hidden_size):
        raise RequestError(
            422,
            f"image_features must have the shape [{len(tokens)}, {backbone.hidden_size}], one row for each "
            f"placeholder (id {backbone.image_token_id}) in token_ids, not {list(given.shape)}.",
        )
    if not np.can_cast(given.dtype, np.float64):
        raise RequestError(422, f"image_features must be numbers, not {given.dtype}.")
    with np.errstate(over="ignore"):
        features = np.ascontiguousarray(given, np.float32)
    if not np.isfinite(features).all():
        raise RequestError(422, "image_features must be finite in FP32.")
    return Image(tokens, features) if len(tokens) else None


def _positions(position_ids: ArrayLike, length: int) -> Ints:
    positions = _indices("position_ids", position_ids, MAX_POSITION)
    if positions.shape not in ((3, length), (3, 1, length)):
        raise RequestError(
            422,
            f"position_ids must have the shape [3, 1, {length}] or [3, {length}], "
            f"not {list(positions.shape)}.",
        )
    return positions.reshape(3, length)


def _indices(name: str, value: ArrayLike, stop: int) -> Ints:
    array = _array(name, value)
    if not array.size:
        raise RequestError(422, f"{name} must not be empty.")
    if array.dtype.kind not in "iu":
        raise RequestError(422, f"{name} must be integers, not {array.dtype}.")
    if array.min() < 0 or array.max() >= stop:
        raise RequestError(
            422,
            f"{name} must lie between 0 and {stop - 1}, but they run from {array.min()} to {array.max()}.",
        )
    return array.astype(np.int32)


def _array(name: str, value: ArrayLike) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(422, f"{name} cannot be read as an array: {error}") from error
