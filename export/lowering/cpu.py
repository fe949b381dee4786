"""Lowers to ONNX Runtime's fused CPU operators.

The matrix products see the whole pass. The mixers loop over it, so that no work goes on padding or on
pairs of tokens that cannot see each other.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise, starmap

import onnx_ir as ir
from onnx_ir import Value
from onnxscript import OpBuilder

from s1rt.export.lowering.base import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    L2_EPSILON,
    MICROSOFT,
    DeltaSizes,
    Lowering,
    columns,
)
from s1rt.runtime.layout import Resume

_STATE_COLUMNS = 64

_Step = Callable[[OpBuilder, Sequence[Value], Sequence[Value]], tuple[Value, Sequence[Value]]]
"""From a row of a table and the carried values, to that row's tokens' result and the new carried values."""


class CpuLowering(Lowering):
    def project(self, rows: Value, weight: Value) -> Value:
        product: Value = self.op.Gemm(rows, self.op.Cast(weight, to=FLOAT), transB=1)  # cast once, on loading
        return product

    def look_up(self, indices: Value, table: Value) -> Value:
        rows: Value = self.op.Cast(self.op.Gather(table, indices), to=FLOAT)
        return rows

    def delta_rule(self, qkv: Value, taps: Value, log_decay: Value, beta: Value, **sizes: int) -> Value:
        size = DeltaSizes(**sizes)
        previous = self.table("previous", "tokens", size.conv_width - 1)
        # A state's columns evolve apart, so a head can run as several whose states each fit the L1 cache.
        width = _STATE_COLUMNS if size.value_size % _STATE_COLUMNS == 0 else size.value_size
        owners = [column // size.value_size for column in range(0, size.values, width)]
        gates = [self.op.Unsqueeze(self.op.Gather(x, owners, axis=1), [0]) for x in (log_decay, beta)]
        zero = self.zeros(1, len(owners), size.key_size, width)

        def step(
            op: OpBuilder, tile: Sequence[Value], states: Sequence[Value]
        ) -> tuple[Value, Sequence[Value]]:
            (start, stop, resume, save), (running, saved) = tile, states
            before = op.Gather(previous, op.Squeeze(start))
            history = op.Gather(qkv, op.Sub(before, 1))
            history = op.Where(op.Unsqueeze(op.Greater(before, 0), [1]), history, 0.0)

            def convolved(first: int, last: int) -> Value:
                own = op.Slice(qkv, op.Concat(start, [first], axis=0), op.Concat(stop, [last], axis=0))
                window = op.Concat(columns(op, history, first, last), own, axis=0)
                return _convolve(op, window, op.Slice(taps, [first], [last]), last - first)

            query, key, value = starmap(convolved, pairwise(size.edges))
            resumed = op.Where(op.Equal(resume, Resume.SAVED.value), saved, 0.0)
            output, end = op.LinearAttention(
                _unit(op, query, size),
                _unit(op, key, size),
                op.Reshape(value, [1, -1, size.values]),
                op.Where(op.Equal(resume, Resume.RUNNING.value), running, resumed),
                *(op.Slice(gate, start, stop, [1]) for gate in gates),
                q_num_heads=size.key_heads,
                kv_num_heads=len(owners),
                scale=size.key_size**-0.5,
                _domain=MICROSOFT,
                _outputs=2,
            )
            return output, [end, op.Where(op.Equal(save, 1), end, saved)]

        joined = self._for_each_row("tiles", step, [zero, zero])
        output: Value = self.op.Reshape(joined, [-1, size.value_heads, size.value_size])
        return output

    def tree_attention(
        self, query: Value, key: Value, value: Value, *, heads: int, key_heads: int, size: int
    ) -> Value:
        def step(
            op: OpBuilder, segment: Sequence[Value], _: Sequence[Value]
        ) -> tuple[Value, Sequence[Value]]:
            start, stop, past_start, past_stop = segment
            own = (
                op.Reshape(op.Slice(x, start, stop), [1, -1, count * size])
                for x, count in ((query, heads), (key, key_heads), (value, key_heads))
            )
            past = (
                op.Unsqueeze(op.Transpose(op.Slice(x, past_start, past_stop), perm=[1, 0, 2]), [0])
                for x in (key, value)
            )
            total = op.Cast(op.Add(op.Sub(stop, start), op.Sub(past_stop, past_start)), to=INT32)
            output, _key, _value = op.GroupQueryAttention(
                *own,
                *past,
                op.Sub(total, 1),
                op.Squeeze(total),
                num_heads=heads,
                kv_num_heads=key_heads,
                _domain=MICROSOFT,
                _outputs=3,
            )
            return output, []

        output: Value = self.op.Reshape(self._for_each_row("segments", step, []), [-1, heads, size])
        return output

    def full_attention(
        self, query: Value, key: Value, value: Value, valid: Value, *, heads: int, size: int
    ) -> Value:
        """Nothing pads the CPU graphs' inputs, so every row is valid."""
        flat = (self.op.Reshape(x, [1, -1, heads * size]) for x in (query, key, value))
        attended = self.op.MultiHeadAttention(*flat, num_heads=heads, _domain=MICROSOFT)
        output: Value = self.op.Reshape(attended, [-1, heads, size])
        return output

    def _for_each_row(self, name: str, step: _Step, carried: Sequence[Value]) -> Value:
        """Loop over a table of four columns, and join the [1, tokens, width] results."""
        table = self.op.Cast(self.table(name, name, 4), to=INT64)

        def iteration(
            op: OpBuilder, index: Value, go_on: Value, results: Value, *states: Value
        ) -> list[Value]:
            row = op.Split(op.Gather(table, index), num_outputs=4, _outputs=4)
            result, new_states = step(op, row, states)
            return [op.Identity(go_on), op.SequenceInsert(results, result), *new_states]

        def variables(suffix: str) -> list[Value]:
            return [
                ir.val(f"go_on{suffix}", BOOL, ()),
                ir.val(f"results{suffix}", type=ir.SequenceType(ir.TensorType(FLOAT))),
                *(ir.val(f"state{i}{suffix}", FLOAT) for i in range(len(carried))),
            ]

        body = self.body(iteration, [ir.val("index", INT64, ()), *variables("")], variables("_after"))
        count = self.op.Squeeze(self.op.Shape(table, end=1))
        finals = self.op.Loop(
            count, True, self.op.SequenceEmpty(), *carried, body=body, _outputs=1 + len(carried)
        )
        joined: Value = self.op.ConcatFromSequence(finals[0] if carried else finals, axis=1)
        return joined


def _unit(op: OpBuilder, flat: Value, size: DeltaSizes) -> Value:
    """[1, tokens, keys]. x / sqrt(sum(x²) + ε) is an RMS norm with another scale and ε."""
    scale = [size.key_size**-0.5] * size.key_size
    heads = op.RMSNormalization(
        op.Reshape(flat, [-1, size.key_size]), scale, epsilon=L2_EPSILON / size.key_size
    )
    unit: Value = op.Reshape(heads, [1, -1, size.keys])
    return unit


def _convolve(op: OpBuilder, window: Value, taps: Value, channels: int) -> Value:
    """SiLU of a depthwise convolution along the rows.

    As a 2D convolution between two transposes, ONNX Runtime 1.32 runs it in its blocked layout, several
    times faster than its own CausalConvWithState.
    """
    image = op.Transpose(op.Reshape(window, [1, 1, -1, channels]), perm=[0, 3, 1, 2])
    rows = op.Transpose(op.Conv(image, op.Unsqueeze(taps, [2]), group=channels), perm=[0, 2, 3, 1])
    activated: Value = op.QuickGelu(rows, alpha=1.0, _domain=MICROSOFT)
    return activated
