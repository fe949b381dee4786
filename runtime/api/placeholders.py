"""Gives each value of a conversation a numbered placeholder, and puts the values back into a reply."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

from s1rt.runtime.api.redaction import CanonicalText, Removal, escaped
from s1rt.runtime.api.refusals import invalid
from s1rt.scoring.values import Found, is_whole

_TEMPLATE = re.compile(r'([^"\\\0-\x1f]+?)\{label\}((?!\d)[^"\\\0-\x1f]+)')
_WORD = re.compile(r"[A-Za-z0-9]+|[^\W_]")
_AFTER_ESCAPE = re.compile(r"(?<=\\[nrt])[A-Za-z0-9]+")


class NumberedPlaceholders:
    """Values are numbered as they first occur. A number that the texts already show is passed over."""

    def __init__(self, template: object, texts: Sequence[str]) -> None:
        if not (parts := _TEMPLATE.fullmatch(template) if isinstance(template, str) else None):
            message = 'a numbered placeholder must be {label} between other characters, as in "[{label}]"'
            raise invalid(("placeholder",), f"{message}, with no quote, backslash or line end")
        self.values: dict[str, str] = {}
        """By placeholder."""
        self._before, self._after = parts.groups()
        self._taken = {
            found
            for text in texts
            for found in re.findall(rf"(?=(._\d+){re.escape(self._after)})", text, re.DOTALL)
        }
        self._counts: Counter[str] = Counter()
        self._by_value: dict[str, list[str]] = {}
        self._spellings: dict[tuple[str, int], Removal] = {}
        """How a placeholder's value was written, at each depth of JSON where it was."""

    def __call__(self, removal: Removal) -> str:
        """Return the value's placeholder. If it is spelt in two ways at one depth, each way has its own."""
        own, spelling = (
            self._by_value.setdefault(removal.value, []),
            (removal.span["text"], removal.is_number),
        )
        for placeholder in own:
            earlier = self._spellings.setdefault((placeholder, removal.depth), removal)
            if (earlier.span["text"], earlier.is_number) == spelling:
                return placeholder
        own.append(placeholder := self._next(removal.span["label"]))
        self.values[placeholder], self._spellings[placeholder, removal.depth] = removal.value, removal
        return placeholder

    def restore(self, text: str) -> str:
        """Put the values back. Inside JSON they are escaped, and what was a number is one again."""
        if not (placeholders := [*self._found(text)]):
            return text
        depths, pieces, done = CanonicalText(text).depths(), list[str](), 0
        for found in placeholders:
            (start, end), depth = found.span(), int(depths[found.start()])
            value = escaped(self.values[found[0]], depth)
            if removal := self._spellings.get((found[0], depth)):
                written = removal.written(found[0])
                if text.startswith(written, first := start - written.index(found[0])) and first >= done:
                    start, end, value = first, first + len(written), removal.span["text"]
            pieces += text[done:start], value
            done = end
        return "".join([*pieces, text[done:]])

    def restore_start(self, text: str) -> tuple[str, str]:
        """Restore the part of a stream that has come. Return it, and an end that may begin a placeholder."""
        pieces, done = list[str](), 0
        for found in self._found(text):
            pieces += text[done : found.start()], self.values[found[0]]
            done = found.end()
        starts = range(max(done, len(text) - self._longest), len(text))
        held = next((start for start in starts if text[start:] in self._beginnings), len(text))
        return "".join([*pieces, text[done:held]]), text[held:]

    def _found(self, text: str) -> Iterator[re.Match[str]]:
        return (found for found in self._pattern.finditer(text) if found[0] in self.values)

    def _next(self, label: str) -> str:
        label = re.sub(r'["\\\0-\x1f]', "_", label)  # so that it needs no escapes
        self._counts[label] += 1
        while f"{label[-1:]}_{self._counts[label]}" in self._taken:
            self._counts[label] += 1
        return f"{self._before}{label}_{self._counts[label]}{self._after}"

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        labels = "|".join(map(re.escape, self._counts))
        return re.compile(rf"{re.escape(self._before)}(?:{labels})_\d+{re.escape(self._after)}")

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.values), default=0)

    @cached_property
    def _beginnings(self) -> set[str]:
        return {placeholder[:end] for placeholder in self.values for end in range(1, len(placeholder))}


def with_repeats(texts: Sequence[CanonicalText], found: Sequence[list[Found[str]]]) -> list[list[Found[str]]]:
    """Add every other place at which a value that was found stands as whole words, in any of the texts."""
    known: dict[str, Found[str]] = {}
    for text, spans in zip(texts, found, strict=True):
        values = (each for each in text.removals(spans) if not each.is_field_name)
        known |= {
            each.canonical: Found(0, 0, each.span["label"], each.span["probability"]) for each in values
        }
    shapes: dict[str, set[tuple[int, int]]] = {}  # by a value's first word: where that starts, and its length
    for value in known:
        if word := _WORD.search(value):
            shapes.setdefault(word[0], set()).add((word.start(), len(value)))

    def repeats(text: str, own: Iterable[Found[str]]) -> Iterator[Found[str]]:
        marked = bytearray(len(text))
        for span in own:
            marked[span.start : span.end] = b"\1" * (span.end - span.start)
        for word in chain(_WORD.finditer(text), _AFTER_ESCAPE.finditer(text)):
            for offset, length in shapes.get(word[0], ()):
                start, end = word.start() - offset, word.start() - offset + length
                first = known.get(text[start:end]) if start >= 0 and end <= len(text) else None
                if (
                    first
                    and 0 in marked[start:end]
                    and (word.re is _AFTER_ESCAPE or is_whole(text, start, end))
                ):
                    yield first._replace(start=start, end=end)

    return [[*own, *repeats(text.text, own)] for text, own in zip(texts, found, strict=True)]
