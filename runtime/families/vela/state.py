"""Turns a System One state into the parts that the model reads, and finds those that a question is about."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

from s1rt.runtime.api.json_checks import MAX_BODY_VALUES, MAX_DEPTH, holds_too_many_values
from s1rt.runtime.api.messages import is_conversation, named_texts
from s1rt.runtime.api.refusals import Location, invalid, require_json, too_long
from s1rt.runtime.api.request import is_blank
from s1rt.runtime.api.types import TEXT_KEY, is_text, unmarked
from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.vela.request import (
    ROLES,
    Field,
    KeysRead,
    Reading,
    canonical_text,
    json_size,
    limit_characters,
)
from s1rt.runtime.files.text import Json

_KNOWN_KEYS = {
    **dict.fromkeys(("request", "user", "prompt"), "user"),
    **dict.fromkeys(("source", "context", "document", "tools", "previous_answer"), "context"),
    **dict.fromkeys(("answer", "response"), "answer"),
}
_LOCATION = ("state",)

Over: TypeAlias = str | Sequence[str] | None


@dataclass(frozen=True)
class Joined:
    """Texts made into one part, and where each lies in it."""

    text: str
    fields: dict[str, Field]


@dataclass(frozen=True)
class State:
    parts: dict[str, str]
    fields: dict[str, Field]
    is_text: bool
    """The caller marked it as text."""
    is_plain: bool
    """It is one string, which is read as it was given."""
    legacy: bool
    """It is read by the publisher's rules."""
    is_parsed: bool
    """It was a string that held a JSON object, which only those rules parse."""
    repeated_keys: tuple[str, ...]
    """Keys that such a string gave twice in one object. Only the last value is read."""
    blank_parts: tuple[str, ...]
    """The parts that were left out, as named texts may be empty: a table has empty cells."""
    conversations: dict[str, tuple[str, list[Json]]]
    """For each field that holds chat messages: what the names of its texts start with, and the messages."""

    def role_of(self, name: str) -> str | None:
        """Return the part that a field name, a role or a known key stands for."""
        role = self.fields[name].role if name in self.fields else _KNOWN_KEYS.get(name)
        return role if role in self.parts else None

    @cached_property
    def joined(self) -> Joined:
        """All the fields as one user part, for a span question about fields of several parts.

        A conversation gives each of its texts as a field, so that no span lies in JSON's keys or escapes.
        """
        return _join(
            "user", {name: text for field in self.fields for name, text in self.texts_of(field).items()}
        )

    def texts_of(self, name: str) -> dict[str, str]:
        if name not in self.conversations:
            field = self.fields[name]
            return {name: self.parts[field.role][field.start : field.end]}
        prefix, messages = self.conversations[name]
        return {prefix + path: text for path, text in named_texts(messages, _LOCATION).items()} or {name: ""}

    @cached_property
    def names_size(self) -> int:
        """The bytes that the names of the fields take in a reply."""
        return sum(
            map(
                json_size, (*(self.joined.fields if self.conversations else self.fields), *self.repeated_keys)
            )
        )


def read_state(state: object, legacy: bool = False) -> State:
    value = given = unmarked(state)
    repeated: list[str] = []
    if isinstance(value, str):
        limit_characters(len(value), "state")
        if is_blank(value):
            raise invalid(_LOCATION, "state must not be empty or whitespace")
        if legacy and not is_text(state):
            value, repeated = _object_or_text(value)
    is_plain = isinstance(value, str)
    if isinstance(value, (str, list, tuple)):
        value = {"request": value}
    if not isinstance(value, dict) or not value:
        raise invalid(_LOCATION, "state must be a non-empty string, JSON object or JSON array")

    texts: dict[str, dict[str, str]] = {role: {} for role in ROLES}
    for key, item in value.items():
        texts[_KNOWN_KEYS.get(key.lower(), "context")][canonical_text(key)] = canonical_text(item)
    parts, fields, blank = {}, {}, []
    for role, by_key in texts.items():
        if by_key:
            joined = _join(role, by_key)
            if is_blank(joined.text):
                blank.append(role)
            else:
                parts[role] = joined.text
                fields.update(joined.fields)
    if blank and not (is_text(state) and parts):
        raise empty_part(blank[0])
    is_parsed = isinstance(given, str) and not is_plain
    return State(
        parts,
        fields,
        is_text(state),
        is_plain,
        legacy,
        is_parsed,
        tuple(dict.fromkeys(repeated)),
        tuple(blank),
        {
            canonical_text(key): (f"{canonical_text(key)}." if value is given else "", item)
            for key, item in value.items()
            if not legacy and is_conversation(item)
        },
    )


def empty_part(role: str) -> RequestError:
    return invalid(_LOCATION, f"the {role} part of the state is empty")


def _object_or_text(text: str) -> tuple[object, list[str]]:
    """Return the JSON object that the text holds, and the keys that it repeats; or else the text."""
    stripped = text.strip()
    if not stripped.startswith("{"):
        return text, []
    if holds_too_many_values(stripped.encode()):
        message = (
            f"JSON in a string may hold {MAX_BODY_VALUES:,} values; mark it with {TEXT_KEY} if it is text"
        )
        raise too_long(_LOCATION, message)
    repeated: list[str] = []

    def to_object(pairs: list[tuple[str, object]]) -> Json:
        if len(members := dict(pairs)) < len(pairs):
            repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        return members

    try:
        value = json.loads(stripped, object_pairs_hook=to_object)
    except RecursionError:
        raise invalid(_LOCATION, f"objects and arrays may be nested at most {MAX_DEPTH} deep") from None
    except ValueError:
        return text, []
    require_json(value, _LOCATION)
    require_json(repeated, _LOCATION)
    return value, repeated


def _join(role: str, texts: dict[str, str]) -> Joined:
    pieces: list[str] = []
    fields = {}
    end = 0
    for key, text in texts.items():
        bare = len(texts) == 1 and key.lower() in _KNOWN_KEYS
        title = ("\n\n" if pieces else "") + ("" if bare else f"{key}:\n")
        pieces += title, text
        start = end + len(title)
        end = start + len(text)
        fields[key] = Field(role, start, end)
    return Joined("".join(pieces), fields)


def target_roles(over: Over, state: State, location: Location) -> tuple[str, ...]:
    """Return the parts that `over` names, in the order of the state. None names them all."""
    present = tuple(state.parts)
    if over is None:
        return present
    roles = set()
    for item in _items(over):
        if (role := state.role_of(item)) is None:
            known = f"fields: {sorted(state.fields)}, parts: {list(present)}"
            raise invalid(location, f"'{item}' is not a field of the state ({known})")
        roles.add(role)
    if not roles:
        raise invalid(location, "over must not be empty")
    return tuple(role for role in present if role in roles)


def span_reading(
    over: Over, roles: tuple[str, ...], state: State, about_answer: bool, *, pii: bool
) -> tuple[tuple[str, ...], Reading]:
    """Return a span question's target and how it is read, given the `target_roles` of its `over`.

    `about_answer` marks a hallucination question, which makes sense only of the answer. `pii` marks that
    preset, which reads every key unless `over` narrows it.
    """
    pii = pii and not state.legacy
    whole = partial(
        Reading,
        whole_brackets=not state.legacy,
        whole_words=state.is_text or not state.legacy,
        whole_addresses=pii,
    )
    if state.is_plain:
        return roles, whole()
    if over is None and about_answer and "answer" in state.blank_parts:
        raise empty_part("answer")
    named_texts = state.is_text or (pii and (over is None or len(roles) > 1))
    if over is None and "answer" in roles and (about_answer or not named_texts):
        roles = ("answer",)
    elif over is None and not named_texts:
        roles = roles[:1]

    if named_texts and over is not None:
        names = set(_items(over))
        whole_parts = {state.role_of(name) for name in names - state.fields.keys()}
        fields = {name: f for name, f in state.fields.items() if name in names or f.role in whole_parts}
    elif isinstance(over, str) and over in state.fields:
        fields = {over: state.fields[over]}
    else:
        fields = {name: field for name, field in state.fields.items() if field.role in roles}

    left = (*(name for name in state.fields if name not in fields), *state.repeated_keys)
    if fields.keys() & state.conversations.keys():
        names = {text for name in fields for text in state.texts_of(name)}
        texts = {name: field for name, field in state.joined.fields.items() if name in names}
        coverage = KeysRead(tuple(fields), left, parsed=False)
        return ("user",), whole(texts, names_inputs=True, own_text=state.joined.text, coverage=coverage)
    if not named_texts:
        one_field = isinstance(over, str) and over in fields
        coverage = KeysRead(tuple(fields), left, state.is_parsed)
        return roles, whole(fields if one_field else {}, coverage=coverage)
    own_text = None
    if len(roles) > 1:
        roles, own_text = ("user",), state.joined.text
        fields = {name: state.joined.fields[name] for name in fields}
    coverage = KeysRead(tuple(fields), left, parsed=False)
    return roles, whole(fields, names_inputs=True, own_text=own_text, coverage=coverage)


def _items(over: str | Sequence[str]) -> Sequence[str]:
    return [over] if isinstance(over, str) else over
