"""How a program finds its work in `chunk_table`. The delta rule and attention share this."""

import triton
import triton.language as tl

from s1rt.runtime.bundle import shapes
from s1rt.runtime.execution.tables import ChunkColumn, SegmentColumn

CHUNK = tl.constexpr(shapes.CHUNK)
LOG2_E = tl.constexpr(1.4426950408889634)

COLUMNS = tl.constexpr(len(ChunkColumn))
START = tl.constexpr(ChunkColumn.START.value)
STOP = tl.constexpr(ChunkColumn.STOP.value)
SEGMENT_START = tl.constexpr(ChunkColumn.SEGMENT_START.value)
SEGMENT_CHUNKS = tl.constexpr(ChunkColumn.SEGMENT_CHUNKS.value)
PAST_START = tl.constexpr(ChunkColumn.PAST_START.value)
PAST_STOP = tl.constexpr(ChunkColumn.PAST_STOP.value)
LOAD_SLOT = tl.constexpr(ChunkColumn.LOAD_SLOT.value)
SAVE_SLOT = tl.constexpr(ChunkColumn.SAVE_SLOT.value)

SEGMENT_COLUMNS = tl.constexpr(len(SegmentColumn))
FIRST_CHUNK = tl.constexpr(SegmentColumn.FIRST_CHUNK.value)
ROOTS = tl.constexpr(SegmentColumn.ROOTS.value)
SEGMENTS = tl.constexpr(SegmentColumn.SEGMENTS.value)


@triton.jit
def locate(PARTS: tl.constexpr):
    """Return the chunk, and the part of its work, that falls to this program of a (chunks, PARTS) grid.

    A GPU starts programs along the first axis first. Renumbering them starts all the parts of a chunk
    together, so that they share its data in the cache, and none queues behind programs that have no work.
    """
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    return program // PARTS, program % PARTS


@triton.jit
def within(rows, columns, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Narrow the mask `rows` [n, 1] to the columns [1, m] that a head has, if its tiles are padded."""
    if SIZE < PADDED:
        rows = rows & (columns < SIZE)
    return rows
