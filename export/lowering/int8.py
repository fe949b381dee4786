"""Lowers to the CPU's operators, with the large products in INT8. `quantise` explains the arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir import Value
from onnxscript import OpBuilder

from s1rt.export.checkpoint.tensors import Weight
from s1rt.export.lowering.base import FLOAT, MICROSOFT, Lowering
from s1rt.export.lowering.cpu import CpuLowering
from s1rt.export.lowering.quantise import (
    BLOCK,
    LARGEST_CODE,
    LARGEST_WEIGHT_CODE,
    in_blocks,
    padded,
    quantise,
    rotation,
)
from s1rt.scoring.arrays import Array, Floats

Store = Callable[[str, Array], ir.TensorProtocol]
"""Keeps an array under a name, in a file or in memory."""

_ZERO_POINT = np.array(128, np.uint8)
"""Rows are coded as u8, since that times s8 is the fastest product on x86."""


class Int8Lowering(CpuLowering):
    """Quantises the embedding table, and each matrix that has smoothing factors. All else stays FP32.

    The verifier finds a product's matrix by the name of its codes: WEIGHT[0:ROWS].codes.
    """

    def __init__(self, weights: Mapping[str, Weight], smoothing: Mapping[str, Floats], store: Store) -> None:
        """Matrices that multiply the same rows must have the same factors."""
        super().__init__()
        self._weights, self._smoothing, self._store = weights, smoothing, store
        self._coded: dict[Value, Sequence[Value]] = {}

    def product(self, op: OpBuilder, rows: Value, weight: Value) -> Value:
        name = str(weight.name)
        if name not in self._smoothing:
            return super().product(op, rows, weight)
        factors, label = self._smoothing[name], f"{name}[0:{self._weights[name].shape[0]}]"
        if rows not in self._coded:
            inputs = rows, self._stored(f"{name}.smoothing", factors)
            body = partial(quantise_rows, channels=len(factors))
            self._coded[rows] = self.call(op, "Quantise", body, inputs, channels=len(factors))
        codes, scales = self._coded[rows]
        matrix = quantise(self._weights[name].read().numpy() / factors, LARGEST_WEIGHT_CODE)
        # It would apply the tokens' scales itself, but on one thread.
        sums = op.MatMulIntegerToFloat(
            codes,
            self._stored(f"{label}.codes", matrix.codes.T),
            self.constant(np.ones((), np.float32)),
            self._stored(f"{label}.scales", matrix.scales),
            self.constant(_ZERO_POINT),
            _domain=MICROSOFT,
        )
        product: Value = op.Mul(sums, scales)
        self.unscaled[product] = sums, scales
        return product

    def look_up(self, indices: Value, table: Value) -> Value:
        """Rows are stored rotated, in all 8 bits and with a scale for each block, and are rotated back."""
        op, weight = self.op, self._weights[str(table.name)]
        count, channels = weight.shape
        slabs = [quantise(in_blocks(slab.float().numpy()), LARGEST_CODE) for slab in weight.slabs()]
        codes, scales = (
            op.Gather(self._stored(f"{table.name}.{name}", np.concatenate(parts).reshape(count, -1)), indices)
            for name, parts in (("codes", [s.codes for s in slabs]), ("scales", [s.scales for s in slabs]))
        )
        blocks = op.Mul(op.Reshape(op.Cast(codes, to=FLOAT), [-1, BLOCK]), op.Reshape(scales, [-1, 1]))
        rows: Value = op.Slice(_rotate(self, blocks, channels), [0], [channels], [1])
        return rows

    def _stored(self, name: str, array: Array) -> Value:
        return self.builder.initializer(self._store(name, array), name, qualify=False)


def quantise_rows(plain: Lowering, rows: Value, factors: Value, *, channels: int) -> tuple[Value, Value]:
    """Give u8 codes [tokens, padded channels] and scales [tokens, 1].

    Each token has its own scale, so no request affects another's rounding.
    """
    op = plain.op
    smooth = op.Mul(rows, factors)
    if padding := padded(channels) - channels:
        smooth = op.Pad(smooth, [0, 0, 0, padding])
    rotated = _rotate(plain, smooth, channels)
    # A row of zeros gets any codes, but its scale of zero takes their products back to zero.
    scales = op.Div(op.ReduceMax(op.Abs(rotated), [1]), plain.constant(np.array(LARGEST_CODE, np.float32)))
    flat = op.Reshape(scales, [-1])
    return op.QuantizeLinear(
        rotated, flat, op.Expand(plain.constant(_ZERO_POINT), op.Shape(flat)), axis=0
    ), scales


def _rotate(lowering: Lowering, rows: Value, channels: int) -> Value:
    blocks = lowering.op.MatMul(lowering.op.Reshape(rows, [-1, BLOCK]), lowering.constant(rotation()))
    rotated: Value = lowering.op.Reshape(blocks, [-1, padded(channels)])
    return rotated
