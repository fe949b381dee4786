"""Gated attention over a packed pass of trees, as a Triton kernel.

A token sees its tree's prefix, and its own segment up to itself. The kernel reads only those keys, and keeps
a running softmax over them, as FlashAttention does.
"""

import triton
import triton.language as tl

from s1rt.engines.kernels.chunks import (
    CHUNK,
    COLUMNS,
    LOG2_E,
    PAST_START,
    PAST_STOP,
    SEGMENT_START,
    START,
    STOP,
    locate,
    within,
)


@triton.jit
def load_heads(tensor, heads, first, COUNT: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    """Return COUNT columns, from `first`, of the rows `heads` of [tokens * heads, SIZE], padded to TILE."""
    columns = first + tl.arange(0, COUNT)[None, :]
    cells = tensor + heads[:, None] * SIZE + columns
    return tl.load(cells) if SIZE == TILE else tl.load(cells, columns < SIZE, 0.0)


@triton.jit
def attend(
    query, key, value, gate, chunk_table, output,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Attend from one chunk with one query head, to STEP keys at a time."""
    SCALE: tl.constexpr = LOG2_E * KEY_SIZE**-0.5
    # Triton 3.9 gives each warp its own rows, and so its own softmax, only if no product is wider than tall.
    SLICE: tl.constexpr = min(CHUNK, VALUE_TILE)
    SLICES: tl.constexpr = VALUE_TILE // SLICE

    chunk, head = locate(HEADS)
    # Later chunks see more keys. Starting them first leaves the short programs to fill the gaps.
    row = chunk_table + (tl.num_programs(0) - 1 - chunk) * COLUMNS
    start, stop = tl.load(row + START), tl.load(row + STOP)
    if start == stop:
        return
    past_start, segment_start = tl.load(row + PAST_START), tl.load(row + SEGMENT_START)
    past = tl.load(row + PAST_STOP) - past_start
    key_head = head // (HEADS // KEY_HEADS)

    # Rows past the chunk's end repeat its last token, so no load needs a mask, and none reads padding.
    tokens = start + tl.arange(0, CHUNK)
    heads = tl.minimum(tokens, stop - 1) * HEADS + head
    queries = load_heads(query, heads, 0, KEY_TILE, KEY_SIZE, KEY_TILE)
    peak = tl.full([CHUNK], float("-inf"), tl.float32)
    total = tl.zeros([CHUNK], tl.float32)
    results = ()
    for _ in tl.static_range(SLICES):
        results += (tl.zeros([CHUNK, SLICE], tl.float32),)
    for offset in range(0, past + stop - segment_start, STEP):
        path = offset + tl.arange(0, STEP)  # places in the prefix followed by the segment
        seen = path + tl.where(path < past, past_start, segment_start - past)
        key_heads = tl.minimum(seen, stop - 1) * KEY_HEADS + key_head
        scores = tl.dot(
            queries, tl.trans(load_heads(key, key_heads, 0, KEY_TILE, KEY_SIZE, KEY_TILE))
        )  # [CHUNK, STEP]
        scores = tl.where(seen[None, :] <= tokens[:, None], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, shrink = tl.exp2(scores * SCALE - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * shrink + tl.sum(weights, 1)
        weights, updated = weights.to(queries.dtype), ()
        for n in tl.static_range(SLICES):
            values = load_heads(value, key_heads, n * SLICE, SLICE, VALUE_SIZE, VALUE_TILE)
            updated += (tl.dot(weights, values, results[n] * shrink[:, None]),)
        results = updated

    for n in tl.static_range(SLICES):
        columns = n * SLICE + tl.arange(0, SLICE)[None, :]
        gates = load_heads(gate, heads, n * SLICE, SLICE, VALUE_SIZE, VALUE_TILE).to(tl.float32)
        gated = results[n] / (total[:, None] * (1.0 + tl.exp2(gates * -LOG2_E)))
        live = within((tokens < stop)[:, None], columns, VALUE_SIZE, VALUE_TILE)
        tl.store(output + heads[:, None] * VALUE_SIZE + columns, gated, live)
