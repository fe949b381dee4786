"""Lays pieces out depth first in one sequence, and derives the index tables that the graphs read.

The tables are all that the graphs know of trees. In those that engines read, zero means "none", so that
padding is inert; hence some of them count tokens from 1.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np

from s1rt.runtime.bundle.shapes import CHUNK
from s1rt.runtime.execution.packing import Piece
from s1rt.scoring.arrays import Ints

TILE = 512
"""Tokens that the CPU graphs take through the convolution and the delta rule, or an MLP, at once."""

QUERY_TILE = 256
"""Queries that the CPU graphs take through an encoder's attention at once, which bounds its memory."""


class Resume(IntEnum):
    """The recurrent state that a chunk or a tile starts from."""

    ZERO = 0
    RUNNING = 1
    SAVED = 2
    """The state at the end of the latest prefix."""


class ChunkColumn(IntEnum):
    """The columns of `chunk_table`, from which the kernels know of trees. Ranges count from 0."""

    START = 0
    STOP = 1
    SEGMENT_START = 2
    PAST_START = 3
    PAST_STOP = 4
    SEGMENT_CHUNKS = 5
    """In a segment's first chunk, how many chunks it has; 0 in the others."""
    LOAD_SLOT = 6
    """The saved state, from 1, that the segment starts from; 0 if it starts from zero."""
    SAVE_SLOT = 7
    """Where, from 1, the state at the segment's end is saved; 0 if no block forks from it."""


class SegmentColumn(IntEnum):
    """The columns of `segment_table`. Stored cubins know `chunk_table`'s width, so these cannot go there."""

    FIRST_CHUNK = 0
    """Of each segment. Those that start from zero come first, then those that fork, each longest first."""
    ROOTS = 1
    SEGMENTS = 2
    """In the first row, these two say how many there are."""


@dataclass(frozen=True)
class Segment:
    """The tokens of one prefix or block, and the prefix that they continue (empty for a prefix)."""

    start: int
    stop: int
    past_start: int
    past_stop: int

    @property
    def is_prefix(self) -> bool:
        return self.past_start == self.past_stop


class IndexTables:
    """Each cached property is the table that feeds the graph input of that name."""

    def __init__(self, pieces: Sequence[Piece], conv_width: int) -> None:
        self._conv_width = conv_width
        self.placed: list[tuple[Piece, Segment, list[Segment]]] = []
        """Each piece, with the segments of its prefix and of its blocks."""
        self.length = 0
        for piece in pieces:
            prefix = self._append(len(piece.tree.prefix), 0, 0)
            blocks = [self._append(len(trimmed.ids), prefix.start, prefix.stop) for trimmed in piece.blocks]
            self.placed.append((piece, prefix, blocks))
        self._segments = [each for _, prefix, blocks in self.placed for each in _runs(prefix, blocks)]

    @cached_property
    def token_ids(self) -> Ints:
        """[tokens]"""
        parts = [
            ids for piece, _, _ in self.placed for ids in (piece.tree.prefix, *(b.ids for b in piece.blocks))
        ]
        return np.concatenate(parts, dtype=np.int32)

    @cached_property
    def positions(self) -> Ints:
        """[tokens, 3]: time, height and width."""
        table = np.empty((self.length, 3), np.int32)
        for piece, prefix, blocks in self.placed:
            given = piece.tree.positions
            own = np.arange(prefix.stop - prefix.start)[:, None] if given is None else given.T
            table[prefix.start : prefix.stop] = own
            first = int(own.max()) + 1
            for block in blocks:
                table[block.start : block.stop] = np.arange(first, first + block.stop - block.start)[:, None]
        return table

    @cached_property
    def token_types(self) -> Ints:
        """[tokens]"""
        table = np.zeros(self.length, np.int32)
        for piece, prefix, _ in self.placed:
            if piece.tree.token_types is not None:
                table[prefix.start : prefix.stop] = piece.tree.token_types
        return table

    @cached_property
    def feature_row(self) -> Ints:
        """[tokens]: the image feature, from 1, that replaces a token's embedding."""
        table = np.zeros(self.length, np.int32)
        for piece, prefix, _ in self.placed:
            if image := piece.tree.image:
                table[prefix.start + image.tokens] = np.arange(1, len(image.tokens) + 1)
        return table

    @cached_property
    def reach(self) -> Ints:
        """[tokens]: how many of the tokens after this one attend to it."""
        last = np.empty(self.length, np.int32)
        for _, prefix, blocks in self.placed:
            last[prefix.start : prefix.stop] = blocks[-1].stop - 1
            for block in blocks:
                last[block.start : block.stop] = block.stop - 1
        last -= np.arange(self.length, dtype=np.int32)
        return last

    @cached_property
    def previous(self) -> Ints:
        """[tokens, conv_width - 1]: the tokens, from 1, before this one on its own path, oldest first."""
        parent = np.arange(-1, self.length, dtype=np.int32).clip(0)
        for segment in self._segments:
            parent[segment.start + 1] = segment.past_stop
        table = np.empty((self.length, self._conv_width - 1), np.int32)
        ancestors = parent[1:]
        for column in reversed(range(self._conv_width - 1)):
            table[:, column] = ancestors
            ancestors = parent[ancestors]
        return table

    @cached_property
    def chunk_slots(self) -> Ints:
        """[chunks, CHUNK]: the token, from 1, in each slot."""
        slots = self._chunks[:, :1] + np.arange(1, CHUNK + 1, dtype=np.int32)
        return np.where(slots <= self._chunks[:, 1:2], slots, np.int32(0))

    @cached_property
    def token_slots(self) -> Ints:
        """[tokens]: each token's place in the flattened `chunk_slots`."""
        return np.flatnonzero(self.chunk_slots).astype(np.int32)

    @cached_property
    def chunk_flags(self) -> Ints:
        """[chunks, 2]: a `Resume`, and whether to save the state at the chunk's end."""
        return np.ascontiguousarray(self._chunks[:, 2:])

    @cached_property
    def chunk_table(self) -> Ints:
        """[chunks, 8]: see `ChunkColumn`."""
        forked = dict.fromkeys(segment.past_start for segment in self._segments if not segment.is_prefix)
        slots = {start: slot for slot, start in enumerate(forked, 1)}
        rows = []
        for s in self._segments:
            starts = range(s.start, s.stop, CHUNK)
            load, save = (0, slots.get(s.start, 0)) if s.is_prefix else (slots[s.past_start], 0)
            for start in starts:
                count = len(starts) if start == s.start else 0
                rows.append(
                    (start, min(start + CHUNK, s.stop), s.start, s.past_start, s.past_stop, count, load, save)
                )
        return np.array(rows, np.int32)

    @cached_property
    def segment_table(self) -> Ints:
        """[chunks, 3]: see `SegmentColumn`."""
        return segment_table_of(self.chunk_table)

    @cached_property
    def tiles(self) -> Ints:
        """[tiles, 4]: start, stop, and the two flags that chunks have."""
        return np.array(list(self._cut(TILE)), np.int32)

    @cached_property
    def segments(self) -> Ints:
        """[segments, 4]: the fields of `Segment`."""
        return np.array([(s.start, s.stop, s.past_start, s.past_stop) for s in self._segments], np.int32)

    @cached_property
    def query_tiles(self) -> Ints:
        """[query_tiles, 4]: the start and stop of some queries, and those of their segment."""
        rows = [
            (start, min(start + QUERY_TILE, s.stop), s.start, s.stop)
            for s in self._segments
            for start in range(s.start, s.stop, QUERY_TILE)
        ]
        return np.array(rows, np.int32)

    @cached_property
    def _chunks(self) -> Ints:
        return np.array(list(self._cut(CHUNK)), np.int32)

    def _cut(self, size: int) -> Iterator[tuple[int, int, int, int]]:
        for segment in self._segments:
            resume = Resume.ZERO if segment.is_prefix else Resume.SAVED
            for start in range(segment.start, segment.stop, size):
                stop = min(start + size, segment.stop)
                yield start, stop, resume, segment.is_prefix and stop == segment.stop
                resume = Resume.RUNNING

    def _append(self, length: int, past_start: int, past_stop: int) -> Segment:
        self.length += length
        return Segment(self.length - length, self.length, past_start, past_stop)


def segment_table_of(chunk_table: Ints) -> Ints:
    chunks, forked = chunk_table[:, ChunkColumn.SEGMENT_CHUNKS], chunk_table[:, ChunkColumn.LOAD_SLOT] > 0
    firsts = np.flatnonzero(chunks)
    table = np.zeros((len(chunk_table), len(SegmentColumn)), np.int32)
    table[: len(firsts), SegmentColumn.FIRST_CHUNK] = firsts[np.lexsort((-chunks[firsts], forked[firsts]))]
    table[0, SegmentColumn.ROOTS :] = np.count_nonzero(~forked[firsts]), len(firsts)
    return table


def _runs(prefix: Segment, blocks: Sequence[Segment]) -> list[Segment]:
    """Return a tree's segments. A prefix with only one block is joined to it, since no state need fork."""
    filled = [block for block in blocks if block.stop > block.start]
    return [replace(prefix, stop=filled[0].stop)] if len(filled) == 1 else [prefix, *filled]
