"""A checked request, whichever interface it came through."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from s1rt.runtime.families.vela.refusals import Location, invalid

Task: TypeAlias = Literal["choice", "score", "set", "span"]
Head: TypeAlias = Literal["router", "broad"]

ROLES = ("user", "context", "answer")

_CANONICAL = json.JSONEncoder(ensure_ascii=False, allow_nan=False, sort_keys=True, separators=(",", ":"))


@dataclass(frozen=True)
class Question:
    id: str
    location: Location
    task: Task
    text: str
    targets: tuple[str, ...]
    """The roles of the parts that it asks about. A span question has one."""
    entries: Mapping[str, str | None]
    """Names and descriptions, without the abstain entry. None is shown to the model as JSON's null."""
    abstain: bool = False
    threshold: float | None = None
    head: Head | None = None
    noul: bool = False
    """A choice between `no` and `yes`, which System One answers with one number."""
    field: tuple[int, int] | None = None
    """The range of the target to which System One limits the spans."""
    legend: tuple[object, ...] = ()
    """A score's levels as System One received them."""
    values: tuple[float, ...] = ()
    """What each level of a score is worth to `predict`, if not even steps from 0 to 1."""

    @property
    def kind(self) -> str:
        return "noul" if self.noul else self.task


@dataclass(frozen=True)
class Request:
    parts: Mapping[str, str]
    """Texts by role, in the order in which the model reads them."""
    questions: tuple[Question, ...]
    parts_key: str
    """The key under which the caller gave the parts."""


def text_of(value: object) -> str:
    """Return a string as it is, and anything else as canonical JSON.

    A caller's string goes through this before an f-string, which would show an enum member by its name.
    """
    return str.__str__(value) if isinstance(value, str) else _CANONICAL.encode(value)


def is_blank(value: object) -> bool:
    return isinstance(value, str) and (not value or value.isspace())


def checked_threshold(value: object, location: Location) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value <= 1:
        raise invalid((*location, "threshold"), "threshold must be a number in [0, 1]")
    return float(value)


def checked_head(value: object, location: Location) -> Head | None:
    if value is None:
        return None
    if value not in ("router", "broad"):
        raise invalid((*location, "head"), "head must be one of ['router', 'broad']", "literal_error")
    return "router" if value == "router" else "broad"
