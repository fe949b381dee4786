"""What a model decided about one question, as plain data that is the same for every family."""

from dataclasses import dataclass

import numpy as np

from s1rt.scoring.arrays import Array, Doubles, Ints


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


@dataclass(frozen=True)
class Difference:
    changed: bool
    """Whether other options were picked, or other spans marked."""
    movement: float | None
    """The largest change in a probability. None if the two have no option or word in common."""
    lost: tuple[MarkedSpan, ...] = ()
    gained: tuple[MarkedSpan, ...] = ()


def difference(old: Outcome, new: Outcome) -> Difference:
    """Compare two outcomes. Options and labels are matched by name, and words by their place in the text."""
    before, after = set(old.spans), set(new.spans)
    return Difference(
        changed=before != after or set(old.picked) != set(new.picked),
        movement=_movement(old, new),
        lost=tuple(span for span in old.spans if span not in after),
        gained=tuple(span for span in new.spans if span not in before),
    )


def _movement(old: Outcome, new: Outcome) -> float | None:
    columns = {name: column for column, name in enumerate(new.names)}
    shared = [column for column, name in enumerate(old.names) if name in columns]
    before = old.probabilities[..., shared]
    after = new.probabilities[..., [columns[old.names[column]] for column in shared]]
    if old.words is not None and new.words is not None:
        _, old_rows, new_rows = np.intersect1d(_places(old.words), _places(new.words), return_indices=True)
        before, after = before[old_rows], after[new_rows]
    return float(np.abs(after - before).max()) if before.size else None


def _places(words: Ints) -> Array:
    """Pack each word's start and end into one number."""
    return words[:, 0].astype(np.int64) << 32 | words[:, 1]
