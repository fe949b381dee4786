"""The gated delta rule in standard operators, a chunk of tokens at a time.

Per chunk and head, let g be the cumulative log-decay, and D[i, j] = exp(g[i] - g[j]) for j <= i. Then

    X = inverse(I + the strictly lower part of β K Kᵀ ∘ D)
    U = X β V,  W = X β eᵍ K,  K̃ = K exp(g[last] - g),  P = Q Kᵀ ∘ D
    S ← M S + B,  with M = exp(g[last]) I - K̃ᵀ W and B = K̃ᵀ U
    output = (Q eᵍ - P W) S + P U,  with S the state at the chunk's start

Only the third line is sequential. All else runs for every chunk at once, on tensors of the shape
[chunks, key heads, value heads per key head, rows, columns].
"""

import numpy as np
import onnx_ir as ir
from onnx_ir import Value
from onnxscript import OpBuilder

from s1rt.export.lowering.target import BOOL, FLOAT, DeltaSizes, Target, columns
from s1rt.runtime.axes import CHUNK
from s1rt.runtime.layout import Resume

_HALF = CHUNK // 2
_SWAP = [0, 1, 2, 4, 3]


def chunked_delta_rule(
    target: Target, query: Value, key: Value, value: Value, log_decay: Value, beta: Value, size: DeltaSizes
) -> Value:
    op, group = target.op, size.value_heads // size.key_heads
    slots = target.table("chunk_slots", "chunks", CHUNK)
    tokens = op.Max(op.Sub(slots, 1), 0)
    filled = op.Reshape(op.Greater(slots, 0), [-1, 1, 1, CHUNK, 1])

    def by_chunk(rows: Value, per_key_head: int, width: int) -> Value:
        heads = op.Reshape(rows, [-1, size.key_heads, per_key_head, width])
        chunks: Value = op.Transpose(op.Gather(heads, tokens), perm=[0, 2, 3, 1, 4])
        return chunks

    def transposed(matrices: Value) -> Value:
        swapped: Value = op.Transpose(matrices, perm=_SWAP)
        return swapped

    q, k = by_chunk(query, 1, size.key_size), by_chunk(key, 1, size.key_size)
    v = by_chunk(value, group, size.value_size)
    # An empty slot repeats token 0, but with β = 0 and no decay it leaves the state alone.
    b = op.Where(filled, by_chunk(beta, group, 1), 0.0)
    g = op.CumSum(op.Where(filled, by_chunk(log_decay, group, 1), 0.0), 3)
    g_last = op.Slice(g, [CHUNK - 1], [CHUNK], [3])

    # Above the diagonal the exponent is positive and may overflow, so it is clamped before it is masked.
    decay = op.Mul(
        op.Exp(op.Min(op.Sub(g, transposed(g)), 0.0)), target.constant(np.tri(CHUNK, dtype=np.float32))
    )
    k_t = transposed(k)
    x = _inverse(target, op.Mul(op.Mul(op.MatMul(k, k_t), decay), b))
    x = op.Mul(op.Reshape(x, [-1, size.key_heads, group, CHUNK, CHUNK]), transposed(b))
    u, w = op.MatMul(x, v), op.MatMul(op.Mul(x, transposed(op.Exp(g))), k)

    k_decayed = op.Mul(k_t, transposed(op.Exp(op.Sub(g_last, g))))
    kept = op.Mul(op.Exp(g_last), target.constant(np.eye(size.key_size, dtype=np.float32)))
    states = _starting_states(target, op.Sub(kept, op.MatMul(k_decayed, w)), op.MatMul(k_decayed, u), size)

    p = op.Mul(op.MatMul(q, k_t), decay)
    output = op.Add(op.MatMul(op.Sub(op.Mul(q, op.Exp(g)), op.MatMul(p, w)), states), op.MatMul(p, u))
    by_slot = op.Reshape(op.Transpose(output, perm=[0, 3, 1, 2, 4]), [-1, size.value_heads, size.value_size])
    by_token: Value = op.Gather(by_slot, target.table("token_slots", "tokens"))
    return by_token


def _inverse(target: Target, a: Value) -> Value:
    """inverse(I + the strictly lower part of a), by doubling the size of the inverted diagonal blocks.

    The shorter product (I - A)(I + A²)(I + A⁴)... loses every digit on a run of equal keys.
    """
    op = target.op
    a = op.Reshape(a, [-1, 1, CHUNK, CHUNK])

    def quarter(row: int, column: int) -> Value:
        starts = [row * _HALF, column * _HALF]
        part: Value = op.Slice(a, starts, [start + _HALF for start in starts], [2, 3])
        return part

    def corners(block: int) -> Value:
        """Keeps the lower left block of each diagonal block of twice that size."""
        row, column = np.indices((_HALF, _HALF)) // block
        part: Value = op.Mul(
            diagonal, target.constant(((row == column + 1) & (row % 2 == 1)).astype(np.float32))
        )
        return part

    diagonal = op.Concat(quarter(0, 0), quarter(1, 1), axis=1)
    x = op.Sub(target.constant(np.eye(_HALF, dtype=np.float32)), corners(1))
    for level in range(1, _HALF.bit_length() - 1):
        x = op.Sub(x, op.MatMul(op.MatMul(x, corners(1 << level)), x))
    upper, lower = columns(op, x, 0, 1), columns(op, x, 1, 2)
    corner = op.Neg(op.MatMul(op.MatMul(lower, quarter(1, 0)), upper))
    top = op.Pad(upper, [0, 0, 0, 0, 0, 0, 0, _HALF])
    inverse: Value = op.Concat(top, op.Concat(corner, lower, axis=3), axis=2)
    return inverse


def _starting_states(target: Target, m: Value, b: Value, size: DeltaSizes) -> Value:
    """The one sequential part: per chunk, two selections and a matrix product with its sum."""
    heads = (size.key_heads, size.value_heads // size.key_heads)
    state = (*heads, size.key_size, size.value_size)

    def step(
        op: OpBuilder,
        running: Value,
        saved: Value,
        m: Value,
        b: Value,
        goes_on: Value,
        forks: Value,
        saves: Value,
    ) -> list[Value]:
        start = op.Where(goes_on, running, op.Where(forks, saved, 0.0))
        end = op.Add(op.MatMul(m, start), b)
        return [end, op.Where(saves, end, saved), start]

    body = target.body(
        step,
        [
            *(ir.val(name, FLOAT, state) for name in ("running", "saved")),
            ir.val("m", FLOAT, (*heads, size.key_size, size.key_size)),
            ir.val("b", FLOAT, state),
            *(ir.val(name, BOOL, (1,)) for name in ("goes_on", "forks", "saves")),
        ],
        [ir.val(name, FLOAT, state) for name in ("end", "now_saved", "start")],
    )
    op, flags = target.op, target.table("chunk_flags", "chunks", 2)
    resume, save = columns(op, flags, 0, 1), columns(op, flags, 1, 2)
    switches = op.Equal(resume, Resume.RUNNING.value), op.Equal(resume, Resume.SAVED.value), op.Equal(save, 1)
    zero = target.zeros(*state)
    starts: Value = op.Scan(zero, zero, m, b, *switches, body=body, num_scan_inputs=5, _outputs=3)[2]
    return starts
