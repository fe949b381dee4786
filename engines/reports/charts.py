"""The geometry of the page's charts. Positions are percentages of a width, so text keeps its size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from s1rt.engines.budget import CARDS, RESERVE_BYTES, Card
from s1rt.engines.verification.results import Check
from s1rt.runtime.manifest import Build

_MOST_TICKS = 4
_ZERO, _LEFT, _RIGHT = 4.0, 18.0, 96.0


@dataclass(frozen=True)
class LogAxis:
    """From 10**low to 10**high. It has no place for 0, which stands apart on its left."""

    low: int
    high: int
    has_zero: bool

    @classmethod
    def around(cls, values: Sequence[float]) -> "LogAxis":
        exponents = [math.log10(value) for value in values if value > 0] or [0.0]
        high = math.floor(max(exponents)) + 1
        return cls(min(math.floor(min(exponents)), high - 2), high, has_zero=0 in values)

    @property
    def ticks(self) -> list[tuple[int, float]]:
        """Exponents, and their positions."""
        step = math.ceil((self.high - self.low) / _MOST_TICKS)
        return [(exponent, self._at(exponent)) for exponent in range(self.high, self.low - 1, -step)]

    def position(self, value: float) -> float:
        return self._at(math.log10(value)) if value > 0 else _ZERO

    def _at(self, exponent: float) -> float:
        left = _LEFT if self.has_zero else _ZERO
        return round(left + (_RIGHT - left) * (exponent - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class DriftChart:
    stages: tuple[Check, ...]
    axis: LogAxis


def drift_chart(checks: Sequence[Check]) -> DriftChart | None:
    """Of one target's checks. A stage with nothing to measure, such as one that gave NaN, keeps its row."""
    stages = tuple(check for check in checks if check.subject == "states")
    measures = [measure for stage in stages for measure in (stage.worst, stage.mean) if measure]
    values = [value for measure in measures for value in (measure.error, measure.limit)]
    return DriftChart(stages, LogAxis.around(values)) if stages else None


@dataclass(frozen=True)
class MemoryChart:
    card: Card
    parts: dict[str, int]
    """Bytes by use, in the order that they are stacked."""


def memory_chart(build: Build | None) -> MemoryChart | None:
    if build is None or build.gpu not in CARDS:
        return None
    weights = sum(engine.weight_bytes for engine in build.engines.values())
    activations = max(profile.activation_bytes for profile in build.profiles)
    parts = {
        "weights": weights,
        "activations": activations,
        "buffers": build.device_bytes - weights - activations,
        "reserve": RESERVE_BYTES,
    }
    return MemoryChart(CARDS[build.gpu], parts)
