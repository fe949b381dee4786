"""The gated delta rule in standard operators, a chunk of tokens at a time.

Per chunk and head, let g be the cumulative log-decay, and D[i, j] = exp(g[i] - g[j]) for j <= i. With

    X = inverse(I + the strictly lower part of β K Kᵀ ∘ D)
    U = X β V,  W = X β eᵍ K,  K̃ = K exp(g[last] - g),  P = Q Kᵀ ∘ D

both the next state and the chunk's output are affine in S, the state at its start:

    ⎡next S⎤                   ⎡exp(g[last]) I⎤   ⎡K̃ᵀ⎤          ⎡K̃ᵀ⎤
    ⎣output⎦ = M S + N,    M = ⎣     Q eᵍ     ⎦ - ⎣P ⎦ W,   N = ⎣P ⎦ U

Only that one product with S is sequential. All else runs for every chunk at once, on tensors of the
shape [chunks, key heads, value heads per key head, rows, columns].
"""

import numpy as np
import onnx_ir as ir
from onnx_ir import Value
from onnxscript import OpBuilder

from s1rt.export.lowering.base import BOOL, FLOAT, DeltaSizes, Lowering
from s1rt.runtime.bundle.shapes import CHUNK
from s1rt.runtime.execution.tables import Resume

_SMALLEST_BLOCK = 16


def chunked_delta_rule(
    lowering: Lowering, q: Value, k: Value, v: Value, log_decay: Value, beta: Value, size: DeltaSizes
) -> Value:
    """The result is [chunks, value heads, CHUNK, value size]. `log_decay` and `beta` have one column."""
    op = lowering.op

    def transposed(matrices: Value) -> Value:
        swapped: Value = op.Transpose(matrices, perm=[0, 1, 2, 4, 3])
        return swapped

    g = op.CumSum(log_decay, 3)
    g_last = op.Slice(g, [CHUNK - 1], [CHUNK], [3])
    # Above the diagonal the exponent is positive and may overflow, so it is clamped before it is masked.
    lower = lowering.constant(np.tri(CHUNK, dtype=np.float32))
    decay = op.Mul(op.Exp(op.Min(op.Sub(g, transposed(g)), 0.0)), lower)

    k_t = transposed(k)
    a = op.Mul(op.Mul(op.MatMul(k, k_t), decay), beta)
    x = _inverse(lowering, op.Reshape(a, [-1, 1, CHUNK, CHUNK]), blocks=1, size=CHUNK)
    x = op.Mul(op.Reshape(x, [-1, size.key_heads, size.group, CHUNK, CHUNK]), transposed(beta))
    u, w = op.MatMul(x, v), op.MatMul(op.Mul(x, transposed(op.Exp(g))), k)

    identity = lowering.constant(np.eye(size.key_size, dtype=np.float32))
    decay_q = op.Concat(op.Mul(op.Exp(g_last), identity), op.Mul(q, op.Exp(g)), axis=3)
    k_tilde = op.Mul(k_t, transposed(op.Exp(op.Sub(g_last, g))))
    k_p = op.Concat(k_tilde, op.Mul(op.MatMul(q, k_t), decay), axis=3)
    # With one left factor for both, TensorRT-RTX 1.7 would join the two products and then copy them apart.
    m = op.Add(decay_q, op.MatMul(op.Neg(k_p), w))
    return _scan(lowering, m, op.MatMul(k_p, u), size)


def _inverse(lowering: Lowering, a: Value, blocks: int, size: int) -> Value:
    """inverse(I + the strictly lower part of a), for [n, blocks, size, size], from its diagonal halves'.

    The shorter product (I - A)(I + A²)(I + A⁴)... loses every digit on a run of equal keys.
    """
    if size <= _SMALLEST_BLOCK:
        return small_inverse(lowering, lowering.op, a, size)
    op, half = lowering.op, size // 2

    def quarter(row: int, column: int) -> Value:
        part: Value = op.Slice(
            a, [row * half, column * half], [(row + 1) * half, (column + 1) * half], [2, 3]
        )
        return part

    both = _inverse(lowering, op.Concat(quarter(0, 0), quarter(1, 1), axis=1), 2 * blocks, half)
    upper, lower = _columns(op, both, 0, blocks), _columns(op, both, blocks, 2 * blocks)
    corner = op.Neg(op.MatMul(op.MatMul(lower, quarter(1, 0)), upper))
    top = op.Concat(upper, op.Mul(upper, 0.0), axis=3)
    inverse: Value = op.Concat(top, op.Concat(corner, lower, axis=3), axis=2)
    return inverse


def small_inverse(lowering: Lowering, op: OpBuilder, a: Value, size: int) -> Value:
    """Invert as `_inverse` does, but in place, with masks, since smaller products would be inefficient."""

    def corners(block: int) -> Value:
        """Keeps the lower left block of each diagonal block of twice that size."""
        row, column = np.indices((size, size)) // block
        mask = (row == column + 1) & (row % 2 == 1)
        part: Value = op.Mul(a, lowering.constant(mask.astype(np.float32)))
        return part

    x: Value = op.Sub(lowering.constant(np.eye(size, dtype=np.float32)), corners(1))
    for level in range(1, size.bit_length() - 1):
        x = op.Sub(x, op.MatMul(op.MatMul(x, corners(1 << level)), x))
    return x


def _scan(lowering: Lowering, m: Value, n: Value, size: DeltaSizes) -> Value:
    """Apply M S + N chunk by chunk. TensorRT makes two kernels of each step."""
    heads, rows = size.value_heads, size.key_size + CHUNK
    m_shape, n_shape = (heads, rows, size.key_size), (heads, rows, size.value_size)
    state = (heads, size.key_size, size.value_size)

    def step(op: OpBuilder, running: Value, saved: Value, *chunk: Value) -> list[Value]:
        m_chunk, n_chunk, goes_on, forks, saves = chunk
        start = op.Where(goes_on, running, op.Where(forks, saved, 0.0))
        both = op.Add(op.MatMul(m_chunk, start), n_chunk)
        end = _columns(op, both, 0, size.key_size)
        return [end, op.Where(saves, end, saved), _columns(op, both, size.key_size, rows)]

    inputs = {"running": state, "saved": state, "m": m_shape, "n": n_shape}
    outputs = {"end": state, "now_saved": state, "output": (heads, CHUNK, size.value_size)}
    switches = [ir.val(name, BOOL, (1,)) for name in ("goes_on", "forks", "saves")]
    body = lowering.body(
        step,
        [*(ir.val(name, FLOAT, shape) for name, shape in inputs.items()), *switches],
        [ir.val(name, FLOAT, shape) for name, shape in outputs.items()],
    )
    op, flags = lowering.op, lowering.table("chunk_flags", "chunks", 2)
    resume, save = _columns(op, flags, 0, 1), _columns(op, flags, 1, 2)
    scanned = [
        op.Reshape(m, [-1, *m_shape]),
        op.Reshape(n, [-1, *n_shape]),
        op.Equal(resume, Resume.RUNNING.value),
        op.Equal(resume, Resume.SAVED.value),
        op.Equal(save, 1),
    ]
    zero = lowering.zeros(*state)
    output: Value = op.Scan(zero, zero, *scanned, body=body, num_scan_inputs=len(scanned), _outputs=3)[2]
    return output


def _columns(op: OpBuilder, matrix: Value, start: int, stop: int) -> Value:
    part: Value = op.Slice(matrix, [start], [stop], [1])
    return part
