"""A model's calibration, in the shape of `calibration.json`, and the thresholds that follow from it."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from s1rt.scoring.probabilities import sigmoid

_NOUL_MARGIN = 1e-12


class UncalibratedError(LookupError):
    """The calibration has no threshold for a question."""


def _require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"`{name}` must be above 0 and finite, not {value}")


def _require_probability(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise ValueError(f"`{name}` must be from 0 to 1, not {value}")


@dataclass(frozen=True)
class Temperatures:
    choice: float = 1.0
    score: float = 1.0
    set: float = 1.0
    span: float = 1.0

    def __post_init__(self) -> None:
        _require_positive(**vars(self))


@dataclass(frozen=True)
class Anchor:
    n_tokens: float
    threshold: float

    def __post_init__(self) -> None:
        _require_positive(n_tokens=self.n_tokens, threshold=self.threshold)
        _require_probability(threshold=self.threshold)


@dataclass(frozen=True)
class LengthRule:
    """The PII threshold by the length of the text: straight lines between anchors, on logarithmic axes."""

    anchors: tuple[Anchor, ...]

    def __post_init__(self) -> None:
        if not self.anchors or any(a.n_tokens >= b.n_tokens for a, b in pairwise(self.anchors)):
            raise ValueError("`anchors` must hold one or more anchors, by rising `n_tokens`")

    def threshold(self, tokens: int) -> float:
        lengths = [math.log(anchor.n_tokens) for anchor in self.anchors]
        thresholds = [math.log(anchor.threshold) for anchor in self.anchors]
        return math.exp(np.interp(math.log(max(tokens, 1)), lengths, thresholds))


@dataclass(frozen=True)
class Bucket:
    name: str | int
    max_tokens: float
    threshold: float

    def __post_init__(self) -> None:
        if math.isnan(self.max_tokens):
            raise ValueError("`max_tokens` must be a number, not NaN")
        _require_probability(threshold=self.threshold)


@dataclass(frozen=True)
class SparseRule:
    """Raises the PII threshold to `t_sparse` for texts with at most `K` spans at `probe_threshold`."""

    K: float
    t_sparse: float
    probe_threshold: float = 0.5
    x_off_for_tokens: tuple[tuple[int, int], ...] = ()
    """The ranges of lengths whose threshold `s1rt calibrate` has fitted."""

    def __post_init__(self) -> None:
        _require_probability(t_sparse=self.t_sparse, probe_threshold=self.probe_threshold)


@dataclass(frozen=True)
class BroadHead:
    temperature: float
    threshold: float
    router_label_sets: tuple[frozenset[str], ...] | None = None

    def __post_init__(self) -> None:
        _require_positive(temperature=self.temperature)
        _require_probability(threshold=self.threshold)


@dataclass(frozen=True)
class NoulCalibration:
    T: float
    b: float
    default: bool | None = None

    def __post_init__(self) -> None:
        _require_positive(T=self.T)
        if not math.isfinite(self.b):
            raise ValueError(f"`b` must be finite, not {self.b}")

    def apply(self, probability: float) -> float:
        p = min(max(probability, _NOUL_MARGIN), 1 - _NOUL_MARGIN)
        return float(sigmoid(np.array(math.log(p / (1 - p)) / self.T + self.b)))


@dataclass(frozen=True)
class SpanSchema:
    """The wording of a span question that the model was trained on."""

    text: str
    labels: dict[str, str | None]


@dataclass(frozen=True)
class ScoreSchema:
    """The wording of a score question that the model was trained on."""

    text: str
    levels: dict[str, str | None] | list[str | dict[str, str | None]]
    values: dict[str, float] | list[float] | None = None


@dataclass(frozen=True)
class SpanThreshold:
    value: float
    rule: str
    sparse: SparseRule | None = None
    """The rule that may still raise it, once the spans are counted."""

    def after_sparse_rule(self, count_spans: Callable[[float], int]) -> "SpanThreshold":
        """Apply the sparse rule, if any. `count_spans` decodes the text at a given threshold."""
        if self.sparse and count_spans(self.sparse.probe_threshold) <= self.sparse.K:
            return SpanThreshold(self.sparse.t_sparse, f"{self.rule}+sparse")
        return self


@dataclass(frozen=True)
class Calibration:
    thresholds: dict[str, float]
    temperature: Temperatures = field(default_factory=Temperatures)
    pii_types: frozenset[str] = frozenset()
    pii_length_rule: LengthRule | None = None
    pii_buckets: tuple[Bucket, ...] = ()
    pii_sparse_gate: SparseRule | None = None
    pii_schema: SpanSchema | None = None
    halu_schema: SpanSchema | None = None
    relevance_schema: ScoreSchema | None = None
    broad_head: BroadHead | None = None
    noul_calibration: NoulCalibration | None = None

    def __post_init__(self) -> None:
        _require_probability(**self.thresholds)

    def set_threshold(self, question: str) -> float:
        key = f"set:{question}"
        return self._threshold(key if key in self.thresholds else "set:*")

    def router_threshold(self, question: str, labels: Collection[str], tokens: int) -> SpanThreshold:
        """Choose the router head's threshold for a question id, its labels and a target's length."""
        if question == "pii" or self.pii_types.issuperset(labels):
            return self._pii_threshold(tokens)
        key = f"span:{question}"
        if question in ("halu", "toxic"):
            return SpanThreshold(self._threshold(key), question)
        rule = key if key in self.thresholds else "span:*"
        return SpanThreshold(self._threshold(rule), rule)

    def _threshold(self, key: str) -> float:
        if key not in self.thresholds:
            raise UncalibratedError(key)
        return self.thresholds[key]

    def _pii_threshold(self, tokens: int) -> SpanThreshold:
        if self.pii_length_rule:
            value, name = self.pii_length_rule.threshold(tokens), "length"
        elif bucket := next((bucket for bucket in self.pii_buckets if tokens <= bucket.max_tokens), None):
            value, name = bucket.threshold, str(bucket.name)
        else:
            raise UncalibratedError(f"PII in {tokens} tokens")
        sparse = self.pii_sparse_gate
        if sparse and any(shortest <= tokens <= longest for shortest, longest in sparse.x_off_for_tokens):
            sparse = None
        return SpanThreshold(
            value, f"pii:{name}", sparse if sparse and sparse.K >= 0 and value < sparse.t_sparse else None
        )
