"""Lowers to the standard operators that TensorRT builds."""

from functools import cached_property

from onnx_ir import Value

from s1rt.export.lowering.base import INT32, L2_EPSILON, UNSEEN, DeltaSizes, LayerLowering, SegmentSizes
from s1rt.export.lowering.chunked import chunked_delta_rule
from s1rt.runtime.bundle.shapes import CHUNK


class EngineLowering(LayerLowering):
    """Computes the large products, and attention, in its `compute_dtype`."""

    def project(self, rows: Value, weight: Value) -> Value:
        return self.to_fp32(self._product(rows, weight))

    def gated_mlp(self, rows: Value, gate: Value, up: Value, down: Value) -> Value:
        return self.project(self.op.Mul(self._silu(self.project(rows, gate)), self.project(rows, up)), down)

    def look_up(self, indices: Value, table: Value) -> Value:
        return self.to_fp32(self.op.Gather(table, indices))

    def delta_mixer(
        self,
        rows: Value,
        weight: Value,
        taps: Value,
        log_decay: Value,
        beta: Value,
        z: Value,
        norm: Value,
        *,
        keep_fp32: int,
        epsilon: float,
        **sizes: int,
    ) -> Value:
        op, size = self.op, DeltaSizes(**sizes)
        slots = self.table("chunk_slots", "chunks", CHUNK)
        tokens = op.Max(op.Sub(slots, 1), 0)
        # The projection stays BF16 until it is gathered, which halves the bytes that each tap reads.
        qkv = op.Gemm(rows, weight, transB=1) if keep_fp32 else self._product(rows, weight)
        mixed = self._silu(self._convolve(qkv, taps, tokens, size.conv_width))

        def by_head(chunks: Value, group: int, width: int) -> Value:
            heads = op.Reshape(chunks, [-1, CHUNK, size.key_heads, group, width])
            swapped: Value = op.Transpose(heads, perm=[0, 2, 3, 1, 4])
            return swapped

        edges = size.edges
        query, key, value = (op.Slice(mixed, [edges[i]], [edges[i + 1]], [2]) for i in range(3))
        # An empty slot repeats token 0, but with no decay and β = 0 it leaves the state alone.
        filled = op.Unsqueeze(op.Greater(slots, 0), [2])
        output = chunked_delta_rule(
            self,
            op.Mul(self._l2_normalise(by_head(query, 1, size.key_size)), size.key_size**-0.5),
            self._l2_normalise(by_head(key, 1, size.key_size)),
            by_head(value, size.group, size.value_size),
            by_head(op.Where(filled, op.Gather(log_decay, tokens), 0.0), size.group, 1),
            by_head(op.Where(filled, op.Gather(beta, tokens), 0.0), size.group, 1),
            size,
        )
        by_slot = op.Reshape(op.Transpose(output, perm=[0, 2, 1, 3]), [-1, size.value_heads, size.value_size])
        return self.gated_norm(
            op.Gather(by_slot, self.table("token_slots", "tokens")), z, norm, epsilon, size
        )

    def tree_attention(self, query: Value, key: Value, value: Value, **sizes: int) -> Value:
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

    def segment_attention(
        self, query: Value, key: Value, value: Value, table: Value | None = None, **sizes: int
    ) -> Value:
        op, size = self.op, SegmentSizes(**sizes)
        offsets, mask = self._segment_pairs
        if size.window:
            mask = op.And(mask, op.LessOrEqual(op.Abs(offsets), size.window))
        if table is not None:
            shape = op.Concat([1, size.heads], op.Shape(offsets, start=2), axis=0)
            columns = op.Expand(op.Add(offsets, size.length - 1), shape)

            def term(rows: Value, side: int) -> Value:
                vectors = op.Transpose(op.Slice(table, [side], [side + 1], [0]), perm=[0, 1, 3, 2])
                products = op.MatMul(self._by_head(rows), self.to_compute_dtype(vectors))
                chosen: Value = op.GatherElements(self.to_fp32(products), columns, axis=3)
                return chosen

            bias = op.Add(term(query, 0), op.Transpose(term(key, 1), perm=[0, 1, 3, 2]))
            mask = self.to_compute_dtype(op.Where(mask, op.Mul(bias, size.size**-0.5), UNSEEN))
        return self._attend(query, key, value, mask)

    @cached_property
    def _segment_pairs(self) -> tuple[Value, Value]:
        """[1, 1, tokens, tokens]: token j's position less token i's, and whether they share a segment."""
        op = self.op
        positions = op.Gather(self.table("positions", "tokens", 3), 0, axis=1)
        index = op.Cast(op.Range(0, op.Squeeze(op.Shape(positions)), 1), to=INT32)
        offsets, apart = (
            op.Sub(op.Reshape(x, [1, 1, 1, -1]), op.Reshape(x, [1, 1, -1, 1])) for x in (positions, index)
        )
        return offsets, op.Equal(offsets, apart)

    def _by_head(self, rows: Value) -> Value:
        """From [tokens, heads, size] to [1, heads, tokens, size], in the compute type."""
        heads: Value = self.op.Unsqueeze(self.op.Transpose(self.to_compute_dtype(rows), perm=[1, 0, 2]), [0])
        return heads

    def _attend(self, query: Value, key: Value, value: Value, mask: Value) -> Value:
        op = self.op
        by_head = map(self._by_head, (query, key, value))
        return self.to_fp32(op.Transpose(op.Squeeze(op.Attention(*by_head, mask), [0]), perm=[1, 0, 2]))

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

    def _convolve(self, qkv: Value, taps: Value, tokens: Value, width: int) -> Value:
        """For [chunks, CHUNK] tokens. A gather per tap, since a block continues its prefix."""
        op = self.op
        previous = op.Gather(self.table("previous", "tokens", width - 1), tokens)

        def weighted(rows: Value, tap: int) -> Value:
            weights = op.Reshape(op.Slice(taps, [tap], [tap + 1], [2]), [1, 1, -1])
            product: Value = op.Mul(self.to_fp32(op.Gather(qkv, rows)), weights)
            return product

        total = weighted(tokens, width - 1)
        for tap in range(width - 1):
            token = op.Slice(previous, [tap], [tap + 1], [2])
            rows = op.Squeeze(op.Max(op.Sub(token, 1), 0), [2])
            total = op.Add(total, op.Where(op.Greater(token, 0), weighted(rows, tap), 0.0))
        return total

    def _silu(self, x: Value) -> Value:
        activated: Value = self.op.Mul(x, self.op.Sigmoid(x))
        return activated

    def _l2_normalise(self, rows: Value) -> Value:
        op = self.op
        unit: Value = op.Div(rows, op.Sqrt(op.Add(op.ReduceSum(op.Mul(rows, rows), [-1]), L2_EPSILON)))
        return unit

    def _product(self, rows: Value, weight: Value) -> Value:
        product: Value = self.op.Gemm(self.to_compute_dtype(rows), self.to_compute_dtype(weight), transB=1)
        return product
