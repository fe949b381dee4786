"""How far a result may lie from the frozen one. Gates are fixed when the tensors are frozen.

Each follows from E, the drift of the reference itself when it runs in BF16. E measures how much this
model amplifies rounding on these requests.
"""

from dataclasses import dataclass

import numpy as np

from s1rt.runtime.errors import S1rtError
from s1rt.scoring.arrays import Floats

ROTARY = "rotary"
"""The name of the input graph's cosines and sines, which are compared apart from its embeddings."""

_FP32_SHARE = 1 / 200
"""The part of E that FP32 may use. Its rounding is 65,536 times finer, but it adds up in other orders."""


@dataclass(frozen=True)
class Gate:
    fp32: float
    bf16: float
    drift: float
    """E."""
    bf16_mean: float | None = None
    """The largest of a million errors varies widely and needs slack. Their mean does not."""

    @classmethod
    def for_states(cls, drift: float, mean_drift: float) -> "Gate":
        """On errors divided by `magnitudes`."""
        return cls(1e-4 + _FP32_SHARE * drift, 0.01 + 2 * drift, drift, 0.001 + 2 * mean_drift)

    @classmethod
    def for_logits(cls, drift: float, mean_drift: float, largest: float) -> "Gate":
        return cls(
            2e-4 + 1e-5 * largest + _FP32_SHARE * drift, 0.04 + 3 * drift, drift, 0.01 + 2 * mean_drift
        )

    @classmethod
    def for_probabilities(cls, drift: float) -> "Gate":
        return cls(1e-4 + _FP32_SHARE * drift, 0.01 + 2 * drift, drift)

    @classmethod
    def for_words(cls, drift: float, mean_drift: float) -> "Gate":
        """On logits over the temperature. The sigmoid's slope is at most 1/4, so 0.04 here is 0.01 there."""
        return cls(4e-4 + _FP32_SHARE * drift, 0.04 + 2 * drift, drift, 0.01 + 2 * mean_drift)

    def scaled(self, factor: float) -> "Gate":
        return Gate(
            self.fp32 * factor, self.bf16 * factor, self.drift, self.bf16_mean and self.bf16_mean * factor
        )


@dataclass(frozen=True)
class Gates:
    tensors: dict[str, Gate]
    """By graph name, and `ROTARY`."""
    heads_alone: dict[str, float]
    """By graph name: for FP32 heads that are given the frozen hidden states."""
    answers: dict[str, Gate]
    """By question kind."""
    scoring: float = 1e-6
    """For answers that are computed from the frozen logits."""
    margin: float = 0.05
    """In BF16, a choice must stay the same if it leads by this much in FP32."""

    def scaled(self, factor: float) -> "Gates":
        return Gates(
            {name: gate.scaled(factor) for name, gate in self.tensors.items()},
            {name: limit * factor for name, limit in self.heads_alone.items()},
            {kind: gate.scaled(factor) for kind, gate in self.answers.items()},
            self.scoring * factor,
            self.margin * factor,
        )


def require_tightening(factor: float) -> None:
    if not 0 < factor <= 1:
        raise S1rtError(f"Gates can only be tightened: give a factor above 0 and at most 1, not {factor}.")


def heads_alone_limit(largest_logit: float) -> float:
    return 4e-5 + 1e-5 * largest_logit


def magnitudes(states: Floats) -> Floats:
    """[tokens, channels]: what an error in each value is measured against.

    That is the token's typical value, unless the value itself or its channel is larger. So the few
    channels that are a thousand times larger than the rest neither fail the gate nor hide other errors.
    """
    sizes = np.abs(states)
    token = 1.5 * np.median(sizes, axis=1, keepdims=True)  # the standard deviation, were they normal
    channel = np.sqrt(np.mean(np.square(states, dtype=np.float64), axis=0)).astype(np.float32)
    largest: Floats = np.maximum(sizes, np.maximum(token, channel))
    return largest.clip(np.finfo(np.float32).tiny)
