"""Chooses the passes that qualify engines: every head, every bucket, and requests side by side.

A pass of any size has known answers if it is filled with pieces whose answers are known. Neighbours differ
and share no prefix, so one that reads another's state answers wrongly.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from s1rt.engines.verify.cases import PlannedCase
from s1rt.runtime.bundle.manifest import Build
from s1rt.runtime.bundle.shapes import SHORT_TOKENS
from s1rt.runtime.execution.packing import Piece, Size, TrimmedBlock, split
from s1rt.runtime.plan import Block, GraphCall, Readout, Tree
from s1rt.scoring.arrays import Floats

_PROBE_TOKENS = (37, 1100, 21)
"""No frozen case is short enough for the smallest buckets, and none is one long segment."""
_EMULATED_TOKENS = 4096
"""Of the frozen cases, so that a user's traffic does not take hours on the CPU."""


@dataclass(frozen=True, eq=False)
class Sample:
    """A piece to fill passes with."""

    name: str
    piece: Piece
    case: PlannedCase | None = None
    """None for a probe: made-up tokens, which have no frozen logits."""


@dataclass(frozen=True, eq=False)
class ProbePass:
    """The samples of one pass, in order. A sample may come many times."""

    samples: Sequence[Sample]

    @property
    def tokens(self) -> int:
        return sum(sample.piece.size.tokens for sample in self.samples)

    def pieces(self) -> list[Piece]:
        """Copy the pieces, since a pass tells its blocks apart by identity."""
        return [replace(s.piece, blocks=tuple(map(replace, s.piece.blocks))) for s in self.samples]

    def label(self, sample: Sample) -> str:
        if len(self.samples) == 1:
            return sample.name
        return f"{sample.name}, among {len(self.samples)} requests in a pass of {self.tokens:,} tokens"


@dataclass(frozen=True, eq=False)
class _MovedReadout:
    """A real block's readout, on rows that a probe has. So a probe's pass is one that a service could run."""

    original: Readout
    tokens: int

    def calls(self) -> Sequence[GraphCall]:
        calls = self.original.calls()
        last = max(int(rows.max()) for call in calls for rows in call.rows.values())
        return [
            replace(call, rows={name: (rows - last - 1) % self.tokens for name, rows in call.rows.items()})
            for call in calls
        ]

    def logits(self, outputs: Sequence[Floats]) -> Floats:
        return self.original.logits(outputs)


def graphs_reached(trees: Sequence[Tree], blocks: Sequence[TrimmedBlock]) -> set[str]:
    """Name the heads and encoders that these run."""
    features = (tree.image.features for tree in trees if tree.image)
    return {block.head for block in blocks} | {call.graph for call in features if isinstance(call, GraphCall)}


def covering(cases: Sequence[PlannedCase]) -> list[PlannedCase]:
    """Choose the shortest cases that together reach every head and encoder that any does."""
    chosen, reached = [], set[str]()
    for case in sorted(cases, key=lambda case: len(case.frozen.token_ids)):
        if not (own := graphs_reached(case.trees, case.blocks)) <= reached:
            chosen.append(case)
            reached |= own
    return chosen


def samples_of(
    cases: Sequence[PlannedCase],
    limits: Mapping[str, int],
    context: int,
    probes: Sequence[int] = _PROBE_TOKENS,
) -> list[Sample]:
    """Take the pieces of the covering cases, and of further short ones while there is room. Add probes."""
    chosen, capacity = covering(cases), Size.capacity(limits)
    for case in cases:
        tokens = [len(each.frozen.token_ids) for each in (case, *chosen)]
        if case not in chosen and tokens[0] <= SHORT_TOKENS and sum(tokens) <= _EMULATED_TOKENS:
            chosen.append(case)
    samples = [Sample(case.name, piece, case) for case in chosen for piece in split(case.trees, capacity)]
    return [*samples, *(_probe(samples[0], min(tokens, context, capacity.tokens)) for tokens in probes)]


def probe_passes(samples: Sequence[Sample], build: Build, buckets: Sequence[range]) -> Iterator[ProbePass]:
    """Fill a pass for each of these ranges of tokens. Each starts at another sample."""
    for turn, bucket in enumerate(buckets):
        limits = next(each.limits for each in build.profiles if bucket[-1] <= each.limits["tokens"])
        capacity, size = replace(Size.capacity(limits), tokens=bucket[-1]), Size()
        chosen: list[Sample] = []
        first = turn % len(samples)
        while True:
            before = size
            for sample in (*samples[first:], *samples[:first]):
                if sample not in chosen[-1:] and (size + sample.piece.size).within(capacity):
                    chosen.append(sample)
                    size += sample.piece.size
            if size == before:
                break
        if size.tokens < bucket.start:  # a --max-tokens just above a bucket leaves a narrow one
            chosen.append(_probe(samples[0], bucket.start - size.tokens))
        if sum((sample.piece.size for sample in chosen), Size()).within(capacity):
            yield ProbePass(chosen)


def _probe(source: Sample, tokens: int) -> Sample:
    """Make one segment of this length from another sample's tokens, in a seeded random order."""
    piece = source.piece
    known = np.concatenate([piece.tree.prefix, *(trimmed.ids for trimmed in piece.blocks)])
    ids = np.random.default_rng(tokens).choice(known, tokens)
    name = f"a probe of {tokens:,} tokens"
    tree = Tree(ids, (Block(name, ids[:0], _MovedReadout(piece.blocks[0].block.readout, tokens)),))
    (made,) = split([tree], Size(SHORT_TOKENS + tokens, SHORT_TOKENS, SHORT_TOKENS))
    return Sample(name, made)
