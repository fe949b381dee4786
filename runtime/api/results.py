"""What `redact` and `screen` return."""

import json
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, overload

from s1rt.runtime.api.messages import is_data, without_sdk_objects
from s1rt.runtime.api.placeholders import NumberedPlaceholders
from s1rt.runtime.api.request import text_of
from s1rt.runtime.api.types import Span
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.files.text import Json


@dataclass(frozen=True)
class Redaction:
    """A text or a conversation without its values. Printing this shows none of them."""

    text: str
    """The text, with a placeholder for each span. For a conversation, all its texts, a line each."""
    spans: list[Span] = field(repr=False)
    """What was replaced, in order and apart. Their offsets count in the original text."""
    messages: list[Json] = field(default_factory=list)
    """The conversation in its own shape. Empty if a text was given."""
    _numbered: NumberedPlaceholders | None = field(default=None, repr=False, compare=False)

    @property
    def values(self) -> dict[str, str]:
        """The value of each numbered placeholder."""
        return dict(self._placeholders().values)

    @overload
    def restore(self, reply: str) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def restore(self, reply: Json) -> Json: ...  # type: ignore[overload-overlap]
    @overload
    def restore(self, reply: list[Json]) -> list[Json]: ...
    @overload
    def restore(self, reply: Iterable[str | None]) -> Iterator[str]: ...
    @overload
    def restore(self, reply: AsyncIterable[str | None]) -> AsyncIterator[str]: ...
    @overload
    def restore(self, reply: object) -> Any: ...
    def restore(self, reply: Any) -> object:
        """Put the values back in place of their numbered placeholders.

        `reply` is a text, a message or a list of messages, and comes back in the same shape, with SDK
        objects as dicts. Or it is a stream of texts, plain or async, which comes back as one that waits for
        the rest of a placeholder.
        """
        placeholders = self._placeholders()
        if isinstance(reply, AsyncIterable):
            return _restored_async(placeholders, reply)
        if isinstance(reply, list | tuple):
            is_stream = any(isinstance(item, str | None) for item in reply)
        else:
            is_stream = not (isinstance(reply, str | dict | None) or hasattr(reply, "model_dump"))
        if is_stream:
            return _restored_stream(placeholders, reply)
        return _restored_json(placeholders, without_sdk_objects(reply))

    def _placeholders(self) -> NumberedPlaceholders:
        if self._numbered is None:
            raise S1rtError("These placeholders do not tell the values apart. Redact with numbered=True.")
        return self._numbered


class Screening(float):
    """The highest probability of yes, which also says in which window that was."""

    start: int = 0
    end: int = 0
    """The window's range in the text, in code points."""
    path: tuple[str | int, ...] = ()
    """In a conversation, the keys and indices that lead to that text."""

    @property
    def probability(self) -> float:
        return float(self)

    @property
    def message(self) -> int | None:
        """In a conversation, the index of the message."""
        return int(self.path[0]) if self.path else None


def _restored_json(placeholders: NumberedPlaceholders, value: object, under: str = "") -> object:
    if is_data(value, under):  # as JSON, which is how it was redacted
        return json.loads(placeholders.restore(text_of(value)))
    if isinstance(value, dict):
        return {placeholders.restore(k): _restored_json(placeholders, item, k) for k, item in value.items()}
    if isinstance(value, list | tuple):
        return [_restored_json(placeholders, item, under) for item in value]
    return placeholders.restore(value) if isinstance(value, str) else value


def _restored_stream(placeholders: NumberedPlaceholders, chunks: Iterable[str | None]) -> Iterator[str]:
    held = ""
    for chunk in chunks:
        ready, held = placeholders.restore_start(held + (chunk or ""))
        if ready:
            yield ready
    if held:
        yield held


async def _restored_async(
    placeholders: NumberedPlaceholders, chunks: AsyncIterable[str | None]
) -> AsyncIterator[str]:
    held = ""
    async for chunk in chunks:
        ready, held = placeholders.restore_start(held + (chunk or ""))
        if ready:
            yield ready
    if held:
        yield held
