"""The floor: the time that the backbone's matrix products alone would take, at this CPU's best rate."""

import statistics
import time
from pathlib import Path

import numpy as np

from s1rt.runtime.backends.cpu import cpu_session

_ROWS, _INNER, _COLUMNS = 1024, 1024, 3584
_RUNS = 10


class Floor:
    """Call `probe` beside each measurement, since a machine's speed varies."""

    def __init__(self, matrix_weights: int) -> None:
        random = np.random.default_rng(0)
        self._matrix_weights = matrix_weights
        self._rows = random.standard_normal((_ROWS, _INNER), np.float32)
        weight = random.standard_normal((_INNER, _COLUMNS), np.float32)
        self._session = cpu_session(Path(), _product_graph(weight.tobytes()))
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


def _product_graph(weight: bytes) -> bytes:
    """y = MatMul(x, w) as an ONNX file. It is spelt out by field number, as a service has no onnx package."""
    float_tensor = _message((1, _message((1, 1))))
    graph = _message(
        (1, _message((1, b"x"), (1, b"w"), (2, b"y"), (4, b"MatMul"))),  # node
        (5, _message((1, _INNER), (1, _COLUMNS), (2, 1), (8, b"w"), (9, weight))),  # initializer
        (11, _message((1, b"x"), (2, float_tensor))),  # input
        (12, _message((1, b"y"), (2, float_tensor))),  # output
    )
    return _message((1, 10), (7, graph), (8, _message((2, 21))))  # IR version, graph, opset


def _message(*fields: tuple[int, int | bytes]) -> bytes:
    return b"".join(
        _varint(number << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | 2) + _varint(len(value)) + value
        for number, value in fields
    )


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
