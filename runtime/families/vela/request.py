"""A request as Vela reads it, whether it came through System One or `predict`, and its limits."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from json.encoder import encode_basestring
from typing import Literal, TypeAlias

from s1rt.runtime.api.refusals import Location, invalid, too_long
from s1rt.runtime.api.types import Head
from s1rt.runtime.errors import RequestError
from s1rt.scoring.vela.calibration import UncalibratedError

Task: TypeAlias = Literal["choice", "score", "set", "span"]

ROLES = ("user", "context", "answer")

_CANONICAL = json.JSONEncoder(ensure_ascii=False, allow_nan=False, sort_keys=True, separators=(",", ":"))


@dataclass(frozen=True)
class Field:
    """Where a value of the state lies in its part."""

    role: str
    start: int
    end: int


@dataclass(frozen=True)
class KeysRead:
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
    whole_brackets: bool = False
    """A span takes in a bracket whose partner it holds."""
    whole_words: bool = False
    """Every word above the threshold ends in a span, which the published decoding does not promise."""
    whole_addresses: bool = False
    """A span takes in all of each word and e-mail address that it touches."""
    own_text: str | None = None
    """What it reads in place of the request's parts: all fields, when it asks about several parts."""
    coverage: KeysRead | None = None
    """None if the state is one plain text."""


@dataclass(frozen=True)
class VelaQuestion:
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
    may_cut: bool = False
    protects: bool = False
    """Whether the caller named its targets, which are therefore cut last."""
    window: int | None = None
    """The tokens that a noul reads at a time, if it reads in windows."""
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
class VelaRequest:
    parts: Mapping[str, str]
    """Texts by role, in the order in which the model reads them."""
    questions: tuple[VelaQuestion, ...]
    parts_key: str
    """The key under which the caller gave the parts."""
    reply_bytes: int = 0
    """What the questions alone put in the reply."""


def canonical_text(value: object) -> str:
    """Return a string as it is, and anything else as canonical JSON.

    A caller's string goes through this before an f-string, which would show an enum member by its name.
    """
    return str.__str__(value) if isinstance(value, str) else _CANONICAL.encode(value)


MAX_QUESTIONS = 512
MAX_CHARACTERS = 4 * 2**20
"""Of the state, and again of all questions together."""
MAX_TOKENS = 262_144
"""Tokens to compute: each distinct prefix and each block, windows included."""
MAX_WORD_SCORES = 2**22
"""Words times labels, over all span questions. Tokens do not bound it, as one may hold many words."""
MAX_REPLY_BYTES = 16 * 2**20
"""The most that a reply could hold of the request's ids, names and text, which it repeats."""


class ReplyBudget:
    """Adds up the largest reply that a request could get, and refuses the request before it is built."""

    def __init__(self, spent: int = 0) -> None:
        self.spent = spent

    def charge(self, size: int) -> None:
        self.spent += size
        if self.spent > MAX_REPLY_BYTES:
            message = (
                f"the reply could have over {MAX_REPLY_BYTES:,} bytes, as it repeats ids and names for "
                "each label and span; shorten them, or ask less at once"
            )
            raise too_long(("questions",), message)


def json_size(text: str) -> int:
    """Count the bytes of a string in JSON, with its quotes and a comma."""
    slices = (text[start : start + 2**16] for start in range(0, len(text), 2**16))  # to let go of the GIL
    return sum(len(encode_basestring(each).encode()) - 2 for each in slices) + 3


def uncalibrated(question: Location, missing: UncalibratedError) -> RequestError:
    message = f"this model's calibration has no threshold for {missing}; give one"
    return invalid((*question, "threshold"), message)


def too_many_tokens(limit: int) -> RequestError:
    message = f"the request needs over {limit:,} tokens; send less text or fewer questions"
    return too_long(("questions",), message)


def limit_characters(count: int, key: str) -> None:
    if count > MAX_CHARACTERS:
        raise too_long((key,), f"the {key} may have {MAX_CHARACTERS:,} characters, not {count:,}; send less")
