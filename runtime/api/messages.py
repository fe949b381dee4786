"""Finds the texts in a list of chat messages, as the OpenAI and Anthropic APIs spell them.

Every value is read, unless it gives a message or a part its structure. So a field that is new is still read.
"""

import json
import re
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
    "media_type",
}
_TOKEN = re.compile(r"[\w+/=.:|-]*", re.ASCII)
"""How structure is spelt. Under the same keys, a sentence or an address is read."""
_TEXT_PARTS = {
    *("text", "input_text", "output_text", "summary_text", "refusal", "thinking", "reasoning", "message"),
    *("tool_use", "tool_result", "function", "function_call", "function_call_output", "custom"),
    *("document", "search_result", "content"),
}
"""The types of the parts that hold only text. A document is one if its source is."""
_TOP = ""
_HOLD_PARTS = {_TOP, "content", "tool_calls", "source", "output", "summary"}
_HOLD_TOOLS = {"function", "custom", "function_call"}
_HOLD_CITATIONS = {"citations", "annotations", "url_citation"}
_OPAQUE = {
    *("audio", "input_audio", "image", "images", "image_url", "video", "inline_data"),
    *("file", "file_id", "encrypted_content"),
}
_BODIES = {"content", "tool_calls", "function_call", "refusal", "audio"}
_ARGUMENTS = {"input", "arguments"}


@dataclass(frozen=True)
class MessageText:
    path: Location
    """From the list to the text, starting with its message's index."""
    text: str
    is_json: bool = False
    """Whether it came as an object or a list, such as a tool's arguments, and is written as JSON."""

    @property
    def is_call(self) -> bool:
        """Whether it is a tool's arguments, whose field names are the tool's own."""
        return bool(self.path) and self.path[-1] in _ARGUMENTS


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(_is_message, value))


def checked_messages(given: object) -> list[Json]:
    """Copy a conversation as plain lists and dicts. Messages and parts may be objects of either SDK."""
    try:
        plain = without_sdk_objects(given)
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

    def walk(value: object, path: Location, under: str) -> Iterator[MessageText]:
        """`under` is the nearest key above the value."""
        if is_data(value, under):
            fields = value if isinstance(value, dict) and under not in _ARGUMENTS else {}
            for key, item in fields.items():
                if key in _OPAQUE and isinstance(item, dict):  # a string there may well be a file's name
                    raise unreadable((*path, key), key)
            yield MessageText(path, text_of(value), is_json=True)
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                yield from walk(item, (*path, index), under)
        elif isinstance(value, dict):
            if under in _HOLD_PARTS and (kind := text_of(value.get("type", "message"))) not in _TEXT_PARTS:
                raise unreadable(path, kind)
            for key, item in value.items():
                if key in _OPAQUE and item:
                    raise unreadable((*path, key), key)
                if not _is_structure(value, key, under):
                    yield from walk(item, (*path, key), key)
        elif isinstance(value, str | int | float) and not isinstance(value, bool):
            yield MessageText(path, text_of(value))

    return walk(messages, (), _TOP)


def is_data(value: object, under: str) -> bool:
    """Tell a tool's arguments, or another object that is no message or part, by the nearest key above it."""
    if under in _ARGUMENTS:
        return isinstance(value, dict | list)
    if not isinstance(value, dict) or under in {_TOP, *_HOLD_TOOLS, *_HOLD_CITATIONS}:
        return False
    return under not in _HOLD_PARTS or "type" not in value


def without_sdk_objects(given: object) -> Any:
    return msgspec.to_builtins(given, builtin_types=(bytes, bytearray, memoryview), enc_hook=_dumped)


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


def _is_structure(holder: Json, key: str, under: str) -> bool:
    if not isinstance(value := holder[key], str):
        return key == "cache_control" or (isinstance(value, int) and key.endswith(("index", "page_number")))
    is_tool = under in _HOLD_TOOLS or any(
        holder.get(field) in ("tool", "function", "tool_use", "function_call") for field in ("role", "type")
    )
    return (key in _STRUCTURE or (key == "name" and is_tool)) and bool(_TOKEN.fullmatch(value))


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
