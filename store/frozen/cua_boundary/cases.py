"""Presents a boundary dump to the verifier as frozen cases."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.cua.config import PUBLISHED_VERSION
from s1rt.runtime.families.cua.planner import VISION_GRAPH
from s1rt.store.frozen.cua_boundary.reader import BoundaryQuestion, read_boundary
from s1rt.store.frozen.format import FINAL, DamagedError, Frozen, FrozenCase, Recording


def read_cases(folder: Path) -> Frozen:
    try:
        boundary = read_boundary(folder)
    except BundleError as error:
        raise DamagedError(str(error)) from error
    cases = [case for question in boundary.questions for case in _cases_of(question)]
    precision = Precision.FP32 if boundary.dtype == "float32" else Precision.BF16
    return Frozen(folder, boundary.files, cases, precision)


def _cases_of(question: BoundaryQuestion) -> Iterator[FrozenCase]:
    """Yield two cases: one runs the vision tower, and one gives the language model the recorded features."""
    tensors, name = question.tensors, question.question
    ids = tensors.input_ids[0].astype(np.int32)
    tokens = np.arange(len(ids), dtype=np.int32)
    whole = FrozenCase(
        name=f"{question.case}: {name}",
        request=question.request | {"questions": {name: question.request["questions"][name]}},
        response={
            "model": f"{PUBLISHED_VERSION}:multimodal",
            "answers": {name: question.answer},
            "usage": {"input_tokens": len(ids), "output_tokens": 0},
        },
        token_ids=ids,
        recordings={VISION_GRAPH: Recording(tensors.image_features)},
        logits=[tensors.candidate_logits],
    )
    language = {
        "input": Recording(tensors.inputs_embeds[0], tokens),
        FINAL: Recording(tensors.last_hidden_state, tokens[-1:]),
    }
    yield whole
    yield replace(
        whole, name=f"{whole.name} (language alone)", recordings=language, features=tensors.image_features
    )
