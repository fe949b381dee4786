"""Refusals in the shape that FastAPI gives them, which most System One clients expect."""

from collections.abc import Collection, Mapping
from typing import Literal, TypeAlias, cast, get_args

from s1rt.runtime.errors import RequestError
from s1rt.runtime.requests.json_checks import json_fault

Location: TypeAlias = tuple[str | int, ...]
"""The keys and indices that lead from the body to a value."""

Overflow: TypeAlias = Literal["error", "truncate", "window"]
"""What happens to a text that does not fit the model. Only a noul can be put to windows of it."""

_MAX_QUOTED = 2048
"""A refusal quotes ids and names from the request, which may be megabytes long."""


def invalid(location: Location, message: str, kind: str = "value_error") -> RequestError:
    return _refusal(422, location, message, kind)


def too_long(location: Location, message: str) -> RequestError:
    return _refusal(413, location, message, "too_long")


def require_json(value: object, location: Location = ()) -> None:
    if fault := json_fault(value, len(location)):
        raise invalid((*location, *fault.path), fault.message)


def refuse_unknown_keys(fields: Mapping[str, object], known: Collection[str], location: Location) -> None:
    """Refuse a key that nothing reads, since it may be a misspelt safeguard."""
    if unknown := fields.keys() - known:
        raise invalid((*location, min(unknown)), "Extra inputs are not permitted", "extra_forbidden")


def question_overflow(
    question: Mapping[str, object], location: Location, *, has_windows: bool = False
) -> Overflow | None:
    """Read what a question wants done with text that does not fit, if it says."""
    given, allowed = question.get("overflow"), get_args(Overflow)[: 3 if has_windows else 2]
    if given is not None and given not in allowed:
        raise invalid(
            (*location, "overflow"),
            f"this question's overflow must be one of {list(allowed)}",
            "literal_error",
        )
    if given == "truncate" and question.get("require_full_input"):
        raise invalid((*location, "overflow"), "require_full_input forbids truncate; leave one out")
    return cast(Overflow | None, given)


def requires_full_input(question: Mapping[str, object], location: Location) -> bool:
    """Tell whether a question asks to be refused rather than answered from text that was cut."""
    required = question.get("require_full_input")
    if not isinstance(required, bool | None):
        raise invalid((*location, "require_full_input"), "require_full_input must be true or false")
    return bool(required)


def _refusal(status: int, location: Location, message: str, kind: str) -> RequestError:
    path = [_shortened(step) if isinstance(step, str) else step for step in location]
    return RequestError(status, [{"loc": ["body", *path], "msg": _shortened(message), "type": kind}])


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_QUOTED else f"{text[:_MAX_QUOTED]}..."
