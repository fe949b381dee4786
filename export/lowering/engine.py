"""Lowers to the standard operators that TensorRT builds."""

from functools import cached_property

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from s1rt.export.lowering.chunked import chunked_delta_rule
from s1rt.export.lowering.target import FLOAT, INT32, L2_EPSILON, DeltaSizes, Target, columns


class EngineTarget(Target):
    """With `narrow` as FLOAT it gives the engine graph's twin: the same nodes, but no cast rounds."""

    def __init__(self, narrow: ir.DataType) -> None:
        super().__init__()
        self._narrow_type = narrow
        self._narrowed: dict[Value, Value] = {}

    def project(self, rows: Value, weight: Value) -> Value:
        return self._wide(self.op.Gemm(self._narrow(rows), self._narrow(weight), transB=1))

    def look_up(self, indices: Value, table: Value) -> Value:
        return self._wide(self.op.Gather(table, indices))

    def delta_rule(self, qkv: Value, taps: Value, log_decay: Value, beta: Value, **sizes: int) -> Value:
        op, size = self.op, DeltaSizes(**sizes)
        mixed = self._convolve(qkv, taps, size.conv_width)
        mixed = op.Mul(mixed, op.Sigmoid(mixed))
        query = self._unit(columns(op, mixed, 0, size.keys), size, scale=size.key_size**-0.5)
        key = self._unit(columns(op, mixed, size.keys, 2 * size.keys), size, scale=1.0)
        value = columns(op, mixed, 2 * size.keys, 2 * size.keys + size.values)
        return chunked_delta_rule(self, query, key, value, log_decay, beta, size)

    def tree_attention(
        self, query: Value, key: Value, value: Value, *, heads: int, key_heads: int, size: int
    ) -> Value:
        return self._attend(query, key, value, self._tree_mask)

    def full_attention(
        self, query: Value, key: Value, value: Value, valid: Value, *, heads: int, size: int
    ) -> Value:
        # TensorRT would take a [1, 1, 1, rows] mask, but ONNX Runtime 1.32 needs it square.
        seen = self.op.Greater(valid, 0)
        mask = self.op.Or(
            self.op.Reshape(seen, [1, 1, 1, -1]), self.op.Reshape(self.op.Less(valid, 0), [1, 1, -1, 1])
        )
        return self._attend(query, key, value, mask)

    def _attend(self, query: Value, key: Value, value: Value, mask: Value) -> Value:
        op = self.op
        by_head = [
            op.Unsqueeze(op.Transpose(self._narrow(x), perm=[1, 0, 2]), [0]) for x in (query, key, value)
        ]
        return self._wide(op.Transpose(op.Squeeze(op.Attention(*by_head, mask), [0]), perm=[1, 0, 2]))

    @cached_property
    def _tree_mask(self) -> Value:
        """[1, 1, tokens, tokens]: token i sees token j when j <= i <= j + reach[j]."""
        op, reach = self.op, self.table("reach", "tokens")
        index = op.Cast(op.Range(0, op.Squeeze(op.Shape(reach)), 1), to=INT32)
        i, j, last = (
            op.Reshape(index, [1, 1, -1, 1]),
            op.Reshape(index, [1, 1, 1, -1]),
            op.Reshape(op.Add(index, reach), [1, 1, 1, -1]),
        )
        mask: Value = op.And(op.LessOrEqual(j, i), op.LessOrEqual(i, last))
        return mask

    def _convolve(self, qkv: Value, taps: Value, width: int) -> Value:
        """A gather per tap, since the token before a block's first is the last of its prefix."""
        op, previous = self.op, self.table("previous", "tokens", width - 1)

        def tap(index: int) -> Value:
            weights: Value = op.Reshape(op.Slice(taps, [index], [index + 1], [2]), [1, -1])
            return weights

        total: Value = op.Mul(qkv, tap(width - 1))
        for index in range(width - 1):
            token = columns(op, previous, index, index + 1)
            rows = op.Gather(qkv, op.Reshape(op.Max(op.Sub(token, 1), 0), [-1]))
            total = op.Add(total, op.Mul(op.Where(op.Greater(token, 0), rows, 0.0), tap(index)))
        return total

    def _unit(self, flat: Value, size: DeltaSizes, scale: float) -> Value:
        op = self.op
        heads = op.Reshape(flat, [-1, size.key_heads, size.key_size])
        length = op.Sqrt(op.Add(op.ReduceSum(op.Mul(heads, heads), [2]), L2_EPSILON))
        unit: Value = op.Mul(heads, op.Div(self.constant(np.array(scale, np.float32)), length))
        return unit

    def _narrow(self, value: Value) -> Value:
        if value not in self._narrowed:
            self._narrowed[value] = self.op.Cast(value, to=self._narrow_type)
        return self._narrowed[value]

    def _wide(self, value: Value) -> Value:
        wide: Value = self.op.Cast(value, to=FLOAT)
        return wide
