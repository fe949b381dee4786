"""The mixers in ONNX Runtime's own operators: the oracle of the kernels, and what runs where there are none.

They loop over the pass, so that no work goes on padding or on pairs of tokens that cannot see each other.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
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
    UNSEEN,
    DeltaSizes,
    Lowering,
    SegmentSizes,
)
from s1rt.export.lowering.plain_delta_rule import scan_delta_rule
from s1rt.runtime.execution.tables import QUERY_TILE, Resume
from s1rt.scoring.arrays import Floats

_Step = Callable[[OpBuilder, Value, Sequence[Value]], tuple[Value, Sequence[Value]]]
"""From a loop's index and the carried values, to the result for some tokens and the new carried values."""


class PlainLowering(Lowering):
    def delta_rule(self, qkv: Value, taps: Value, log_decay: Value, beta: Value, **sizes: int) -> Value:
        """`delta_mixer` between its projection and its gated norm, as [tokens, value heads, value size]."""
        size = DeltaSizes(**sizes)
        tiles, previous = (
            self.table("tiles", "tiles", 4),
            self.table("previous", "tokens", size.conv_width - 1),
        )
        zero = self.zeros(size.value_heads, size.key_size, size.value_size)
        kernels = {part: self.op.Slice(taps, [part[0]], [part[1]]) for part in pairwise(size.edges)}

        def step(op: OpBuilder, index: Value, states: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
            (start, stop, resume, save), (running, saved) = _fields(op, tiles, index), states
            before = op.Gather(previous, op.Squeeze(start))
            history = op.Gather(qkv, op.Sub(before, 1))
            history = op.Where(op.Unsqueeze(op.Greater(before, 0), [1]), history, 0.0)
            window = op.Concat(history, op.Slice(qkv, start, stop), axis=0)
            query, key, value = (
                _convolve(op, op.Slice(window, [first], [stop], [1]), kernel, stop - first)
                for (first, stop), kernel in kernels.items()
            )
            resumed = self._either(op, op.Equal(resume, Resume.SAVED.value), saved, zero)
            output, end = scan_delta_rule(
                self,
                op,
                size,
                self._either(op, op.Equal(resume, Resume.RUNNING.value), running, resumed),
                query=_l2_normalise(op, query, size, size.key_size**-0.5),
                key=_l2_normalise(op, key, size, 1),
                value=op.Reshape(value, [-1, size.value_heads, size.value_size]),
                log_decay=op.Slice(log_decay, start, stop),
                beta=op.Slice(beta, start, stop),
            )
            return output, [end, self._either(op, op.Equal(save, 1), end, saved)]

        return self.loop(self.op.Shape(tiles, end=1), step, [zero, zero])

    def tree_attention(self, query: Value, key: Value, value: Value, **sizes: int) -> Value:
        heads, key_heads, size = sizes["heads"], sizes["key_heads"], sizes["size"]
        segments = self.table("segments", "segments", 4)

        def step(op: OpBuilder, index: Value, _: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
            start, stop, past_start, past_stop = _fields(op, segments, index)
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
            return op.Reshape(output, [-1, heads, size]), []

        return self.loop(self.op.Shape(segments, end=1), step, [])

    def full_attention(
        self, query: Value, key: Value, value: Value, valid: Value, *, heads: int, size: int
    ) -> Value:
        """Nothing pads the CPU graphs' inputs, so every row is valid."""
        flat = (self.op.Reshape(x, [1, -1, heads * size]) for x in (query, key, value))
        attended = self.op.MultiHeadAttention(*flat, num_heads=heads, _domain=MICROSOFT)
        output: Value = self.op.Reshape(attended, [-1, heads, size])
        return output

    def segment_attention(
        self, query: Value, key: Value, value: Value, table: Value | None = None, **sizes: int
    ) -> Value:
        size = SegmentSizes(**sizes)
        tiles = self.op.Cast(self.table("query_tiles", "query_tiles", 4), to=INT64)
        flat = [self.op.Reshape(x, [1, -1, size.heads * size.size]) for x in (query, key, value)]

        def step(op: OpBuilder, index: Value, _: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
            start, stop, first, end = op.Split(op.Gather(tiles, index), num_outputs=4, _outputs=4)
            bias = None
            if size.window:
                earliest = op.Sub(start, size.window)
                first, end = op.Max(first, earliest), op.Min(end, op.Add(stop, size.window))
                corners = [[0], op.Sub(first, earliest)], [op.Sub(stop, start), op.Sub(end, earliest)]
                band = self.constant(_band(size.window))
                bias = op.Slice(band, *(op.Concat(*corner, axis=0) for corner in corners), [2, 3])
            if table is not None:
                by_query = self._relative(op, size, table, 0, query, (start, stop), (first, end))
                by_key = self._relative(op, size, table, 1, key, (first, end), (start, stop))
                bias = op.Add(by_query, op.Transpose(by_key, perm=[0, 1, 3, 2]))
            own = op.Slice(flat[0], start, stop, [1]), *(op.Slice(x, first, end, [1]) for x in flat[1:])
            return op.MultiHeadAttention(*own, None, None, bias, num_heads=size.heads, _domain=MICROSOFT), []

        joined = self.loop(self.op.Shape(tiles, end=1), step, [], axis=1)
        output: Value = self.op.Reshape(joined, [-1, size.heads, size.size])
        return output

    def _relative(
        self,
        op: OpBuilder,
        size: SegmentSizes,
        table: Value,
        side: int,
        rows: Value,
        own: tuple[Value, Value],
        other: tuple[Value, Value],
    ) -> Value:
        """Multiply some rows by the vectors of the other tokens' offsets, as [1, heads, own, other].

        Only the offsets that occur are multiplied. Each row needs them from one column earlier than the row
        before, so reading the products as rows that are one shorter lines them up without a gather.
        """
        count, others = op.Sub(own[1], own[0]), op.Sub(other[1], other[0])
        lowest = op.Add(op.Sub(other[0], own[1]), size.length)
        vectors = op.Slice(self.op.Gather(table, side), lowest, op.Add(lowest, op.Add(count, others)), [1])
        heads = op.Transpose(op.Slice(rows, *own), perm=[1, 0, 2])
        products = op.FusedMatMul(heads, vectors, transB=1, alpha=size.size**-0.5, _domain=MICROSOFT)
        shifted = op.Slice(op.Reshape(products, [size.heads, -1]), op.Sub(count, 1), [-1], [1])
        lined_up = op.Reshape(shifted, op.Concat([1, size.heads], count, [-1], axis=0))
        wanted: Value = op.Slice(lined_up, [0], others, [3])
        return wanted

    def _either(self, op: OpBuilder, condition: Value, yes: Value, no: Value) -> Value:
        """One of two whole tensors. `Where` would choose element by element."""
        then, otherwise = (
            self.body(lambda op, x=x: [op.Identity(x)], [], [ir.val("chosen", FLOAT)]) for x in (yes, no)
        )
        chosen: Value = op.If(condition, then_branch=then, else_branch=otherwise)
        return chosen

    def loop(self, count: Value, step: _Step, carried: Sequence[Value], axis: int = 0) -> Value:
        """Take `count` steps, and join their results along an axis."""

        def iteration(
            op: OpBuilder, index: Value, go_on: Value, results: Value, *states: Value
        ) -> list[Value]:
            result, new_states = step(op, index, states)
            return [op.Identity(go_on), op.SequenceInsert(results, result), *new_states]

        def variables(suffix: str) -> list[Value]:
            return [
                ir.val(f"go_on{suffix}", BOOL, ()),
                ir.val(f"results{suffix}", type=ir.SequenceType(ir.TensorType(FLOAT))),
                *(ir.val(f"state{i}{suffix}", FLOAT) for i in range(len(carried))),
            ]

        body = self.body(iteration, [ir.val("index", INT64, ()), *variables("")], variables("_after"))
        finals = self.op.Loop(
            self.op.Squeeze(count),
            True,
            self.op.SequenceEmpty(),
            *carried,
            body=body,
            _outputs=1 + len(carried),
        )
        joined: Value = self.op.ConcatFromSequence(finals[0] if carried else finals, axis=axis)
        return joined


def _fields(op: OpBuilder, table: Value, index: Value) -> Sequence[Value]:
    """One row of a table of four columns."""
    fields: Sequence[Value] = op.Split(op.Cast(op.Gather(table, index), to=INT64), num_outputs=4, _outputs=4)
    return fields


def _band(window: int) -> Floats:
    """Make the bias of a tile of queries, for keys that start `window` tokens before them."""
    queries, keys = np.indices((QUERY_TILE, QUERY_TILE + 2 * window))
    return np.where(abs(keys - window - queries) <= window, 0, UNSEEN).astype(np.float32)[None, None]


def silu(op: OpBuilder, x: Value) -> Value:
    activated: Value = op.QuickGelu(x, alpha=1.0, _domain=MICROSOFT)
    return activated


def _l2_normalise(op: OpBuilder, flat: Value, size: DeltaSizes, length: float) -> Value:
    """Give each head this length, as [tokens, key heads, key size].

    x / sqrt(sum(x²) + ε) is an RMS norm with another scale and ε.
    """
    heads: Value = op.RMSNormalization(
        op.Reshape(flat, [-1, size.key_heads, size.key_size]),
        [length * size.key_size**-0.5] * size.key_size,
        epsilon=L2_EPSILON / size.key_size,
    )
    return heads


def _convolve(op: OpBuilder, window: Value, taps: Value, channels: int) -> Value:
    """SiLU of a depthwise convolution along the rows.

    As a 2D convolution between two transposes, ONNX Runtime 1.32 runs it in its blocked layout, several
    times faster than its own CausalConvWithState.
    """
    image = op.Transpose(op.Reshape(window, [1, 1, -1, channels]), perm=[0, 3, 1, 2])
    rows = op.Transpose(op.Conv(image, op.Unsqueeze(taps, [2]), group=channels), perm=[0, 2, 3, 1])
    return silu(op, rows)
