"""What a boundary dump holds: the manifest, and fourteen tensors per question."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from s1rt.runtime.errors import require
from s1rt.runtime.files.digests import FileRecord
from s1rt.runtime.files.text import Json
from s1rt.scoring.arrays import Array, Floats
from s1rt.scoring.probabilities import certainty, softmax

SCHEMA = "cua-s1-multimodal-reference-v1"
BASE_CONFIG = "configs/base.json"
PROCESSOR_CONFIG = "configs/processor.json"
ADAPTER_CONFIG = "configs/adapter.json"

ModelDtype = Literal["float32", "bfloat16"]
Longs: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class BoundaryTensors:
    """For S tokens, P patches, I image tokens, hidden size H and n options."""

    input_ids: Longs  # [1, S]
    attention_mask: Longs  # [1, S]
    mm_token_type_ids: Longs  # [1, S]
    pixel_values: Floats  # [P, values]
    image_grid_thw: Longs  # [1, 3]
    image_features: Floats  # [I, H]
    image_token_indices: Longs  # [I]
    inputs_embeds: Floats  # [1, S, H]
    position_ids: Longs  # [3, 1, S]
    rope_deltas: Longs  # [1, 1]
    last_hidden_state: Floats  # [1, H]
    candidate_token_ids: Longs  # [n]
    candidate_logits: Floats  # [n]
    candidate_probabilities: Floats  # [n]


def stored_dtype(name: str, model: ModelDtype) -> np.dtype[np.generic]:
    """Return the type that a tensor has in the files."""
    if name in ("image_features", "inputs_embeds", "last_hidden_state", "candidate_logits"):
        return np.dtype(require("ml_dtypes", "verify").bfloat16 if model == "bfloat16" else model)
    return np.dtype(np.float32 if name in ("pixel_values", "candidate_probabilities") else np.int64)


@dataclass(frozen=True)
class TensorRecord:
    shape: tuple[int, ...]
    dtype: str
    sha256: str

    @classmethod
    def of(cls, tensor: Array) -> "TensorRecord":
        return cls(tensor.shape, tensor.dtype.name, hashlib.sha256(tensor.tobytes()).hexdigest())


@dataclass(frozen=True)
class QuestionRecord:
    """One question in the manifest. `request`, `image` and `tensors_file` are paths."""

    case: str
    question: str
    request: str
    image: str
    image_size_wh: tuple[int, int]
    option_keys: tuple[str, ...]
    prompt: str
    tensors_file: str
    tensors: dict[str, TensorRecord]
    answer: Json
    ordinary_score_equal: bool


@dataclass(frozen=True)
class BoundaryManifest:
    schema: str
    reference_revision: str | None
    base_revision: str | None
    adapter_revision: str | None
    weights_manifest_sha256: str | None
    environment: Json
    execution: Json
    source_sha256: dict[str, str]
    files: dict[str, FileRecord]
    questions: tuple[QuestionRecord, ...]


def probabilities_of(logits: Floats) -> Floats:
    """Compute the softmax, rounded once to FP32. Logits that are not finite give NaN, not a warning."""
    with np.errstate(invalid="ignore"):
        return softmax(logits.astype(np.float64)).astype(np.float32)


def answer_of(keys: Sequence[str], probabilities: Floats) -> dict[str, Any]:
    values: list[float] = probabilities.tolist()
    return {
        "type": "choice",
        "choice": keys[int(probabilities.argmax())],
        "probabilities": dict(zip(keys, values, strict=True)),
        "confidence": certainty(probabilities.astype(np.float64)),
    }
