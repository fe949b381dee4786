"""The relations that tie one question's tensors to each other, to its request and to the configs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np

from s1rt.runtime.families.cua.prompt import prompt_parts, shared_parts
from s1rt.runtime.families.cua.request import Choice
from s1rt.runtime.families.cua.screenshot import Screenshot
from s1rt.runtime.files.text import Json
from s1rt.runtime.images.patches import Patches, rotary_positions
from s1rt.store.frozen.cua_boundary.format import BoundaryTensors, QuestionRecord, answer_of, probabilities_of

Relations = Iterator[tuple[bool | np.bool, str]]
"""Whether each holds, and what is wrong if not. A relation may rely on those before it."""

_LETTER_A = 32
_PROBABILITY_TOLERANCE = 1e-7
_FP32_SOFTMAX_ERROR = 2.0**-22
"""Relative. The format's tolerance is counted from an FP32 softmax, and torch's lies this far from ours."""


@dataclass(frozen=True)
class _Text:
    hidden_size: int
    vocab_size: int


@dataclass(frozen=True)
class BaseConfig:
    image_token_id: int
    text_config: _Text


def entry_relations(entry: QuestionRecord, question: Choice, screenshot: Screenshot) -> Relations:
    yield entry.ordinary_score_equal, "ordinary_score_equal is not true"
    size = (screenshot.width, screenshot.height)
    yield entry.image_size_wh == size, f"image_size_wh is not {list(size)}, the size of the request's image"
    yield entry.option_keys == question.option_keys, "option_keys are not the request's options in order"
    prompt = "".join(prompt_parts(shared_parts(None), question))
    yield entry.prompt == prompt, "prompt is not the one that the request gives"


def tensor_relations(
    tensors: BoundaryTensors, entry: QuestionRecord, patches: Patches, base: BaseConfig
) -> Relations:
    yield from _shapes(tensors, patches, base.text_config.hidden_size, len(entry.option_keys))
    grid = list(patches.grid_thw)
    yield tensors.image_grid_thw.tolist() == [grid], f"image_grid_thw is not {grid}, the grid of the image"
    yield np.array_equal(tensors.pixel_values, patches.pixel_values), "pixel_values are not the image's"
    yield from _sequence(tensors, patches, base)
    yield from _readout(tensors, entry)


def _shapes(tensors: BoundaryTensors, patches: Patches, hidden: int, options: int) -> Relations:
    tokens, image_tokens = tensors.input_ids.size, len(patches.pixels)
    shapes = {
        "input_ids": (1, tokens),
        "attention_mask": (1, tokens),
        "mm_token_type_ids": (1, tokens),
        "pixel_values": patches.pixel_values.shape,
        "image_grid_thw": (1, 3),
        "image_features": (image_tokens, hidden),
        "image_token_indices": (image_tokens,),
        "inputs_embeds": (1, tokens, hidden),
        "position_ids": (3, 1, tokens),
        "rope_deltas": (1, 1),
        "last_hidden_state": (1, hidden),
        "candidate_token_ids": (options,),
        "candidate_logits": (options,),
        "candidate_probabilities": (options,),
    }
    for name in (field.name for field in fields(tensors)):
        tensor, shape = getattr(tensors, name), shapes[name]
        yield tensor.shape == shape, f"{name} has the shape {list(tensor.shape)}, not {list(shape)}"
        yield np.isfinite(tensor).all(), f"{name} is not finite"


def _sequence(tensors: BoundaryTensors, patches: Patches, base: BaseConfig) -> Relations:
    ids, embeds, indices = tensors.input_ids[0], tensors.inputs_embeds[0], tensors.image_token_indices
    yield ((ids >= 0) & (ids < base.text_config.vocab_size)).all(), "input_ids lie outside the vocabulary"
    yield (tensors.attention_mask == 1).all(), "attention_mask is not all ones"
    is_image = ids == base.image_token_id
    yield np.array_equal(tensors.mm_token_type_ids[0], is_image), "mm_token_type_ids miss the placeholders"
    yield np.array_equal(indices, np.flatnonzero(is_image)), "image_token_indices are not the placeholders"
    yield (np.diff(indices) == 1).all(), "the placeholders in input_ids are not one run"

    yield np.array_equal(embeds[indices], tensors.image_features), "inputs_embeds do not hold image_features"
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    same = (embeds == embeds[first[inverse]]).all(axis=1)
    yield (same | is_image).all(), "inputs_embeds give one token two embeddings"

    positions = rotary_positions(len(ids), int(indices[0]), patches.rows, patches.columns)
    yield np.array_equal(tensors.position_ids[:, 0], positions), "position_ids do not follow from the grid"
    delta = int(positions.max()) + 1 - len(ids)
    yield tensors.rope_deltas.item() == delta, f"rope_deltas is not {delta}, as position_ids require"


def _readout(tensors: BoundaryTensors, entry: QuestionRecord) -> Relations:
    letters = _LETTER_A + np.arange(len(entry.option_keys))
    yield np.array_equal(tensors.candidate_token_ids, letters), "candidate_token_ids are not the letters"
    probabilities, softmax = tensors.candidate_probabilities, probabilities_of(tensors.candidate_logits)
    close = np.allclose(probabilities, softmax, rtol=_FP32_SOFTMAX_ERROR, atol=_PROBABILITY_TOLERANCE)
    yield close, "candidate_probabilities are not the softmax of candidate_logits"
    follows = _same_answer(entry.answer, answer_of(entry.option_keys, probabilities))
    yield follows, "the manifest's answer does not follow from candidate_probabilities"


def _same_answer(recorded: Json, computed: Json) -> bool:
    confidence = recorded.get("confidence")
    return (
        recorded == computed | {"confidence": confidence}
        and list(recorded["probabilities"]) == list(computed["probabilities"])
        and isinstance(confidence, int | float)
        and 0 <= confidence <= 1
        # Python 3.12 changed how `sum` rounds, so the entropy's last bits depend on who recorded it.
        and math.isclose(confidence, computed["confidence"], rel_tol=0, abs_tol=1e-14)
    )
