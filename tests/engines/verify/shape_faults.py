"""Faults of kernels and engines that show only at some shapes, to plant in the stand-in GPU."""

import numpy as np

from s1rt.runtime.bundle.shapes import CHUNK
from s1rt.runtime.execution.tables import ChunkColumn


def forget_aligned_prefixes(tensors):
    """Blocks start from a zero state if their prefix ends in a full chunk."""
    table = tensors["chunk_table"]
    past = table[:, ChunkColumn.PAST_STOP] - table[:, ChunkColumn.PAST_START]
    table[past % CHUNK == 0, ChunkColumn.LOAD_SLOT] = 0


def save_only_four_states(tensors):
    """The blocks of any later tree start from the state of another tree's prefix."""
    table = tensors["chunk_table"]
    table[table[:, ChunkColumn.SAVE_SLOT] > 4, ChunkColumn.SAVE_SLOT] = 0


def read_long_blocks_prefix_from_row_zero(tensors):
    """A block of over two chunks loses its prefix's offset, which is zero for the first tree of a pass."""
    table = tensors["chunk_table"]
    long = table[:, ChunkColumn.SEGMENT_CHUNKS] > 2
    table[long, ChunkColumn.PAST_STOP] -= table[long, ChunkColumn.PAST_START]
    table[long, ChunkColumn.PAST_START] = 0


def skip_last_tile_of_one_bucket(tensors):
    """The tile holds only padding unless the pass has 1,409 to 1,536 tokens."""
    if len(tensors["z"]) == 1536:
        tensors["z"][-128:] = 0


def count_words_from_the_tile(tensors):
    """Only a question's second and later tiles of pairs start at a word other than the first."""
    words = tensors["pair_words"]
    words[:] = np.maximum(words - words[0], 0)


def narrow_rows_of_few_entries(tensors):
    """The kernel for the smallest bucket of entries keeps a row's index in one byte."""
    if len(tensors["entry_rows"]) <= 64:
        tensors["entry_rows"] %= 256


def cut_off_short_last_chunks(tensors):
    """A last chunk that is shorter than the window neither sees the rest of its text nor is seen by it."""
    table = tensors["chunk_table"]
    counts = table[:, ChunkColumn.SEGMENT_CHUNKS]
    for first in np.flatnonzero(counts > 1):
        last = first + counts[first] - 1
        if table[last, ChunkColumn.STOP] - table[last, ChunkColumn.START] < 8:
            counts[first] -= 1
            counts[last] = 1


def end_means_at_row_1024(tensors):
    """The sum is split at that row, and a text that lies across it loses its second part."""
    first, last = tensors["first"], tensors["last"]
    last[(first < 1024) & (last >= 1024)] = 1023


def isolate_chunks_of_late_texts(tensors):
    """2,048 tokens fill only 32 chunks, and a text that starts beyond those cannot find its other chunks."""
    table = tensors["chunk_table"]
    counts = table[:, ChunkColumn.SEGMENT_CHUNKS]
    for first in 32 + np.flatnonzero(counts[32:] > 1):
        counts[first : first + counts[first]] = 1


def bound_read_rows_with_a_mask(tensors):
    """The mask would suit a power of two. In this bucket it moves rows 128 to 255."""
    if len(tensors["hidden"]) == 384:
        tensors["read_rows"] &= 383


FAULTS = {
    "blocks forget a prefix of whole chunks": ("vela", "delta_rule", "inputs", forget_aligned_prefixes),
    "only four trees of a pass save a state": ("vela", "delta_rule_fp32", "inputs", save_only_four_states),
    "a long block of a later tree attends to the start of the pass": (
        "vela",
        "attention",
        "inputs",
        read_long_blocks_prefix_from_row_zero,
    ),
    "the last tile of the 1,536-token bucket is not written": (
        "vela",
        "split1",
        "outputs",
        skip_last_tile_of_one_bucket,
    ),
    "later tiles of pairs score the wrong words": ("vela", "span_broad", "inputs", count_words_from_the_tile),
    "rows wrap at 256 for few entries": ("vela", "candidate", "inputs", narrow_rows_of_few_entries),
    "a last chunk shorter than the window is cut off from its text": (
        "modernbert",
        "segment_attention_window8",
        "inputs",
        cut_off_short_last_chunks,
    ),
    "a mean across row 1,024 stops there": ("modernbert", "classifier", "inputs", end_means_at_row_1024),
    "a long text after 32 chunks attends within each chunk": (
        "deberta-v3",
        "segment_attention",
        "inputs",
        isolate_chunks_of_late_texts,
    ),
    "the 384-token bucket reads the wrong row for texts in its middle": (
        "deberta-v3",
        "split2",
        "inputs",
        bound_read_rows_with_a_mask,
    ),
}
