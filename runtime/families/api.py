"""What the HTTP API leaves to a model family, whose clients expect the ways of its own server."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from s1rt.runtime.errors import RequestError
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Plan

ALIAS = "jev-latest"
"""The model that System One clients ask for by default. It means whichever one is served."""


@dataclass(frozen=True)
class Schemas:
    """The msgspec types that describe a family's bodies in OpenAPI. The planner does the checking."""

    request: type
    response: type
    error: type
    example: Json


class Api(Protocol):
    """Made from the family's planner and the served name, which is None for the family's default."""

    @property
    def name(self) -> str:
        """The served name."""

    @property
    def port(self) -> int:
        """The default port."""

    @property
    def api_key(self) -> str | None:
        """The key that the family's own settings give."""

    @property
    def max_body_bytes(self) -> int: ...

    @property
    def health(self) -> Json:
        """The body of `GET /health` when all is well."""

    @property
    def schemas(self) -> Schemas: ...

    def check_headers(self, headers: Mapping[str, str]) -> None:
        """Raise `RequestError` if the body is not worth reading. Names are in lower case."""

    def plan(self, raw: bytes) -> Plan:
        """Parse, check and tokenise a body, or raise `RequestError`."""

    def error_body(self, error: RequestError) -> Json: ...


def media_type(headers: Mapping[str, str]) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()
