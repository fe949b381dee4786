"""Shows a model a text in one canonical form, and puts placeholders for what it finds into the original.

In that form accents are composed, invisible characters are gone, and escapes are decoded.
"""

import json
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Literal
from urllib.parse import unquote

import numpy as np

from s1rt.runtime.api.types import Span
from s1rt.scoring.arrays import Ints
from s1rt.scoring.values import Found, marks, whole_values

_DEEPEST = 8
"""JSON in a string of JSON is read as JSON too, to this depth."""
_MOST_FAILURES = 1000
"""Of tries to read JSON in one text. Each takes time in proportion to the text before it."""
_DECODER = json.JSONDecoder(parse_int=len)  # it only has to find the end, and `int` refuses long numbers
_JSON_START = re.compile(r"""[{\[](?=\s*["{\[])|\A\s*\[|\A\s*"(?=(?:[^"\\]|\\.)*+"\s*\Z)""")
_JSON_VALUE = re.compile(r'"((?:[^"\\]|\\.)*+)"|(-?\d[\d.eE+-]*)')
_FIELD_NAME = re.compile(r'(?<=")[a-z_][A-Za-z0-9_]*+(?=\\*+"\s*+:)')
_ESCAPE = re.compile(r"(?i)\\ud[89ab]..\\ud[c-f]..|\\u....|\\.")
_SPELT = (
    r"(?<!\\)\\++(?:u[dD][89abAB]{0}{{2}}\\++u[dD][c-fC-F]{0}{{2}}|u{0}{{4}})"
    r"|%(?:2{0}|40|0[9aAdD]|[c-fC-F]{0}(?:%[89abAB]{0}){{1,3}})"
).format("[0-9a-fA-F]")
"""A character spelt by its number, as in JSON that was cut off, or in a URL."""
_LOOSE_ESCAPE = re.compile(rf"{_SPELT}|\\[nrt](?![a-z\xdf-\xff])")
"""Outside valid JSON, a backslash before a word may be a path's, and a value must keep its first letter."""
_ANY_ESCAPE = re.compile(rf'{_SPELT}|(?<!\\)\\++[nrt"/]')
_TAG = re.compile("[\U000e0020-\U000e007e]")
"""Unicode's tags are an invisible copy of ASCII, which language models can read."""
_CELL = re.compile(r"\S(?:[^\t-\r\x1c-\x1e\x85\u2028\u2029]*\S)?")
"""Text between line ends and tabs, without the spaces around it."""


@dataclass(frozen=True)
class Removal:
    """A value to take out of a text."""

    span: Span
    value: str
    """Its text, without JSON's escapes."""
    depth: int
    """How many JSON strings its placeholder will lie in."""
    is_number: bool
    """A number of JSON, whose placeholder is a string of its own."""
    canonical: str
    """Its text as the model read it."""
    is_field_name: bool
    """A key of JSON that is spelt as programs name their fields, such as `to` or `orderId`."""

    def written(self, placeholder: str) -> str:
        """Spell a placeholder so that JSON stays JSON."""
        quote = escaped('"', self.depth - 1) if self.is_number else ""
        return quote + escaped(placeholder, self.depth) + quote


@dataclass(frozen=True, eq=False)
class _Piece:
    text: str
    origins: Ints
    """[characters, 2]: the range of the original that each one stands for."""
    depth: int = 0
    """How many JSON strings it lies in."""
    kind: Literal["text", "number", "syntax"] = "text"

    @classmethod
    def of(cls, text: str) -> "_Piece":
        return cls(text, np.arange(len(text), dtype=np.int32)[:, None] + np.array([0, 1], np.int32))

    @property
    def is_prose(self) -> bool:
        return self.kind == "text" and len(self.text.split(maxsplit=1)) > 1

    def __getitem__(self, part: slice) -> "_Piece":
        return replace(self, text=self.text[part], origins=self.origins[part])

    def rewritten(self, pattern: re.Pattern[str], rewrite: Callable[[str], str]) -> "_Piece":
        texts, origins, end = list[str](), list[Ints](), 0
        for found in pattern.finditer(self.text):
            if (new := rewrite(found[0])) != found[0] or len(new) > 1:
                whole = [[self.origins[found.start(), 0], self.origins[found.end() - 1, 1]]]
                texts += self.text[end : found.start()], new
                origins += self.origins[end : found.start()], np.repeat(whole, len(new), axis=0)
                end = found.end()
        text = "".join([*texts, self.text[end:]])
        return replace(self, text=text, origins=np.concatenate([*origins, self.origins[end:]]))


class CanonicalText:
    """`text` holds the prose, and then what is left of any JSON: its keys, numbers and single words.

    A model reads those two `parts` apart. JSON's punctuation would confuse it in prose, whereas a single
    word needs its key.
    """

    def __init__(self, original: str) -> None:
        whole = _Piece.of(original)
        pieces, gap = list(_pieces(whole)), _Piece("\n\n", whole.origins[:0], kind="syntax")
        prose = [each for piece in pieces if piece.is_prose for each in (piece, gap)]
        self.original, self._pieces = original, prose + [piece for piece in pieces if not piece.is_prose]
        self._starts = [0, *accumulate(len(piece.text) for piece in self._pieces)]
        self.text, rest = "".join(piece.text for piece in self._pieces), self._starts[len(prose)]
        self.parts = [(0, max(0, rest - len(gap.text))), (rest, len(self.text))]

    def removals(self, found: Iterable[Found[str]]) -> list[Removal]:
        """List the values that these spans of `text` touch. Line ends, tabs and JSON's syntax are in none."""
        cells = [(cell, value) for value in whole_values(self.text, found) for cell in self._cells(value)]
        removals, done = [], 0
        for cell, (_, _, label, probability) in sorted(cells, key=lambda pair: pair[0].origins[0, 0]):
            start, end = max(done, int(cell.origins[0, 0])), int(cell.origins[-1, 1])
            if start < end:  # or else an earlier span has taken this number
                value = text = self.original[start:end]
                for _ in range(cell.depth):
                    value = _ESCAPE.sub(lambda escape: _decoded(escape[0]), value)
                span, is_number = (
                    Span(label=label, start=start, end=end, text=text, probability=probability),
                    cell.kind == "number",
                )
                key = _FIELD_NAME.match(self.original, start) if cell.depth else None
                is_field_name = key is not None and key.end() == end
                removals.append(
                    Removal(span, value, cell.depth + is_number, is_number, cell.text, is_field_name)
                )
                done = end
        return removals

    def replaced(self, removals: Iterable[Removal], placeholder: Callable[[Removal], str]) -> str:
        texts, done = list[str](), 0
        for removal in removals:
            texts += self.original[done : removal.span["start"]], removal.written(placeholder(removal))
            done = removal.span["end"]
        return "".join([*texts, self.original[done:]])

    def depths(self) -> Ints:
        """Say how many JSON strings each character of the original lies in."""
        depths = np.zeros(len(self.original), np.int32)
        for piece in (piece for piece in self._pieces if len(piece.origins)):
            depths[piece.origins[0, 0] : piece.origins[-1, 1]] = piece.depth
        return depths

    def _cells(self, value: Found[str]) -> Iterator[_Piece]:
        start, end = value.start, value.end
        inside = self.text[start:end]
        start -= self.text[start - 1 : start] == "(" and inside.count(")") > inside.count("(")  # an area code
        for index in range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, end - 1)):
            piece, origin = self._pieces[index], self._starts[index]
            if piece.kind == "number":
                yield piece
            elif piece.kind == "text":
                cells = _CELL.finditer(piece.text, start - origin, end - origin)
                yield from (piece[slice(*cell.span())] for cell in cells)


def legible(text: str) -> tuple[str, Ints]:
    """Spell out what a language model would read in a text, and give each character's range in it."""
    piece = _Piece.of(text).rewritten(_ANY_ESCAPE, _spelt_out)
    piece = piece.rewritten(_TAG, lambda tag: chr(ord(tag) & 0x7F)).rewritten(_clusters(), _composed)
    return piece.text, piece.origins


def _canonical(piece: _Piece) -> _Piece:
    return piece.rewritten(_LOOSE_ESCAPE, _spelt_out).rewritten(_clusters(), _composed)


def _pieces(whole: _Piece) -> Iterator[_Piece]:
    """Cut a text at the strings and numbers of the JSON in it, and put each piece in the canonical form."""
    done = 0
    for start, end in _json_ranges(whole.text) if whole.depth < _DEEPEST else ():
        yield _canonical(whole[done:start])
        done = start
        for value in _JSON_VALUE.finditer(whole.text, start, end):
            first, last = value.span(value.lastindex or 0)
            yield replace(whole[done:first], kind="syntax")
            if value[2]:
                yield replace(whole[first:last], kind="number")
            else:
                yield from _pieces(
                    replace(whole[first:last], depth=whole.depth + 1).rewritten(_ESCAPE, _decoded)
                )
            done = last
        yield replace(whole[done:end], kind="syntax")
        done = end
    yield _canonical(whole[done:])


def _json_ranges(text: str) -> Iterator[tuple[int, int]]:
    """Find the JSON that a text is, or holds, as a line of a log does."""
    end = failures = 0
    while failures < _MOST_FAILURES and (found := _JSON_START.search(text, end)):
        try:
            _, end = _DECODER.raw_decode(text, found.end() - 1)
        except json.JSONDecodeError as error:
            end, failures = max(error.pos, found.end()), failures + 1
        except RecursionError:
            return
        else:
            yield found.end() - 1, end


@cache
def _clusters() -> re.Pattern[str]:
    # The limit is Unicode's own. Ordering a longer run of accents would take quadratic time.
    return re.compile(rf"\S?{marks()}{{1,30}}|[^\0-\x7f]")


def _composed(cluster: str) -> str:
    return unicodedata.normalize("NFC", "".join(c for c in cluster if unicodedata.category(c) != "Cf"))


def _decoded(escape: str) -> str:
    character: str = json.loads(f'"{escape}"')
    return character.encode(errors="replace").decode()  # JSON allows half of a surrogate pair


def _spelt_out(escape: str) -> str:
    return unquote(escape) if escape[0] == "%" else _decoded(re.sub(r"\\+", r"\\", escape))


def escaped(text: str, depth: int) -> str:
    """Spell a text for a place inside so many JSON strings."""
    return escaped(json.dumps(text, ensure_ascii=False)[1:-1], depth - 1) if depth else text
