"""The part of the HTTP API that a model family may change, and what it does by default."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.families.schemas import Error, Request, Response, example
from s1rt.runtime.files.text import Json, decode_text
from s1rt.runtime.plan import Plan, Planner
from s1rt.runtime.requests.files import parse_json
from s1rt.runtime.requests.json_checks import json_object

ALIAS = "jev-latest"
"""The model that System One clients ask for by default. It means the first one that is served."""

P = TypeVar("P", bound=Planner, covariant=True)


@dataclass(frozen=True)
class Schemas:
    """The msgspec types that describe a family's bodies in OpenAPI. The planner does the checking."""

    request: type
    response: type
    error: type
    example: Json


class Api(Generic[P]):
    """The plain System One API. A family overrides what its publisher's own server does differently."""

    port = 8000
    """The port to listen on, unless the user gives one."""
    max_body_bytes = 16 * 2**20
    api_key: str | None = None
    """The key to require, unless the user gives one."""
    max_tokens: int | None = None
    """The server's cap on a request's tokens. It checks each plan, but `plan` may refuse sooner."""

    def __init__(self, planner: P, name: str | None) -> None:
        """Serve a planner's model under `name`, or under its own name if that is None."""
        self.planner = planner
        self.name = planner.name if name is None else name

    @property
    def health(self) -> Json:
        """The body of `GET /health` when all is well."""
        return {"status": "ok"}

    @property
    def schemas(self) -> Schemas:
        return Schemas(Request, Response, Error, example(self.name))

    def check_headers(self, headers: Mapping[str, str]) -> None:
        """Refuse a request by its headers, whose names are in lower case. By default, all are accepted."""

    def parse(self, raw: bytes) -> Json:
        """Read a body as a JSON object, or raise `RequestError`."""
        try:
            value = parse_json(decode_text(raw, "The body"), "The body")
        except S1rtError as error:
            raise RequestError(400, str(error)) from error
        return json_object(value)

    def plan(self, raw: bytes) -> Plan:
        """Parse, check and tokenise a body, or raise `RequestError`."""
        body = self.parse(raw)
        if body.get("model") in (None, ALIAS, self.name):
            body["model"] = self.planner.name  # the planner checks the name, and knows only its own
        return self.planner.plan(body)

    def unknown_model(self, served: Sequence[str]) -> RequestError:
        """Make the refusal of a request that names none of several served models."""
        return RequestError(422, f"model must be one of those served: {', '.join(served)}.")

    def error_body(self, error: RequestError) -> Json:
        return {"detail": str(error)}


def media_type(headers: Mapping[str, str]) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()
