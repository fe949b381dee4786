"""Splits text into the words that the span heads score and the units that vote, in linear time."""

import re
from itertools import chain

import numpy as np

from s1rt.scoring.arrays import Ints

CJK = r"\u2e80-\u30ff\u3100-\u31ff\u3400-\u4dbf\u4e00-\ufaff\ufe30-\ufe4f\uff00-\uffef"
"""The models' own class. All of U+4E00 to U+FAFF is in it, the private use area included."""

SCHEME = r"(?i:https?://|www\.)"

# The models were trained on words split without regard to case, which widens these two classes.
_WORD_CJK = (
    CJK + r"\u025c\u0261\u0265\u0266\u026a\u026c\u0282\u0287\u029d\u029e\u13a0-\u13ef\u1c88\u1d79\u1d8e"
)
_LETTER = r"A-Za-z\u0130\u0131\u017f\u212a"


def _link(scheme: str, stops: str, trailing: str) -> str:
    """Build a link's pattern: a scheme, then characters up to the last that is not trailing punctuation."""
    return rf"{scheme}[^\s{stops}](?:[^\s{stops}]*[^\s{stops}{trailing}])?"


_WORD_LINK = re.compile(_link(SCHEME, _WORD_CJK, r""".,;:!?)\]}>"'\u201d\u2019\u00bb"""))
_WORD = re.compile(
    rf"({_WORD_LINK.pattern}"
    rf"|[^\W{_WORD_CJK}]++(?:-[^\W{_WORD_CJK}]++)*+"
    rf"|@[{_LETTER}0-9_]++"
    r"|[\S\u3000])"
)
_UNIT_LINK = _link(r"(?:https?://|www\.)", CJK + r"""\])}>"'\u201c\u201d""", ".,;:!?")
_UNIT = re.compile(rf"({_UNIT_LINK}|(?:[^\W{CJK}]++|[@.+-]++)++|\S)")

# As a branch of _WORD this would scan a run like `a.a.a.` once per word. Alone, it scans each run once.
_MAILBOX = rf"[{_LETTER}0-9._%+-]"
_ADDRESS = re.compile(rf"(?<!{_MAILBOX}){_MAILBOX}++(?=(@[{_LETTER}0-9.-]+\.[{_LETTER}]{{2,}}))")


def split_words(text: str) -> Ints:
    """Split text into words, as [words, 2] ranges in code points."""
    if "@" not in text:
        return _ranges(_WORD, text)
    words: list[tuple[int, int]] = []
    position = 0
    for address in _ADDRESS.finditer(text):
        mailbox, at = address.span()
        if position >= at:
            continue
        for word in _WORD.finditer(text, position):
            start, position = word.span()
            # The first word that starts inside the mailbox becomes the address, unless it is a link.
            if start >= mailbox and not _WORD_LINK.match(text, start):
                position = address.end(1)
            words.append((start, position))
            if position >= at:
                break
    words.extend(word.span() for word in _WORD.finditer(text, position))
    return as_ranges(words)


def split_units(text: str) -> Ints:
    """Split text into [units, 2] ranges, such as an IP address, whose words should agree on one label."""
    return _ranges(_UNIT, text)


def units_of(text: str, words: Ints) -> Ints:
    """Number each word by its unit, so that only the words of one unit share a number."""
    # A word inside a unit follows an odd number of edges. Only U+3000 lies in none, and stands alone.
    edges = np.searchsorted(split_units(text).ravel(), words[:, 0], side="right")
    return np.where(edges % 2, edges, -1 - np.arange(len(words))).astype(np.int32)


def align_words(words: Ints, token_ranges: Ints) -> tuple[Ints, Ints]:
    """Return the words that overlap a token, and the index of the first token of each."""
    starts, ends = token_ranges[:, 0], token_ranges[:, 1]
    reach = np.maximum.accumulate(np.where(ends > starts, ends, 0))
    first = np.searchsorted(reach, words[:, 0], side="right")
    kept = np.append(starts, np.iinfo(np.int32).max)[first] < words[:, 1]
    return words[kept], first[kept].astype(np.int32)


def as_ranges(pairs: list[tuple[int, int]]) -> Ints:
    return np.fromiter(chain.from_iterable(pairs), np.int32, 2 * len(pairs)).reshape(-1, 2)


def _ranges(pattern: re.Pattern[str], text: str) -> Ints:
    pieces = pattern.split(text)  # gap, match, gap, ..., gap: twice as fast as match objects
    lengths = np.fromiter(map(len, pieces), np.int32, len(pieces) - 1)
    return lengths.cumsum(dtype=np.int32).reshape(-1, 2)
