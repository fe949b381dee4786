"""The API of a family whose publisher's server is a FastAPI app, and so refuses in FastAPI's shape."""

import json
from collections.abc import Sequence

from msgspec import Struct

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.api import Api, P
from s1rt.runtime.files.text import Json
from s1rt.runtime.requests.json_checks import MAX_DEPTH, parse_marking_repeats
from s1rt.runtime.requests.refusals import invalid, too_long


class Fault(Struct):
    loc: list[str | int]
    msg: str
    type: str


class Error(Struct):
    """`detail` is a list for the statuses 413 and 422, and a message otherwise."""

    detail: list[Fault] | str


class FastApiDialect(Api[P]):
    def parse(self, raw: bytes) -> Json:
        """Read a body. The planner must call `require_json` on what it uses, which finds repeated keys."""
        try:
            body = parse_marking_repeats(raw) if raw else None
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

    def unknown_model(self, served: Sequence[str]) -> RequestError:
        message = f"Model is not served by this runtime, which serves {', '.join(served)}"
        return invalid(("model",), message, "value_error.model")

    def error_body(self, error: RequestError) -> Json:
        if error.status == 413 and isinstance(error.detail, str):
            error = too_long((), error.detail)
        return {"detail": error.detail}
