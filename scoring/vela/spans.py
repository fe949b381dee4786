"""Turns the probabilities of words into labelled spans of text."""

import re
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from s1rt.scoring.arrays import Array, Doubles, Floats, Ints
from s1rt.scoring.values import EDGES, Found
from s1rt.scoring.vela.words import CJK, SCHEME

_LINK_EDGES = EDGES + ".,;:!?"
_SCHEME = re.compile(SCHEME)
_CJK = re.compile(f"[{CJK}]")
_NO_LABEL = -1

ScoredSpan: TypeAlias = Found[int]
"""A decoded span. Its label is a column of the probabilities."""


def decode_spans(
    text: str, words: Ints, units: Ints, probabilities: Doubles, threshold: float
) -> list[ScoredSpan]:
    """Find the spans of `text`. `units` is `units_of(text, words)`; `probabilities` is [words, labels]."""
    # The models' thresholds were fitted on float32 values, ties between saturated labels included.
    rounded = probabilities.astype(np.float32)
    rows = np.arange(len(words))
    labels = rounded.argmax(axis=1)
    best = rounded[rows, labels]
    marked = best > np.float32(threshold)
    if not marked.any():
        return []
    labels[~marked] = _NO_LABEL
    _agree_within_units(labels, best, units)

    firsts, lasts = _runs(labels)
    means = np.add.reduceat(rounded[rows, labels], firsts) / (lasts - firsts + 1).astype(np.float32)
    kept = labels[firsts] != _NO_LABEL
    columns = words[firsts, 0], words[lasts, 1], labels[firsts], means
    return _trimmed(text, zip(*(column[kept].tolist() for column in columns), strict=True))


def clip_spans(text: str, spans: Iterable[ScoredSpan], start: int, end: int) -> list[ScoredSpan]:
    """Cut each span to `text[start:end]`, and trim it again. Offsets still count in `text`."""
    return _trimmed(text, ((max(s.start, start), min(s.end, end), s.label, s.probability) for s in spans))


def _agree_within_units(labels: Array, best: Floats, units: Ints) -> None:
    """Give a unit's words, from its first labelled one to its last, the label with the highest sum."""
    marked = np.flatnonzero(labels != _NO_LABEL)
    firsts, lasts = _runs(units[marked])
    several = lasts > firsts
    for first, last in zip(marked[firsts[several]].tolist(), marked[lasts[several]].tolist(), strict=True):
        unit = slice(first, last + 1)
        votes: dict[int, float] = {}
        for label, probability in zip(labels[unit].tolist(), best[unit].tolist(), strict=True):
            if label != _NO_LABEL:
                votes[label] = votes.get(label, 0.0) + probability
        labels[unit] = max(votes, key=votes.__getitem__)


def _runs(values: Array) -> tuple[Array, Array]:
    """Return the first and the last index of each run of equal values."""
    is_edge = np.ones(len(values) + 1, np.bool_)
    is_edge[1:-1] = values[1:] != values[:-1]
    edges = np.flatnonzero(is_edge)
    return edges[:-1], edges[1:] - 1


def _trimmed(text: str, spans: Iterable[tuple[int, int, int, float]]) -> list[ScoredSpan]:
    kept = []
    for start, end, label, probability in spans:
        piece = text[start:end].lstrip(EDGES)
        start = end - len(piece)
        piece = piece.rstrip(EDGES)
        if _SCHEME.match(text, start):
            piece = _CJK.split(piece, maxsplit=1)[0].rstrip(_LINK_EDGES)
        if piece:
            kept.append(Found(start, start + len(piece), label, probability))
    return kept
