"""Cuts a text into the pieces that show where some spans lie."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from s1rt.runtime.plan import MarkedSpan

CONTEXT = 80
"""The code points that are kept on either side of a span's start and of its end."""


@dataclass(frozen=True)
class Fragment:
    """A run of text that no span starts or ends inside."""

    head: str
    omitted: int
    """How many code points are left out between `head` and `tail`."""
    tail: str
    depth: int
    """How many spans cover it."""
    ending: tuple[MarkedSpan, ...]
    """The spans that end with it."""


def excerpt(text: str, spans: Sequence[MarkedSpan]) -> Iterator[Fragment]:
    starting = Counter(span.start for span in spans)
    ending: dict[int, list[MarkedSpan]] = defaultdict(list)
    for span in spans:
        ending[span.end].append(span)

    edges = {*starting, *ending}
    start = depth = 0
    for end in sorted({*edges, len(text)}):
        run = text[start:end]
        head = CONTEXT if start in edges else 0
        tail = CONTEXT if end in edges else 0
        if (omitted := len(run) - head - tail) > CONTEXT:
            yield Fragment(run[:head], omitted, run[head + omitted :], depth, tuple(ending[end]))
        else:
            yield Fragment(run, 0, "", depth, tuple(ending[end]))
        depth += starting[end] - len(ending[end])
        start = end
