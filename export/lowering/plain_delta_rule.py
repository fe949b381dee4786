"""The gated delta rule as matrix products, for the CPU: a scan over chunks that are small enough to cache.

In the notation of `chunked`, with S the state at a chunk's start and X₀ the inverse without any decay:

    U = (X₀ ∘ D) β (V - eᵍ K S)
    output = eᵍ Q S + (Q Kᵀ ∘ D) U
    next S = exp(g[last]) S + Kᵀ exp(g[last] - g) U

That has the fewest products, where `chunked` has the fewest sequential steps. ONNX Runtime 1.32's own
LinearAttention goes token by token, and takes nearly twice as long on one thread.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir import Value
from onnxscript import OpBuilder

from s1rt.export.lowering.base import FLOAT, MICROSOFT, DeltaSizes, Lowering
from s1rt.export.lowering.chunked import small_inverse

_CHUNK = 16
_SMALLEST_EXPONENT = -30.0
"""A decay stops at this, far below FP32's rounding, since some CPUs are very slow on subnormal numbers."""


def scan_delta_rule(
    lowering: Lowering,
    op: OpBuilder,
    size: DeltaSizes,
    state: Value,
    *,
    query: Value,
    key: Value,
    value: Value,
    log_decay: Value,
    beta: Value,
) -> tuple[Value, Value]:
    """Return the output of some tokens of one path, and the state [value heads, key size, value size] after.

    Queries, keys, values and the output are [tokens, heads, size], and the gates [tokens, value heads].
    """
    heads, tokens = size.value_heads, op.Shape(beta, end=1)
    # With no decay and β = 0, the padding leaves the state alone.
    padding = op.Concat([0], op.Mod(op.Neg(tokens), _CHUNK), axis=0)

    def chunks(rows: Value, width: int) -> Value:
        """[chunks, CHUNK, heads, width]"""
        cut: Value = op.Reshape(op.Pad(rows, padding, None, [0]), [-1, _CHUNK, heads, width])
        return cut

    def decay_by(exponent: Value) -> Value:
        factor: Value = op.Exp(op.Clip(exponent, _SMALLEST_EXPONENT, 0.0))
        return factor

    if size.group > 1:
        query, key = (op.Gather(x, [h // size.group for h in range(heads)], axis=1) for x in (query, key))
    log_decay = op.Max(log_decay, _SMALLEST_EXPONENT)  # so that the sums keep the small ones' digits
    log_decay, beta = (op.Transpose(chunks(x, 1), perm=[0, 2, 1, 3]) for x in (log_decay, beta))
    g = op.CumSum(log_decay, 2)  # [chunks, heads, CHUNK, 1]
    g_row, beta_row = (op.Reshape(x, [0, 0, 1, _CHUNK]) for x in (g, beta))
    g_last = op.Slice(g, [_CHUNK - 1], [_CHUNK], [2])
    decay = op.Mul(decay_by(op.Sub(g, g_row)), lowering.constant(np.tri(_CHUNK, dtype=np.float32)))
    scanned = {
        "q": chunks(query, size.key_size),
        "k": chunks(key, size.key_size),
        "v": chunks(value, size.value_size),
        "beta": beta,
        "decay": decay,
        "decay_beta": op.Mul(decay, beta_row),
        "from_start": decay_by(g),
        "to_end": decay_by(op.Sub(g_last, g)),
        "whole": op.Expand(decay_by(g_last), [1, 1, size.key_size, 1]),
    }

    def step(op: OpBuilder, s: Value, *chunk: Value) -> list[Value]:
        # ONNX Runtime folds most of these transposes into the products.
        q, k, v = (op.Transpose(x, perm=[1, 0, 2]) for x in chunk[:3])
        beta, decay, decay_beta, from_start, to_end, whole = chunk[3:]
        k_t = op.Transpose(k, perm=[0, 2, 1])
        x = op.Mul(small_inverse(lowering, op, op.Mul(op.MatMul(k, k_t), beta), _CHUNK), decay_beta)
        u = op.MatMul(x, _add_scaled(op, v, op.MatMul(k, s), op.Neg(from_start)))
        output = _add_scaled(op, op.MatMul(op.Mul(op.MatMul(q, k_t), decay), u), op.MatMul(q, s), from_start)
        end = _add_scaled(op, op.MatMul(k_t, op.Mul(u, to_end)), s, whole)
        return [end, op.Transpose(output, perm=[1, 0, 2])]

    body = lowering.body(
        step,
        [ir.val(name, FLOAT) for name in ("state", *scanned)],
        [ir.val(name, FLOAT) for name in ("end", "output")],
    )
    end, output = op.Scan(state, *scanned.values(), body=body, num_scan_inputs=len(scanned), _outputs=2)
    return op.Slice(op.Reshape(output, [-1, heads, size.value_size]), [0], tokens), end


def _add_scaled(op: OpBuilder, x: Value, y: Value, factors: Value) -> Value:
    """x + y * factors in one pass, with a factor for each row."""
    total: Value = op.GatedAdd(x, y, factors, _domain=MICROSOFT)
    return total
