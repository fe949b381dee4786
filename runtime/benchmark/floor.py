"""The floor: the time that the backbone's matrix products alone would take, at this CPU's best rate."""

import statistics
import time
from pathlib import Path

import numpy as np

from s1rt.runtime.backends.ort.cpu import cpu_session

_ROWS, _INNER, _COLUMNS = 1024, 1024, 3584
_RUNS = 10
_PRODUCT = Path(__file__).with_name("product.onnx")
"""y = x @ w, for a constant w. It is a file because a service has no onnx package; its test makes it."""


class Floor:
    """Call `probe` beside each measurement, since a machine's speed varies."""

    def __init__(self, matrix_weights: int, threads: int | None = None) -> None:
        random = np.random.default_rng(0)
        self._matrix_weights = matrix_weights
        self._rows = random.standard_normal((_ROWS, _INNER), np.float32)
        self._session = cpu_session(_PRODUCT, threads=threads)
        self._rates: list[float] = []

    @property
    def rate(self) -> float:
        """The best so far, in FLOP/s."""
        return max(self._rates)

    @property
    def median_rate(self) -> float:
        """Its distance from the best shows how steady the machine is."""
        return statistics.median(self._rates)

    def probe(self) -> None:
        for _ in range(_RUNS):
            start = time.perf_counter()
            self._session.run(None, {"x": self._rows})
            self._rates.append(2 * _ROWS * _INNER * _COLUMNS / (time.perf_counter() - start))

    def seconds(self, tokens: int) -> float:
        return 2 * self._matrix_weights * tokens / self.rate
