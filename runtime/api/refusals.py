"""Refusals in the shape that FastAPI gives them, which most System One clients expect."""

import json
from collections.abc import Collection, Mapping
from typing import TypeAlias

from s1rt.runtime.api.json_checks import MAX_DEPTH, json_fault, parse_json
from s1rt.runtime.errors import RequestError
from s1rt.runtime.files.text import Json

Location: TypeAlias = tuple[str | int, ...]
"""The keys and indices that lead from the body to a value."""


EXTRA = "Extra inputs are not permitted"

_MAX_QUOTED = 2048
"""A refusal quotes ids and names from the request, which may be megabytes long."""


def invalid(location: Location, message: str, kind: str = "value_error") -> RequestError:
    return _refusal(422, location, message, kind)


def too_long(location: Location, message: str) -> RequestError:
    return _refusal(413, location, message, "too_long")


def require_json(value: object, location: Location = ()) -> None:
    if fault := json_fault(value, len(location)):
        raise invalid((*location, *fault.path), fault.message)


def refuse_unknown_keys(
    fields: Mapping[str, object], known: Collection[str], location: Location, message: str = EXTRA
) -> None:
    """Refuse a key that nothing reads, since it may be a misspelt safeguard."""
    if unknown := fields.keys() - known:
        raise invalid((*location, min(unknown)), message, "extra_forbidden")


def _refusal(status: int, location: Location, message: str, kind: str) -> RequestError:
    path = [_shortened(step) if isinstance(step, str) else step for step in location]
    return RequestError(status, [{"loc": ["body", *path], "msg": _shortened(message), "type": kind}])


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_QUOTED else f"{text[:_MAX_QUOTED]}..."


def parse_body(raw: bytes) -> Json:
    """Parse an HTTP body. A key that it repeats is found later, by `require_json`."""
    try:
        body = parse_json(raw) if raw else None
    except json.JSONDecodeError as error:
        raise invalid((error.pos,), "JSON decode error", "json_invalid") from error
    except ValueError as error:  # not Unicode, or an integer of thousands of digits
        raise invalid((), "JSON decode error", "json_invalid") from error
    except RecursionError as error:
        raise invalid((), f"objects and arrays may be nested at most {MAX_DEPTH} deep") from error
    if body is None:
        raise invalid((), "Field required", "missing")
    if not isinstance(body, dict):
        raise invalid((), "Input should be a valid dictionary", "dict_type")
    return body
