"""What each POST route does with a body, as steps that yield the trees to run."""

from collections.abc import Callable, Sequence
from inspect import unwrap
from typing import Annotated, NotRequired, TypedDict, TypeVar

import msgspec
from msgspec import Meta

from s1rt.runtime.api.refusals import invalid, require_json
from s1rt.runtime.api.request import DEFAULT_WINDOW
from s1rt.runtime.api.results import Redaction, Screening
from s1rt.runtime.api.types import SMALLEST_WINDOW, Probability
from s1rt.runtime.execution.steps import Steps
from s1rt.runtime.families.api import ALIAS
from s1rt.runtime.files.text import Json
from s1rt.runtime.http.access_log import RequestRecord
from s1rt.runtime.http.models import Served
from s1rt.runtime.model import Model

SYSTEM_ONE, REDACT, SCREEN = "/v1/systemone", "/v1/redact", "/v1/screen"
OUTCOMES = {REDACT: ("clean", "redacted"), SCREEN: ("clean", "flagged")}


class _GuardRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    text: str | None = None
    messages: Annotated[list[Json] | None, Meta(description="A conversation, in place of the text.")] = None
    model: str | None = None


class RedactRequest(_GuardRequest):
    """The text or the messages to redact, with the arguments of `redact`."""

    labels: list[str] | dict[str, str | None] | None = None
    threshold: Probability | None = None
    placeholder: Annotated[str, Meta(max_length=64)] = "[{label}]"
    numbered: bool = False


class ScreenRequest(_GuardRequest):
    """The text or the messages to screen, with the arguments of `screen`."""

    question: str
    criteria: dict[str, str] | None = None
    window: Annotated[int, Meta(ge=SMALLEST_WINDOW)] = DEFAULT_WINDOW


class _Place(TypedDict):
    start: int
    end: int
    message: NotRequired[int]
    path: NotRequired[list[str | int]]


class RedactedSpan(_Place):
    label: str
    probability: Probability


class Redacted(TypedDict):
    """It has the key that the request had. With `numbered`, `values` holds each placeholder's value."""

    text: NotRequired[str]
    messages: NotRequired[list[Json]]
    spans: list[RedactedSpan]
    values: NotRequired[dict[str, str]]


class Screened(_Place):
    """The highest probability of yes, and the window that gave it."""

    probability: Probability


def _system_one(served: Served, body: Json, record: RequestRecord) -> Steps[Json]:
    plan = served.api.plan(body)
    del body  # which a request that waits need not hold
    response = plan.respond((yield plan.trees))
    record.truncated = plan.truncated
    return response


def _redact(served: Served, body: Json, record: RequestRecord) -> Steps[Json]:
    request, given = _read(served, body, RedactRequest)
    options = request.threshold, request.labels, request.placeholder, request.numbered
    result: Redaction = yield from unwrap(Model.redact)(served.model, given, *options)
    record.outcome = OUTCOMES[REDACT][bool(result.spans)]
    spans = [{key: value for key, value in span.items() if key != "text"} for span in result.spans]
    response: Json = {"text": result.text} if isinstance(given, str) else {"messages": result.messages}
    return response | {"spans": spans} | ({"values": result.values} if request.numbered else {})


def _screen(served: Served, body: Json, record: RequestRecord) -> Steps[Json]:
    request, given = _read(served, body, ScreenRequest)
    options = request.question, request.criteria, request.window
    result: Screening = yield from unwrap(Model.screen)(served.model, given, *options)
    record.outcome = OUTCOMES[SCREEN][result > 0.5]
    response: Json = {"probability": result.probability, "start": result.start, "end": result.end}
    return response | ({"message": result.message, "path": result.path} if result.path else {})


ROUTES: dict[str, Callable[[Served, Json, RequestRecord], Steps[Json]]] = {
    SYSTEM_ONE: _system_one,
    REDACT: _redact,
    SCREEN: _screen,
}

R = TypeVar("R", bound=_GuardRequest)


def _read(served: Served, body: Json, kind: type[R]) -> tuple[R, str | Sequence[Json]]:
    require_json(body)
    try:
        request = msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        raise invalid((), str(error)) from error
    if request.model not in (None, ALIAS, served.name):
        raise served.api.unknown_model([served.name])
    given = [each for each in (request.text, request.messages) if each is not None]
    if len(given) != 1:
        raise invalid((), "give either text or messages")
    return request, given[0]
