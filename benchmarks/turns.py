"""Times rivals turn about, since a shared host's speed drifts by a third within minutes."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Turns:
    seconds: Mapping[str, list[float]]
    """By rival, one for each turn."""

    @classmethod
    def take(cls, rivals: Mapping[str, Callable[[], float]], turns: int) -> "Turns":
        """Call rivals that return their own time. Every other turn goes backwards, which cancels a trend."""
        seconds: dict[str, list[float]] = {name: [] for name in rivals}
        for turn in range(turns):
            for name in reversed([*rivals]) if turn % 2 else rivals:
                seconds[name].append(rivals[name]())
        return cls(seconds)

    def median(self, rival: str) -> float:
        return statistics.median(self.seconds[rival])

    def ratio(self, top: str, bottom: str) -> str:
        """Describe one rival's time over another's, within each turn: the median, and the range."""
        ratios = [a / b for a, b in zip(self.seconds[top], self.seconds[bottom], strict=True)]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
