"""Cuts a text into the pieces that show where spans were lost and gained."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from s1rt.engines.verification.results import Change

Side = Literal["lost", "gained"]

CONTEXT = 80
"""The code points that are kept on either side of a span's start and of its end."""


@dataclass(frozen=True)
class Label:
    side: Side
    name: str
    start: int
    end: int


@dataclass(frozen=True)
class Piece:
    """A run of text that no span starts or ends inside."""

    head: str
    omitted: int
    """How many code points are left out between `head` and `tail`."""
    tail: str
    sides: tuple[Side, ...]
    """Which kinds of span cover it."""
    labels: tuple[Label, ...]
    """Of the spans that end with it."""


def excerpt(change: Change) -> Iterator[Piece]:
    labels = [Label("lost", span.label, span.start, span.end) for span in change.lost]
    labels += [Label("gained", span.label, span.start, span.end) for span in change.gained]
    starting: dict[int, list[Label]] = defaultdict(list)
    ending: dict[int, list[Label]] = defaultdict(list)
    for label in labels:
        starting[label.start].append(label)
        ending[label.end].append(label)

    depths: dict[Side, int] = {"lost": 0, "gained": 0}
    edges = {*starting, *ending}
    start = 0
    for end in sorted({*edges, len(change.text)}):
        text = change.text[start:end]
        head = CONTEXT if start in edges else 0
        tail = CONTEXT if end in edges else 0
        sides = tuple(side for side, depth in depths.items() if depth)
        if (omitted := len(text) - head - tail) > CONTEXT:
            yield Piece(text[:head], omitted, text[head + omitted :], sides, tuple(ending[end]))
        else:
            yield Piece(text, 0, "", sides, tuple(ending[end]))
        for label in starting[end]:
            depths[label.side] += 1
        for label in ending[end]:
            depths[label.side] -= 1
        start = end
