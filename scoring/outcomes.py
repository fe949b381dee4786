"""What a model decided about one question, as plain data that is the same for every family."""

from dataclasses import dataclass

from s1rt.scoring.arrays import Doubles, Ints


@dataclass(frozen=True)
class MarkedSpan:
    """A span as decisions compare it: by place and label name, whatever its probability."""

    start: int
    end: int
    label: str


@dataclass(frozen=True, eq=False)
class Outcome:
    names: tuple[str, ...]
    """The options, or the labels of a span question."""
    probabilities: Doubles
    """[options], or [words, labels]."""
    picked: tuple[str, ...] = ()
    """The option that was chosen, or those of a set that were selected."""
    spans: tuple[MarkedSpan, ...] = ()
    words: Ints | None = None
    """[words, 2]: the range of the text that each row of `probabilities` is about."""


@dataclass(frozen=True)
class Expected:
    """The right answer to one question."""

    picked: tuple[str, ...] = ()
    spans: tuple[MarkedSpan, ...] = ()
