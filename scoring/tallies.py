"""Holds one answer to its label. The result adds up over rows, and every metric follows from the sums."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from s1rt.scoring.arrays import Array, Doubles, Ints
from s1rt.scoring.outcomes import Expected, MarkedSpan, Outcome

BINS = 10
"""Of equal width, for the calibration error and the reliability diagram."""
YES = "yes"
"""The option of a noul that precision and recall are about."""
INDEPENDENT = ("set", "span")
"""The kinds in which each probability is a yes or no of its own. Those of the others add up to 1."""

_SMALLEST = np.finfo(np.float64).eps  # as in scikit-learn, so that one certain mistake costs 36


class Counts(NamedTuple):
    """Of one label's options or spans."""

    expected: int
    answered: int
    hits: int
    overlaps: int
    """The hits, if a span need only overlap one of its label. Each span is matched once at most."""


@dataclass(frozen=True, eq=False)
class Tally:
    right: bool
    """Whether the whole answer is the expected one."""
    labels: dict[str, Counts]
    scored: int = 0
    """The number of terms in the next three: 1, or one for each independent probability."""
    log_loss: float = 0.0
    brier: float = 0.0
    level_error: float = 0.0
    bins: Doubles = field(default_factory=lambda: np.zeros((3, BINS)))
    """For each bin: the forecasts, the sum of their probabilities, and how many came true."""
    answered: bool = True


def tally(kind: str, expected: Expected, outcome: Outcome | None) -> Tally:
    """Tally an answer. With no `outcome` the row was refused: it is wrong, and misses every label."""
    if outcome is None:
        return Tally(False, _counts(kind, expected, (), ()), answered=False)
    right = set(outcome.picked) == set(expected.picked) and set(outcome.spans) == set(expected.spans)
    probabilities, truth = outcome.probabilities, truth_of(expected, outcome)
    squares = np.square(probabilities - truth)
    levels = np.arange(len(outcome.names))
    return Tally(
        right,
        _counts(kind, expected, outcome.picked, outcome.spans),
        scored=truth.size if kind in INDEPENDENT else 1,
        log_loss=float(log_losses(probabilities, truth, kind in INDEPENDENT).sum()),
        brier=float(squares[-1] if kind == "noul" else squares.sum()),
        level_error=float(abs((probabilities - truth) @ levels)) if kind == "score" else 0.0,
        bins=_binned(*forecasts(kind, probabilities, truth)),
    )


def truth_of(expected: Expected, outcome: Outcome) -> Array:
    """Mark which of an outcome's probabilities should be 1."""
    if outcome.words is None:
        return np.array([name in expected.picked for name in outcome.names])
    return marked_words(expected.spans, outcome.words, outcome.names)


def marked_words(spans: Iterable[MarkedSpan], words: Ints, names: Sequence[str]) -> Array:
    """Mark, as [words, labels], the words that each label's spans touch."""
    marks = np.zeros((len(words), len(names)), np.bool_)
    for span in spans:
        if span.label in names:
            first, last = words[:, 1].searchsorted(span.start, "right"), words[:, 0].searchsorted(span.end)
            marks[first:last, names.index(span.label)] = True
    return marks


def log_losses(probabilities: Doubles, truth: Array, independent: bool) -> Doubles:
    """Compute each probability's part of the log loss."""
    likelihoods = np.where(truth, probabilities, 1 - probabilities if independent else 1.0)
    losses: Doubles = -np.log(likelihoods.clip(_SMALLEST))
    return losses


def forecasts(kind: str, probabilities: Doubles, truth: Array) -> tuple[Doubles, Array]:
    """Select the probabilities whose calibration is judged, and say which of them came true.

    They are a noul's yes, each option of a set, and otherwise the best option, or each word's best label.
    """
    if kind == "set":
        return probabilities, truth
    if kind == "noul":
        return probabilities[1:], truth[1:]
    best = probabilities.argmax(axis=-1, keepdims=True)
    return np.take_along_axis(probabilities, best, -1).ravel(), np.take_along_axis(truth, best, -1).ravel()


def _binned(probabilities: Doubles, truth: Array) -> Doubles:
    bins = np.minimum(probabilities * BINS, BINS - 1).astype(np.intp)
    return np.array([np.bincount(bins, weights, BINS) for weights in (None, probabilities, truth)], float)


def _counts(
    kind: str, expected: Expected, picked: Sequence[str], spans: Sequence[MarkedSpan]
) -> dict[str, Counts]:
    wanted = Counter([*expected.picked, *(span.label for span in expected.spans)])
    given = Counter([*picked, *(span.label for span in spans)])
    both = set(expected.picked).intersection(picked)
    hits = Counter([*both, *(span.label for span in set(expected.spans).intersection(spans))])
    overlaps = Counter([*both, *_overlapped(expected.spans, spans)])
    names = [YES] if kind == "noul" else list(wanted | given)
    return {name: Counts(wanted[name], given[name], hits[name], overlaps[name]) for name in names}


def _overlapped(expected: Iterable[MarkedSpan], answered: Iterable[MarkedSpan]) -> Iterable[str]:
    """Match as many spans as possible, one to one, and yield their labels. Answered spans are disjoint."""
    free: dict[str, list[MarkedSpan]] = {}
    for span in sorted(answered, key=_end):
        free.setdefault(span.label, []).append(span)
    for span in sorted(expected, key=_end):
        candidates = free.get(span.label, [])
        index = bisect_right(candidates, span.start, key=_end)
        if index < len(candidates) and candidates[index].start < span.end:
            yield candidates.pop(index).label


def _end(span: MarkedSpan) -> int:
    return span.end
