"""A checked request, whichever interface it came through."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from s1rt.runtime.requests.refusals import Location, Overflow, invalid

Task: TypeAlias = Literal["choice", "score", "set", "span"]
Head: TypeAlias = Literal["router", "broad"]

ROLES = ("user", "context", "answer")

_CANONICAL = json.JSONEncoder(ensure_ascii=False, allow_nan=False, sort_keys=True, separators=(",", ":"))


@dataclass(frozen=True)
class Field:
    """Where a value of the state lies in its part."""

    role: str
    start: int
    end: int


@dataclass(frozen=True)
class Coverage:
    """The fields of the state in which a span question reports spans, and those in which it does not."""

    read: tuple[str, ...]
    left: tuple[str, ...]
    parsed: bool
    """The state was a string that held a JSON object, so offsets do not count in that string."""


@dataclass(frozen=True)
class Reading:
    """How a span question reads a System One state. By default it reports on all of its target."""

    fields: Mapping[str, Field] = field(default_factory=dict)
    """If there are any, spans are cut to them and count from their starts. They are in order."""
    names_inputs: bool = False
    """Each span names its field."""
    whole_words: bool = False
    """Every word above the threshold ends in a span, which the published decoding does not promise."""
    whole_addresses: bool = False
    """A span takes in all of each word and e-mail address that it touches."""
    own_text: str | None = None
    """What it reads in place of the request's parts: all fields, when it asks about several parts."""
    coverage: Coverage | None = None
    """None if the state is one plain text."""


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
    reading: Reading = field(default_factory=Reading)
    preset: str | None = None
    require_full_input: bool = False
    overflow: Overflow | None = None
    """None leaves it to the model's option."""
    protects: bool = False
    """Whether the caller named its targets, which are therefore cut last."""
    window: int | None = None
    """The tokens that a noul reads at a time, if it reads in windows."""
    legend: tuple[object, ...] = ()
    """A score's levels as System One received them."""
    values: tuple[float, ...] = ()
    """What each level of a score is worth to `predict`, if not even steps from 0 to 1."""

    @property
    def kind(self) -> str:
        return "noul" if self.noul else self.task

    @property
    def calibrated_as(self) -> str:
        """The id by which a span question gets its head and its threshold."""
        return self.preset or self.id


@dataclass(frozen=True)
class Request:
    parts: Mapping[str, str]
    """Texts by role, in the order in which the model reads them."""
    questions: tuple[Question, ...]
    parts_key: str
    """The key under which the caller gave the parts."""
    counts_tokens: bool = False
    """The result gives the tokens of each part, so all are counted, however many are cut."""
    reply_bytes: int = 0
    """What the questions alone put in the reply."""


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
