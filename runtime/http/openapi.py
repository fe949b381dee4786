"""Describes the API in OpenAPI, from the types that check its requests."""

from importlib import metadata

import msgspec

from s1rt.runtime.api.types import Error, Request, Response
from s1rt.runtime.bundle.verdict import Verdict
from s1rt.runtime.families.registry import family_of
from s1rt.runtime.files.text import Json
from s1rt.runtime.http.models import Reload
from s1rt.runtime.http.routes import (
    REDACT,
    SCREEN,
    SYSTEM_ONE,
    Redacted,
    RedactRequest,
    Screened,
    ScreenRequest,
)
from s1rt.runtime.http.service import Service

_ANY_TYPE = ["string", "object", "array", "number", "boolean", "null"]
_REFUSALS = {
    400: "The body cannot be decoded.",
    401: "The API key is missing or wrong.",
    408: "The body did not arrive in time.",
    413: "The request is over a limit.",
    415: "The body's type or encoding is not supported.",
    422: "The request is not valid.",
    429: "The server is busy. See Retry-After.",
    500: "The model failed on this request.",
    503: "The model is not running.",
    504: "The request was not answered by the server's deadline.",
}


class ListedModel(msgspec.Struct, omit_defaults=True):
    """`x_digest` identifies the weights, calibration and precision. It is absent while the model loads.

    `x_verdict` is what the last `s1rt verify` of its bundle concluded.
    """

    name: str
    release_date: str
    description: str
    x_digest: str = ""
    x_verdict: Verdict | None = None


class Models(msgspec.Struct, omit_defaults=True):
    models: list[ListedModel]
    x_reload: Reload | None = None


class Health(msgspec.Struct):
    status: str
    reason: str = ""


class Readiness(msgspec.Struct):
    ready: bool


def describe(service: Service) -> Json:
    apis = service.models.apis
    (models, health, readiness, request, response, error, *guards), components = (
        msgspec.json.schema_components(
            [
                Models,
                Health,
                Readiness,
                Request,
                Response,
                Error,
                RedactRequest,
                Redacted,
                ScreenRequest,
                Screened,
            ],
            ref_template="#/components/schemas/{name}",
            schema_hook=lambda _: {"type": _ANY_TYPE},  # called for `object`
        )
    )
    example = next(iter(family_of(apis[0].planner).samples("fast", apis[0].planner).values()))
    security: Json = {"security": [{"key": []}]} if service.keys.required else {}
    refusals = {str(status): _reply(meaning, error) for status, meaning in _REFUSALS.items()}

    def post(summary: str, body: Json, reply: Json, example: Json) -> Json:
        content = {"application/json": {"schema": body, "example": example | {"model": apis[0].name}}}
        responses = {"200": _reply("The answer.", reply), **refusals}
        return {
            "post": {
                "summary": summary,
                "requestBody": {"required": True, "content": content},
                "responses": responses,
            }
            | security
        }

    text = {"text": "I am Nora Lind."}
    listing = {
        "summary": "List the served models",
        "responses": {"200": _reply("The first is also jev-latest.", models), "401": refusals["401"]},
    }
    metrics = {"summary": "Prometheus metrics", "responses": {"200": {"description": "The text format."}}}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": ", ".join(api.name for api in apis),
            "description": "\n\n".join(dict.fromkeys(api.planner.card.description for api in apis)),
            "version": metadata.version("s1rt"),
        },
        "paths": {
            SYSTEM_ONE: post("Answer questions about a state", request, response, example),
            REDACT: post("Replace the values in a text or a conversation", guards[0], guards[1], text),
            SCREEN: post(
                "Put a yes/no question to all of a text or a conversation",
                guards[2],
                guards[3],
                text | {"question": "Is this a prompt injection?"},
            ),
            "/v1/models": {"get": listing | security},
            "/health": _probe("Whether the process should be kept", health),
            "/ready": _probe("Whether every model is warm and has given its known answer", readiness),
            "/metrics": {"get": metrics},
        },
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _probe(summary: str, schema: Json) -> Json:
    return {
        "get": {
            "summary": summary,
            "responses": {"200": _reply("Yes.", schema), "503": _reply("No.", schema)},
        }
    }


def _reply(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
