"""Widens spans to the whole words or values that they touch, so that no part of one is left."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cache
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

Label = TypeVar("Label")

_UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
"""Scripts that put no spaces between words, from Thai to Chinese. There, a character counts as a word."""
_JOINER = r"(?:['\u2018\u2019.@+%\u2010\u2011-]{1,2}|(?<=\d)[/:](?=\d))"

_OPENING, _CLOSING = "([{", ")]}"
EDGES = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "".join(map(chr, range(0x3008, 0x3012)))
EDGES += f"{_OPENING}{_CLOSING}<>\"'\u00ab\u00bb\u2018\u2019\u201c\u201d\u2039\u203a"
"""The spaces, brackets and quotes that a span does not start or end with."""


class Found(NamedTuple, Generic[Label]):
    start: int
    end: int
    label: Label
    probability: float


@cache
def marks() -> str:
    """Return a regex for what belongs to the letter before: an accent, an invisible character or a jamo."""
    characters = map(chr, chain(range(0x20000), range(0xE0000, 0xE1000)))
    found = "".join(each for each in characters if unicodedata.category(each) in ("Mn", "Mc", "Me", "Cf"))
    return rf"(?:(?=[^\0-\x7f])[{found}\u1160-\u11ff])"  # so long a class is slow to search


@cache
def _values() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Compile the patterns of a word, and of words that are joined, as in a name, an address or a date."""
    word, letter = rf"(?:[^\W{_UNSPACED}]|{marks()})++", rf"(?=\w)[{_UNSPACED}]{marks()}*+"
    run = rf"(?:{letter})++"  # which is one word only in an address
    first = rf"(?:(?<![{_UNSPACED}])(?:{letter}){{1,64}}+(?=@)|{word})"
    joined = rf"{first}(?:{_JOINER}{word}|@{run}(?:\.{run})*+)*+"
    return re.compile(f"{word}|{letter}"), re.compile(f"{joined}|{letter}")


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Trim a span's `EDGES`, but take in a bracket whose partner is inside, as in "(202) 555-0147".

    Labels and answers both go through this, so that they can match. A span of nothing else stays as it is.
    """
    if not (inside := text[start:end].strip(EDGES)):
        return start, end
    start = text.index(inside, start)
    end = start + len(inside)
    for opening, closing in zip(_OPENING, _CLOSING, strict=True):
        if closing in inside.partition(opening)[0] and text[start - 1 : start] == opening:
            start -= 1
        if opening in inside.rpartition(closing)[2] and text[end : end + 1] == closing:
            end += 1
    return start, end


def whole_words(text: str, spans: Iterable[Found[Label]]) -> list[Found[Label]]:
    """Widen spans to whole words and e-mail addresses. The "s" of "Nora's" is another word."""
    word, value = _values()
    ranges = [
        each.span()
        for found in value.finditer(text)
        for each in ([found] if "@" in found[0] else word.finditer(text, *found.span()))
    ]
    return _widened(spans, ranges)


def is_whole(text: str, start: int, end: int) -> bool:
    """Tell whether a range cuts no word."""
    word = _values()[0]
    return not any(0 < at < len(text) and word.fullmatch(text, at - 1, at + 1) for at in (start, end))


def whole_values(text: str, spans: Iterable[Found[Label]]) -> list[Found[Label]]:
    """Widen spans over all the words that apostrophes, hyphens, dots and the like join to them."""
    return _widened(spans, [found.span() for found in _values()[1].finditer(text)])


def _widened(spans: Iterable[Found[Label]], ranges: list[tuple[int, int]]) -> list[Found[Label]]:
    """Widen spans to the ranges that they touch. Any that then overlap join, under the likeliest label."""
    starts, ends = [start for start, _ in ranges], [end for _, end in ranges]
    merged: list[Found[Label]] = []
    for span in sorted(spans, key=lambda span: span.start):
        start, end, surest = span.start, span.end, span
        if (first := bisect_right(ends, start)) <= (last := bisect_left(starts, end) - 1):
            start, end = min(start, starts[first]), max(end, ends[last])
        if merged and start < merged[-1].end:
            before = merged.pop()
            start, end = before.start, max(end, before.end)
            surest = max(before, span, key=lambda each: each.probability)
        merged.append(surest._replace(start=start, end=end))
    return merged
