"""The part of the HTTP API that a model family may change, and what it does by default."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Generic, TypeVar, cast

from s1rt.runtime.api.refusals import invalid, parse_body, too_long
from s1rt.runtime.api.response import SystemOnePlan
from s1rt.runtime.errors import RequestError
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Plan, Planner

ALIAS = "jev-latest"
"""The model that System One clients ask for by default. It means the first one that is served."""

P = TypeVar("P", bound=Planner, covariant=True)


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

    def check_headers(self, headers: Mapping[str, str]) -> None:
        """Refuse a request by its headers, whose names are in lower case. By default, all are accepted."""

    def parse(self, raw: bytes, parsed: Json | None = None) -> Json:
        """Read a body as a JSON object, or raise `RequestError`.

        It may have been `parsed` to find its model.
        """
        return parse_body(raw) if parsed is None else parsed

    def plan(self, body: Json) -> Plan:
        """Check and tokenise a body, or raise `RequestError`. Its response gives the served name."""
        return replace(cast(SystemOnePlan, self.planner.plan(self._addressed(body))), model=self.name)

    def unknown_model(self, served: Sequence[str]) -> RequestError:
        """Make the refusal of a request that names none of the served models."""
        names = f", which serves {', '.join(served)}" if len(served) > 1 else ""
        return invalid(("model",), f"Model is not served by this runtime{names}", "value_error.model")

    def error_body(self, error: RequestError) -> Json:
        if error.status == 413 and isinstance(error.detail, str):
            error = too_long((), error.detail)
        return {"detail": error.detail}

    def _addressed(self, body: Json) -> Json:
        """Refuse a body that names another model, and give it the planner's own name."""
        if body.get("model") not in (None, ALIAS, self.name):
            raise self.unknown_model([self.name])
        return body | {"model": self.planner.name}


def media_type(headers: Mapping[str, str]) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()
