"""An encoder's attention over a packed pass of texts, as a Triton kernel.

A token sees its own segment in both directions, or a window of it. The kernel reads only those keys, and
keeps a running softmax over them.
"""

import triton
import triton.language as tl

from s1rt.engines.kernels.attention import load_heads
from s1rt.engines.kernels.chunks import (
    CHUNK,
    COLUMNS,
    LOG2_E,
    SEGMENT_CHUNKS,
    SEGMENT_START,
    START,
    STOP,
    locate,
    within,
)


@triton.jit
def relative_scores(rows, vectors, offset, LENGTH: tl.constexpr, SIZE: tl.constexpr):
    """Multiply a chunk's rows by the vector of each token of another chunk, which starts `offset` later.

    The pairs have under 2 * CHUNK offsets, so two products give them all. A row needs the end of the first
    and the start of the second, which fit in one square. Rotating each of its rows then lines them up.
    """
    TILE: tl.constexpr = rows.shape[1]
    index = tl.arange(0, CHUNK)
    square = tl.zeros([CHUNK, CHUNK], tl.float32)
    for half in range(2):
        # Only rows past a segment's end reach outside the table.
        places = tl.minimum(tl.maximum(LENGTH + offset + (half - 1) * CHUNK + index, 0), 2 * LENGTH - 1)
        products = tl.dot(rows, tl.trans(load_heads(vectors, places, 0, TILE, SIZE, TILE).to(rows.dtype)))
        square = tl.where(index[:, None] + index[None, :] < (2 - half) * CHUNK - half, products, square)
    return tl.gather(square, (CHUNK - 1 + index[None, :] - index[:, None]) % CHUNK, 1)


@triton.jit
def attend_segment(
    query, key, value, position_table, chunk_table, output,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, WINDOW: tl.constexpr, LENGTH: tl.constexpr,
):  # fmt: skip
    """Attend from one chunk with one head, to CHUNK keys at a time. A WINDOW or LENGTH of 0 means none."""
    SCALE: tl.constexpr = LOG2_E * SIZE**-0.5

    chunk, head = locate(HEADS)
    row = chunk_table + chunk * COLUMNS
    start, stop = tl.load(row + START), tl.load(row + STOP)
    if start == stop:
        return
    first = tl.load(row + SEGMENT_START)
    first_row = row - (start - first) // CHUNK * COLUMNS
    end = tl.load(first_row + (tl.load(first_row + SEGMENT_CHUNKS) - 1) * COLUMNS + STOP)
    if WINDOW:
        first, end = tl.maximum(first, start - WINDOW), tl.minimum(end, stop + WINDOW)

    # Rows past an end repeat the last token, so no load needs a mask, and none reads padding.
    tokens = tl.minimum(start + tl.arange(0, CHUNK), stop - 1)
    queries = load_heads(query, tokens * HEADS + head, 0, TILE, SIZE, TILE)
    peak = tl.full([CHUNK], -1e30, tl.float32)  # finite, since a window may hide all the keys of a step
    total = tl.zeros([CHUNK], tl.float32)
    result = tl.zeros([CHUNK, TILE], tl.float32)
    for begin in range(first, end, CHUNK):
        others = begin + tl.arange(0, CHUNK)
        key_heads = tl.minimum(others, end - 1) * HEADS + head
        keys = load_heads(key, key_heads, 0, TILE, SIZE, TILE)
        scores = tl.dot(queries, tl.trans(keys))  # [queries, keys]
        if LENGTH:
            for_queries = position_table + head * (2 * LENGTH * SIZE)
            for_keys = for_queries + HEADS * 2 * LENGTH * SIZE
            scores += relative_scores(queries, for_queries, begin - start, LENGTH, SIZE)
            scores += tl.trans(relative_scores(keys, for_keys, start - begin, LENGTH, SIZE))
        seen = others[None, :] < end
        if WINDOW:
            seen = seen & (tl.abs(others[None, :] - tokens[:, None]) <= WINDOW)
        scores = tl.where(seen, scores * SCALE, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * shrink + tl.sum(weights, 1)
        values = load_heads(value, key_heads, 0, TILE, SIZE, TILE)
        result = tl.dot(weights.to(queries.dtype), values, result * shrink[:, None])

    columns = tl.arange(0, TILE)[None, :]
    live = within((start + tl.arange(0, CHUNK) < stop)[:, None], columns, SIZE, TILE)
    tl.store(output + (tokens * HEADS + head)[:, None] * SIZE + columns, result / total[:, None], live)
