"""Loads a tokenizer, and tokenises texts of any length in small slices, no further than the caller needs.

A tokenizer takes hundreds of bytes per token, and one call cannot be stopped. So a text is cut where a token
always starts, which leaves its ids as they are.
"""

import re
import string
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, Encoding, Tokenizer

from s1rt.runtime.errors import BundleError, S1rtError
from s1rt.runtime.files.text import read_settings, read_text
from s1rt.scoring.arrays import Ints

TOKENIZER, TOKENIZER_SETTINGS = "tokenizer.json", "tokenizer_config.json"
CONTROL_TOKEN = re.compile(r"(<\|\w+\|>|</?(?:think|tool_call|tool_response)>)")


def read_tokenizer(path: Path, error: type[S1rtError]) -> Tokenizer:
    """Load a tokenizer that neither pads nor truncates, whatever its file says."""
    text = read_text(path, error)
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as cause:  # tokenizers raises nothing narrower
        raise error(f"{path} is not a valid tokenizer: {cause}. Download it again.") from cause
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


@dataclass(frozen=True)
class _AddedToken:
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


@dataclass(frozen=True)
class _Settings:
    added_tokens_decoder: dict[int, _AddedToken] = field(default_factory=dict)


def open_tokenizer(folder: Path, error: type[S1rtError] = BundleError) -> Tokenizer:
    """Load the tokenizer in a bundle's model folder, with any tokens that only its settings there add."""
    tokenizer, settings = read_tokenizer(folder / TOKENIZER, error), folder / TOKENIZER_SETTINGS
    added = read_settings(settings, _Settings, error).added_tokens_decoder if settings.exists() else {}
    for id, token in sorted(added.items()):
        tokenizer.add_tokens([AddedToken(**asdict(token))])
        if (given := tokenizer.token_to_id(token.content)) != id:
            raise error(
                f"{settings} gives {token.content} the id {id}, but {TOKENIZER} makes it {given}. "
                "Take both files from the same checkpoint."
            )
    return tokenizer


def disable_control_tokens(tokenizer: Tokenizer) -> None:
    """Make the spelling of special tokens ordinary text, and of Qwen's control tokens that are not marked so.

    Other added tokens stay, since a fine-tune may have been trained to find its own in users' text.
    """
    added = [token for token in tokenizer.get_added_tokens_decoder().values() if not token.special]
    tokenizer.add_special_tokens([token.content for token in added if CONTROL_TOKEN.fullmatch(token.content)])
    tokenizer.encode_special_tokens = True


def characters_of(tokenizer: Tokenizer, text: str, tokens: range) -> tuple[int, int]:
    """Find where some of a text's tokens start and end in it."""
    offsets = tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets[tokens.start : tokens.stop]
    return (offsets[0][0], offsets[-1][1]) if offsets else (0, len(text))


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


@dataclass(frozen=True)
class _Slice:
    text: str
    end: int
    exact: bool
    """Whether a token surely starts at `end`."""


class TextEncoder:
    """Turns text into ids, without holding the GIL. It adds no special tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._knows_breaks = _starts_tokens_at_breaks(tokenizer)

    def encode(self, text: str) -> Ints:
        """Return all the ids of a text. They can differ from one call's only where it is unbroken."""
        return np.concatenate([self._ids(piece.text) for piece in self._slices(text)])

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
            encoding: Encoding = self.tokenizer.encode_batch([piece.text], add_special_tokens=False)[0]
            if (count := count + len(encoding)) > limit:
                return None
            ids.append(np.array(encoding.ids, np.int32))
            ranges.append(np.array(encoding.offsets, np.int32).reshape(-1, 2) + (piece.end - len(piece.text)))
        return np.concatenate(ids), np.concatenate(ranges)

    def _ids(self, text: str) -> Ints:
        # The batch calls release the GIL, and the fast one skips the offsets.
        (encoding,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)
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
