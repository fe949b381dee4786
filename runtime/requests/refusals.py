"""Refusals in the shape that FastAPI gives them, which most System One clients expect."""

from collections.abc import Mapping
from typing import TypeAlias

from s1rt.runtime.errors import RequestError
from s1rt.runtime.requests.json_checks import json_fault

Location: TypeAlias = tuple[str | int, ...]
"""The keys and indices that lead from the body to a value."""

_MAX_QUOTED = 2048
"""A refusal quotes ids and names from the request, which may be megabytes long."""


def invalid(location: Location, message: str, kind: str = "value_error") -> RequestError:
    return _refusal(422, location, message, kind)


def too_long(location: Location, message: str) -> RequestError:
    return _refusal(413, location, message, "too_long")


def require_json(value: object, location: Location = ()) -> None:
    if fault := json_fault(value, len(location)):
        raise invalid((*location, *fault.path), fault.message)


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
