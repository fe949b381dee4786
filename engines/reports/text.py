"""Numbers, users' text and excerpts around spans, as every format shows them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from s1rt.runtime.plan import MarkedSpan

_QUOTED_COMMAND = re.compile(r"(?<![^ ])`((?:s1rt |--)[A-Za-z0-9 -]*[A-Za-z0-9]|build|load)`(?!`)")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def split_commands(sentence: str) -> list[str]:
    """Prose and, at the odd indices, the commands and options of ours that it has in backticks."""
    return _QUOTED_COMMAND.split(sentence)


def printable(text: str) -> str:
    """Spell out the characters that XML forbids, that do not show, or that reorder their neighbours."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    return "{} min {} s".format(*divmod(round(seconds), 60))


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
