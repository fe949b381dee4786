"""Cuts a long span target into overlapping windows, and merges the logits that they give."""

from bisect import bisect_left
from collections.abc import Iterable

import numpy as np

from s1rt.scoring.arrays import Doubles, Floats, Ints

WINDOW_ABOVE = 2048
"""Targets of more tokens than this are read in windows."""
WINDOW = 1800
STRIDE = 1536
UNSCORED = -30.0
"""The logit of a word that truncation left in no window."""


def plan_windows(first_tokens: Ints, tokens: int) -> list[tuple[int, int]]:
    """Choose token ranges that start and end between words where they can. `first_tokens` is sorted."""
    starts: list[int] = first_tokens.tolist()
    if not starts:
        return [(0, tokens)]
    windows = []
    start = starts[0]
    while start + WINDOW < tokens:
        last = starts[bisect_left(starts, start + WINDOW) - 1]
        end = last if last > start else start + WINDOW
        windows.append((start, end))
        following = bisect_left(starts, start + STRIDE)
        start = min(starts[following], end) if following < len(starts) else end
    return [*windows, (start, tokens)]


def merge_windows(windows: Iterable[tuple[slice, Floats]], words: int, labels: int) -> Doubles:
    """Average the logits of the windows, each of which scored a slice of the words, into [words, labels]."""
    total = np.zeros((words, labels))
    counts = np.zeros(words)
    for scored, logits in windows:
        total[scored] += logits
        counts[scored] += 1
    total /= np.maximum(counts, 1)[:, None]
    total[counts == 0] = UNSCORED
    return total
