"""Turns the logits of a question's letters into its answer."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from s1rt.scoring.arrays import Floats
from s1rt.scoring.probabilities import softmax


def probabilities_of(logits: Floats, temperature: float = 1.0) -> Floats:
    """Compute the softmax, rounded once to FP32. Logits that are not finite give NaN, not a warning."""
    with np.errstate(invalid="ignore"):
        return softmax(logits.astype(np.float64) / temperature).astype(np.float32)


def answer_of(keys: Sequence[str], probabilities: Floats) -> dict[str, Any]:
    values: list[float] = probabilities.tolist()
    entropy = -sum(value * math.log(value) for value in values if value > 0)
    return {
        "type": "choice",
        "choice": keys[int(probabilities.argmax())],
        "probabilities": dict(zip(keys, values, strict=True)),
        "confidence": min(max(1 - entropy / math.log(len(keys)), 0.0), 1.0) if len(keys) > 1 else 1.0,
    }
