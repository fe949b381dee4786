"""Turns the spans decoded over a whole part into those that a System One response reports."""

import unicodedata
from bisect import bisect_left, bisect_right

import numpy as np

from s1rt.runtime.families.vela.answers import SpanScorer, Words
from s1rt.scoring.arrays import Array, Doubles, Ints
from s1rt.scoring.values import trimmed, whole_words
from s1rt.scoring.vela.spans import ScoredSpan, clip_spans


def ranges_of(scorer: SpanScorer) -> dict[str, tuple[int, int]]:
    """Return the ranges of the part that the question reports on, by field. A whole part has no name."""
    fields = scorer.question.reading.fields
    return {name: (field.start, field.end) for name, field in fields.items()} or {
        "": (0, len(scorer.words.text))
    }


def reported_spans(
    scorer: SpanScorer, spans: list[ScoredSpan], probabilities: Doubles, threshold: float
) -> list[ScoredSpan]:
    """Cut the decoded spans to the question's fields. Offsets still count in the part."""
    words, reading = scorer.words, scorer.question.reading
    if reading.fields:
        starts, ends = [span.start for span in spans], [span.end for span in spans]
        spans = [
            clipped
            for start, end in ranges_of(scorer).values()
            for clipped in clip_spans(
                words.text, spans[bisect_right(ends, start) : bisect_left(starts, end)], start, end
            )
        ]
    if not reading.whole_words:
        return spans
    best = probabilities.astype(np.float32).max(axis=1, initial=0)
    marked = reported_words(scorer) & ((best > np.float32(threshold)) | (threshold == 0))
    spans = [
        _with_marks(words, span) for span in sorted(spans + _missed(words, marked, probabilities, spans))
    ]
    spans = whole_words(words.text, spans) if reading.whole_addresses and spans else spans
    if not reading.whole_brackets:
        return spans
    return [ScoredSpan(*trimmed(words.text, span.start, span.end), *span[2:]) for span in spans]


def reported_words(scorer: SpanScorer) -> Array:
    """Tell for each word whether it lies wholly in one of the question's fields."""
    return _inside(scorer.words.ranges, list(ranges_of(scorer).values()))


def _inside(words: Ints, ranges: list[tuple[int, int]]) -> Array:
    """Tell for each word whether one of the ranges, which are in order and apart, holds it."""
    starts, ends = np.array([(-1, -1), *ranges]).T
    inside: Array = words[:, 1] <= ends[starts.searchsorted(words[:, 0], side="right") - 1]
    return inside


def _missed(words: Words, marked: Array, probabilities: Doubles, spans: list[ScoredSpan]) -> list[ScoredSpan]:
    """Make spans of the marked words that decoding dropped, as it ends a link's span at any CJK text."""
    first_characters = words.ranges[:, :1] + np.array([0, 1], np.int32)
    covered = _inside(first_characters, [(span.start, span.end) for span in spans])
    runs: list[tuple[int, list[int]]] = []
    for index in np.flatnonzero(marked & ~covered).tolist():
        if _is_punctuation(words.text[slice(*words.ranges[index])]):
            continue
        label = int(probabilities[index].argmax())
        if runs and runs[-1][0] == label and runs[-1][1][-1] == index - 1:
            runs[-1][1].append(index)
        else:
            runs.append((label, [index]))
    return [
        ScoredSpan(
            int(words.ranges[run[0], 0]),
            int(words.ranges[run[-1], 1]),
            label,
            float(probabilities[run, label].mean()),
        )
        for label, run in runs
    ]


def _is_punctuation(word: str) -> bool:
    return len(word) == 1 and word != "_" and (word in "<>" or unicodedata.category(word)[0] in "PZ")


def _with_marks(words: Words, span: ScoredSpan) -> ScoredSpan:
    """Extend a span over the accents and Hangul letters that the tokenizer merged into its last letter."""
    text, end = words.text, span.end
    if end == len(text) or not _combines(text[end]):
        return span
    following = bisect_left(words.ranges[:, 0], end)
    stop = int(words.ranges[following, 0]) if following < len(words) else len(text)
    while end < stop and _combines(text[end]):
        end += 1
    return span._replace(end=end)


def _combines(character: str) -> bool:
    return unicodedata.category(character)[0] == "M" or "\u1161" <= character <= "\u11c2"
