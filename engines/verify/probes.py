"""Makes the passes that qualify engines: all that `store/coverage.py` asks of the backbone and the encoders.

A pass of any size has known answers if it is filled with pieces whose answers are known. Neighbours differ
and share no prefix, so one that reads another's state answers wrongly.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np

from s1rt.engines.verify.cases import PlannedCase
from s1rt.runtime.bundle.manifest import Manifest
from s1rt.runtime.bundle.shapes import SHORT_TOKENS
from s1rt.runtime.execution.packing import Piece, Size, split
from s1rt.runtime.plan import Block, GraphCall, Image, Mode, Readout, Tree
from s1rt.scoring.arrays import Floats, Ints
from s1rt.store.coverage import BACKBONE, Lengths, full_length, long_trees, required_sizes, short_trees

_EMULATED_TOKENS = 4096
"""Of the frozen cases, so that a user's traffic does not take hours on the CPU."""
_FAST_TOKENS = (37, 1100, 21)
"""No frozen case is short enough for the smallest buckets, and none is one long segment."""
_UNLIMITED = Size(*[2**31] * 4)


@dataclass(frozen=True, eq=False)
class Sample:
    """A piece to fill passes with."""

    name: str
    piece: Piece
    case: PlannedCase | None = None
    """None for a probe: made-up tokens, which have no frozen logits."""
    cut_from: tuple[Piece, Ints] | None = None
    """A sequence that is read whole, and the place there of each token, which has the same past in both."""

    @property
    def lengths(self) -> Lengths:
        return len(self.piece.tree.prefix), tuple(len(block.ids) for block in self.piece.blocks)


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
    reads_all: bool

    def calls(self) -> Sequence[GraphCall]:
        calls = self.original.calls()
        last = max(int(rows.max()) for call in calls for rows in call.rows.values())
        further = {"all": np.arange(self.tokens, dtype=np.int32)} if self.reads_all else {}
        # A token that a short probe lacks becomes its first, so that ranges stay in order.
        return [
            replace(
                call, rows={n: (r + self.tokens - last - 1).clip(0) for n, r in call.rows.items()} | further
            )
            for call in calls
        ]

    def logits(self, outputs: Sequence[Floats]) -> Floats:
        return self.original.logits(outputs)


def covering(cases: Sequence[PlannedCase]) -> list[PlannedCase]:
    """Choose the shortest cases that together reach every head and encoder that any does."""
    chosen, reached = [], set[str]()
    for case in sorted(cases, key=lambda case: len(case.frozen.token_ids)):
        own = {block.head for block in case.blocks} | {call.graph for call in _encoder_calls(case.trees)}
        if not own <= reached:
            chosen.append(case)
            reached |= own
    return chosen


def frozen_samples(cases: Sequence[PlannedCase], limits: Mapping[str, int]) -> list[Sample]:
    """Take the pieces of the covering cases, and of further short ones while there is room."""
    chosen, capacity = covering(cases), Size.capacity(limits)
    for case in cases:
        tokens = [len(each.frozen.token_ids) for each in (case, *chosen)]
        if case not in chosen and tokens[0] <= SHORT_TOKENS and sum(tokens) <= _EMULATED_TOKENS:
            chosen.append(case)
    return [Sample(case.name, piece, case) for case in chosen for piece in split(case.trees, capacity)]


class Probes:
    """Makes samples of any shape from a real one's tokens and readout, in a seeded random order."""

    def __init__(self, source: Sample) -> None:
        piece = source.piece
        self._known = np.concatenate([piece.tree.prefix, *(block.ids for block in piece.blocks)])
        self._readout, self._typed = piece.blocks[0].block.readout, piece.tree.token_types is not None
        self._random = np.random.default_rng(0)

    def tree(self, prefix: int, blocks: Sequence[int] = (0,), *, reads_all: bool = False) -> Sample:
        ids = [self._random.choice(self._known, length) for length in (prefix, *blocks)]
        return self._sample(ids[0], ids[1:], reads_all)

    def long(self, trees: Sequence[Lengths], vocabulary: int) -> list[Sample]:
        """Make a sequence of the first of these shapes, and cut the others from it, to emulate only that.

        Its tokens come from all of the vocabulary, and change along it. Were they alike throughout, attention
        over any part of a long text would give much the same as over the whole.
        """
        ((length, _), *forks), random = trees, self._random
        words = random.permutation(np.linspace(0, vocabulary - 1, length // 8 + 32, dtype=np.int32))
        ids = words[np.arange(length) // 8 + random.integers(32, size=length)]
        samples = [self._sample(ids, [ids[:0]], reads_all=True)]
        for prefix, blocks in forks:
            places = [np.arange(prefix), *(prefix + np.arange(block) for block in blocks)]
            cut = self._sample(ids[:prefix], [ids[each] for each in places[1:]], reads_all=True)
            samples.append(replace(cut, cut_from=(samples[0].piece, np.concatenate(places))))
        return samples

    def image(self, real: GraphCall, tokens: int) -> Sample:
        """Make an image of this many tokens from those of a real one."""
        rows = self._random.integers(len(next(iter(real.inputs.values()))), size=tokens)
        call = replace(real, inputs={name: values[rows] for name, values in real.inputs.items()})
        tree = replace(self.tree(tokens).piece.tree, image=Image(np.arange(tokens, dtype=np.int32), call))
        return Sample(f"an image of {tokens:,} tokens", split([tree], _UNLIMITED)[0])

    def _sample(self, prefix: Ints, blocks: Sequence[Ints], reads_all: bool) -> Sample:
        name = f"a probe of {' + '.join(f'{len(ids):,}' for ids in (prefix, *blocks) if len(ids))} tokens"
        own = tuple(
            Block(str(number), ids, _MovedReadout(self._readout, len(prefix) + len(ids), reads_all))
            for number, ids in enumerate(blocks, 1)
        )
        types = (2 * np.arange(len(prefix), dtype=np.int32) // len(prefix)) if self._typed else None
        return Sample(name, split([Tree(prefix, own, token_types=types)], _UNLIMITED)[0])


def passes_for(manifest: Manifest, cases: Sequence[PlannedCase], mode: Mode) -> list[list[ProbePass]]:
    """Make the passes, in groups. The samples of a group are alike, and their limits are derived together."""
    assert manifest.build is not None
    profiles = [profile.limits for profile in manifest.build.profiles]
    frozen = frozen_samples(cases, profiles[-1])
    probes, required = Probes(frozen[0]), required_sizes(manifest, "standard")
    backbone, full = required[BACKBONE], full_length(manifest)

    def filled(samples: Sequence[Sample], tokens: int, chunks: int | None = None) -> ProbePass:
        limits = next(each for each in profiles if tokens <= each["tokens"])
        return _filled(
            samples, replace(Size.capacity(limits), tokens=tokens, chunks=chunks or limits["chunks"])
        )

    if mode == "fast":
        samples = [*frozen, *(probes.tree(min(tokens, full)) for tokens in _FAST_TOKENS)]
        starts = {1, 385, *(limits["tokens"] + 1 for limits in profiles)}
        tops = [bucket[-1] for bucket in backbone["tokens"] if bucket.start in starts]
    else:
        samples = [*frozen, *(probes.tree(*lengths) for lengths in short_trees(manifest))]
        tops = sorted({bucket[-1] for bucket in backbone["tokens"]})
    # Short texts that are read whole make up any number of tokens, reads or chunks.
    sizes = [size for size in (512, 512, 64, 64, 8, 8, 1, 1) if size <= full]
    whole = [probes.tree(size, reads_all=True) for size in (sizes[2:] if mode == "fast" else sizes)]
    usual = [ProbePass([sample]) for sample in (*samples, *whole)]
    for turn, tokens in enumerate(tops):
        first = turn % len(samples)
        usual.append(filled([*samples[first:], *samples[:first], *whole[-4:]], tokens))
    if mode == "fast":
        return [usual]

    usual += [filled(whole, reads) for reads in sorted({bucket[-1] for bucket in backbone["reads"]})]
    tiny = [probes.tree(1, (1, 2)), probes.tree(2, (1, 1))] if manifest.backbone.causal else []
    usual += [ProbePass([sample]) for sample in tiny]
    usual += [filled([*tiny, *whole[-2:]], limits["tokens"], limits["chunks"]) for limits in profiles]
    calls = {call.graph: call for call in _encoder_calls([sample.piece.tree for sample in frozen])}
    images = [
        probes.image(call, tokens)
        for graph, call in calls.items()
        for tokens in sorted({bucket[-1] for bucket in required[graph]["image_tokens"]})
    ]
    long = probes.long(long_trees(manifest), manifest.backbone.vocab_size)
    return [usual, *([ProbePass([sample]) for sample in group] for group in (images, long) if group)]


def _filled(samples: Sequence[Sample], capacity: Size) -> ProbePass:
    """Take the samples in turn, and leave out those that do not fit, until none does."""
    chosen: list[Sample] = []
    size, refused = Size(), 0
    for sample in cycle(samples):
        if (size + sample.piece.size).within(capacity):
            chosen.append(sample)
            size, refused = size + sample.piece.size, 0
        elif (refused := refused + 1) == len(samples):
            break
    return ProbePass(chosen)


def _encoder_calls(trees: Sequence[Tree]) -> Iterator[GraphCall]:
    features = (tree.image.features for tree in trees if tree.image)
    return (call for call in features if isinstance(call, GraphCall))
