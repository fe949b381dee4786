"""Finds the texts in a list of chat messages, as the OpenAI and Anthropic APIs spell them.

Every string is a text, unless its key is one that gives the structure. So a field that is new is still read.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from s1rt.runtime.api.json_checks import MAX_DEPTH, quoted
from s1rt.runtime.api.refusals import Location, invalid, require_json
from s1rt.runtime.api.request import text_of
from s1rt.runtime.files.text import Json

_STRUCTURE = {
    "role",
    "type",
    "id",
    "tool_call_id",
    "tool_use_id",
    "call_id",
    "status",
    "signature",
    "cache_control",
    "media_type",
}
_TEXT_PARTS = {
    *("text", "input_text", "output_text", "summary_text", "refusal", "thinking", "reasoning", "message"),
    *("tool_use", "tool_result", "function", "function_call", "function_call_output", "custom"),
    *("document", "search_result", "content"),
}
"""The types of the parts that hold only text. A document is one if its source is."""
_HOLD_PARTS = {"content", "tool_calls", "source", "output", "summary"}
_OPAQUE = {"audio", "images", "image_url", "input_audio", "file", "file_id", "encrypted_content"}
_BODIES = {"content", "tool_calls", "function_call", "refusal", "audio"}
_ARGUMENTS = {"input", "arguments"}


@dataclass(frozen=True)
class MessageText:
    path: Location
    """From the list to the text, starting with its message's index."""
    text: str
    is_json: bool = False
    """Whether it is a tool's arguments or result that came as an object, written as JSON."""

    @property
    def is_call(self) -> bool:
        """Whether it is a tool's arguments, whose field names are the tool's own."""
        return bool(self.path) and self.path[-1] in _ARGUMENTS


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(_is_message, value))


def checked_messages(given: object) -> list[Json]:
    """Copy a conversation as plain lists and dicts. Messages and parts may be objects of either SDK."""
    try:
        plain = msgspec.to_builtins(given, builtin_types=(bytes, bytearray, memoryview), enc_hook=_dumped)
    except (TypeError, UnicodeError) as error:
        raise invalid(("messages",), "messages must hold only JSON, with valid Unicode") from error
    except RecursionError as error:
        raise invalid(("messages",), f"objects and arrays may be nested at most {MAX_DEPTH} deep") from error
    require_json(plain, ("messages",))
    for index, message in enumerate(plain):
        if not _is_message(message):
            raise invalid(("messages", index), "a message must be an object with a role and its content")
    messages: list[Json] = json.loads(json.dumps(plain))  # in which no part is shared, and none is a tuple
    return messages


def texts_in(messages: list[Json], location: Location) -> Iterator[MessageText]:
    """Yield every text in order, or refuse a part that is none, such as an image. `location` is for that."""

    def unreadable(path: Location, kind: str) -> Exception:
        message = (
            f"{quoted(kind)} is not text, so it cannot be checked; take it out, or put its text in its place"
        )
        return invalid((*location, *path), message)

    def walk(value: object, path: Location, is_part: bool) -> Iterator[MessageText]:
        if isinstance(value, str):
            yield MessageText(path, text_of(value))
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                yield from walk(item, (*path, index), is_part)
        elif isinstance(value, dict):
            if is_part and "type" not in value and len(path) > 1:
                yield MessageText(path, text_of(value), is_json=True)
                return
            if is_part and (kind := text_of(value.get("type", "message"))) not in _TEXT_PARTS:
                raise unreadable(path, kind)
            names_a_tool = value.get("role") in (None, "tool", "function")
            for key, item in value.items():
                if key in _OPAQUE and item:
                    raise unreadable((*path, key), key)
                if key in _ARGUMENTS and not isinstance(item, str | None):
                    yield MessageText((*path, key), text_of(item), is_json=True)
                elif key not in _STRUCTURE and not (key == "name" and names_a_tool):
                    yield from walk(item, (*path, key), key in _HOLD_PARTS)
        elif is_part and isinstance(value, int | float):
            yield MessageText(path, text_of(value), is_json=True)

    return walk(messages, (), is_part=True)


def named_texts(messages: list[Json], location: Location) -> dict[str, str]:
    """Name each text of a conversation by its path, as "0.content". An object gives each of its values."""

    def values(value: object, path: Location) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from values(item, (*path, key))
        elif value is not None:
            yield ".".join(map(str, path)), text_of(value)

    named: dict[str, str] = {}
    for each in texts_in(messages, location):
        for name, text in values(json.loads(each.text) if each.is_json else each.text, each.path):
            if name in named:
                raise invalid(location, f"two values have the path {quoted(name)}; rename one's key")
            named[name] = text
    return named


def put_text(messages: list[Json], place: MessageText, text: str) -> None:
    """Put another text in a text's place."""
    holder: Any = messages
    for step in place.path[:-1]:
        holder = holder[step]
    holder[place.path[-1]] = json.loads(text, object_pairs_hook=_keeping_all) if place.is_json else text


def _is_message(value: object) -> bool:
    """The Responses API also lists calls and their outputs, which have no role."""
    kinds = "function_call", "function_call_output", "reasoning"
    if not isinstance(value, dict):
        return False
    return value.get("type") in kinds or (isinstance(value.get("role"), str) and bool(value.keys() & _BODIES))


def _dumped(value: Any) -> object:
    if not callable(dump := getattr(value, "model_dump", None)):
        raise TypeError
    return dump(exclude_none=True)


def _keeping_all(pairs: list[tuple[str, object]]) -> Json:
    """Two keys may have become the same placeholder. The later one then gets its place as a suffix."""
    kept: Json = {}
    for place, (key, value) in enumerate(pairs, 1):
        kept[f"{key} ({place})" if key in kept else key] = value
    return kept
