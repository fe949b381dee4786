"""Turns a System One state into the parts that the model reads and the fields that questions name."""

import json
from dataclasses import dataclass

from s1rt.runtime.families.vela.refusals import invalid, limit_characters, require_json
from s1rt.runtime.families.vela.request import ROLES, is_blank, text_of
from s1rt.runtime.requests.json_checks import MAX_DEPTH
from s1rt.runtime.requests.texts import is_text, unmarked

_KNOWN_KEYS = {
    **dict.fromkeys(("request", "user", "prompt"), "user"),
    **dict.fromkeys(("source", "context", "document", "tools", "previous_answer"), "context"),
    **dict.fromkeys(("answer", "response"), "answer"),
}
_LOCATION = ("state",)


@dataclass(frozen=True)
class Field:
    role: str
    start: int
    end: int


@dataclass(frozen=True)
class State:
    parts: dict[str, str]
    fields: dict[str, Field]

    def role_of(self, name: str) -> str | None:
        """Return the part that a field name, a role or a known key stands for."""
        role = self.fields[name].role if name in self.fields else _KNOWN_KEYS.get(name)
        return role if role in self.parts else None


def read_state(state: object) -> State:
    value = unmarked(state)
    if isinstance(value, str):
        limit_characters(len(value), "state")
        if is_blank(value):
            raise invalid(_LOCATION, "state must not be empty or whitespace")
        if not is_text(state):
            value = _object_or_text(value)
    if isinstance(value, (str, list, tuple)):
        value = {"request": value}
    if not isinstance(value, dict) or not value:
        raise invalid(_LOCATION, "state must be a non-empty string, JSON object or JSON array")

    texts: dict[str, dict[str, str]] = {role: {} for role in ROLES}
    for key, item in value.items():
        texts[_KNOWN_KEYS.get(key.lower(), "context")][key] = text_of(item)
    parts, fields = {}, {}
    for role, by_key in texts.items():
        if by_key:
            parts[role], joined = _join(role, by_key)
            fields.update(joined)
            if is_blank(parts[role]):
                raise invalid(_LOCATION, f"the {role} part of the state is empty")
    return State(parts, fields)


def _object_or_text(text: str) -> object:
    stripped = text.strip()
    if not stripped.startswith("{"):
        return text
    try:
        value = json.loads(stripped)
    except RecursionError:
        raise invalid(_LOCATION, f"objects and arrays may be nested at most {MAX_DEPTH} deep") from None
    except ValueError:
        return text
    require_json(value, _LOCATION)
    return value


def _join(role: str, texts: dict[str, str]) -> tuple[str, dict[str, Field]]:
    pieces: list[str] = []
    fields = {}
    end = 0
    for key, text in texts.items():
        bare = len(texts) == 1 and key.lower() in _KNOWN_KEYS
        title = ("\n\n" if pieces else "") + ("" if bare else f"{text_of(key)}:\n")
        pieces += title, text
        start = end + len(title)
        end = start + len(text)
        fields[key] = Field(role, start, end)
    return "".join(pieces), fields
