"""Tokenises texts of any length in small slices, and reads no further than the caller needs.

A tokenizer takes hundreds of bytes per token, and one call cannot be stopped. So a text is cut where a token
always starts, which leaves its ids as they are.
"""

import re
import string
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tokenizers import Encoding, Tokenizer

from s1rt.scoring.arrays import Ints

COUNTED_CHARACTERS = 2**18
"""A longer text that is cut anyway has its tokens estimated, not counted."""
MAX_UNBROKEN_BYTES = 2**18
"""The longest slice, for text with no place where a token surely starts."""

_SLICE_CHARACTERS = 2**13
_ALPHANUMERIC = (string.ascii_letters + string.digits).encode()
_BREAK = re.compile(
    r"(?<=\w)(?= )"
    r'|(?<=[0-9A-Za-z\u3041-\u3096\u4e00-\u9fa5])(?=[0-9\n\r\t,.;:"/\u3001\u3002\uff0c])'
)
_PROBE = "".join(
    f"{end}{start}" for end in ("ab", "12", "\u4e00") for start in '1\n\r\t,.;:"/ \u3001\u3002\uff0c'
)


class UnbrokenTextError(Exception):
    """A text runs on for too long to be tokenised exactly in bounded memory."""


@dataclass(frozen=True, eq=False)
class Tokens:
    ids: Ints
    """The text's first tokens, or all of them."""
    count: int
    """The tokens of the whole text. It is an estimate if `ids` stop short of it."""


@dataclass(frozen=True)
class _Slice:
    text: str
    end: int
    exact: bool
    """Whether a token surely starts at `end`."""


class TextEncoder:
    """Turns text into ids, without holding the GIL. It adds no special tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._knows_breaks = _starts_tokens_at_breaks(tokenizer)

    def encode(self, text: str) -> Ints:
        """Return all the ids of a text. They can differ from one call's only where it is unbroken."""
        return np.concatenate([self._ids(piece.text) for piece in self._slices(text)])

    def encode_start(self, text: str, needed: int) -> Tokens:
        """Return more than `needed` of a text's first ids, or all of them, and how many it has."""
        if len(text) <= COUNTED_CHARACTERS:
            ids = self.encode(text)
            return Tokens(ids, len(ids))
        pieces, count = [], 0
        for piece in self._slices(text):
            pieces.append(self._ids(piece.text))
            if (count := count + len(pieces[-1])) > needed:
                break
        return Tokens(np.concatenate(pieces), count * len(text) // piece.end)

    def encode_within(self, text: str, limit: int) -> Ints | None:
        """Return a text's exact ids, or None if it has more than `limit`."""
        pieces, count, exact = [], 0, True
        if self._surely_exceeds(text, limit):
            return None
        for piece in self._slices(text):
            pieces.append(self._ids(piece.text))
            exact &= piece.exact
            if (count := count + len(pieces[-1])) > limit:
                return None
        ids = np.concatenate(pieces) if exact else self._ids(text)  # the limit bounds its length
        return ids if len(ids) <= limit else None

    def encode_with_ranges(self, text: str, limit: int) -> tuple[Ints, Ints] | None:
        """Return a text's exact ids and their [tokens, 2] ranges in it, or None if it has over `limit`."""
        ids, ranges, count = [], [], 0
        if self._surely_exceeds(text, limit):
            return None
        for piece in self._slices(text):
            if not piece.exact:
                if count + len(self._ids(piece.text)) > limit:
                    return None
                raise UnbrokenTextError
            encoding: Encoding = self._tokenizer.encode_batch([piece.text], add_special_tokens=False)[0]
            if (count := count + len(encoding)) > limit:
                return None
            ids.append(np.array(encoding.ids, np.int32))
            ranges.append(np.array(encoding.offsets, np.int32).reshape(-1, 2) + (piece.end - len(piece.text)))
        return np.concatenate(ids), np.concatenate(ranges)

    def _ids(self, text: str) -> Ints:
        # The batch calls release the GIL, and the fast one skips the offsets.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.int32)

    def _surely_exceeds(self, text: str, limit: int) -> bool:
        """Tell, without tokenising, whether more than `limit` words end in a letter or digit and a space."""
        if len(text) <= 2 * limit or not self._knows_breaks:
            return False
        data = np.frombuffer(text.encode(), np.uint8)
        before = data[:-1][data[1:] == ord(" ")].tobytes()
        ends = len(before) - len(before.translate(None, _ALPHANUMERIC))
        return ends > limit

    def _slices(self, text: str) -> Iterator[_Slice]:
        start = 0
        while len(text) - start > _SLICE_CHARACTERS:
            target = start + _SLICE_CHARACTERS
            end = self._break(text, target, target + _SLICE_CHARACTERS)
            exact = True
            if end is None:
                most = text[start : start + MAX_UNBROKEN_BYTES].encode()[:MAX_UNBROKEN_BYTES]
                furthest = start + len(most.decode(errors="ignore"))
                if furthest == len(text):
                    break
                end = self._break(text, target, furthest) or self._last_break(text, start + 1, target)
                end, exact = end or furthest, end is not None
            yield _Slice(text[start:end], end, exact)
            start = end
        yield _Slice(text[start:], len(text), exact=True)

    def _break(self, text: str, start: int, end: int) -> int | None:
        found = _BREAK.search(text, start, end) if self._knows_breaks else None
        return found.start() if found else None

    def _last_break(self, text: str, start: int, end: int) -> int | None:
        found = _BREAK.finditer(text, start, end) if self._knows_breaks else ()
        return max((each.start() for each in found), default=None)


def _starts_tokens_at_breaks(tokenizer: Tokenizer) -> bool:
    """Tell whether the tokenizer splits text at every break, as Qwen's do."""
    added = tokenizer.get_added_tokens_decoder().values()
    if tokenizer.pre_tokenizer is None or any(
        token.lstrip or token.single_word or _BREAK.search(token.content) for token in added
    ):
        return False

    def words(text: str) -> list[str]:
        return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]

    return [word for piece in _BREAK.split(_PROBE) for word in words(piece)] == words(_PROBE)
