"""Describes the API in OpenAPI, from the types that check its requests."""

from importlib import metadata

import msgspec

from s1rt.runtime.api.types import Error, Request, Response
from s1rt.runtime.families.registry import family_of
from s1rt.runtime.files.text import Json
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
    """`x_digest` identifies the weights, calibration and precision. It is absent while the model loads."""

    name: str
    release_date: str
    description: str
    x_digest: str = ""


class Models(msgspec.Struct):
    models: list[ListedModel]


class Health(msgspec.Struct):
    status: str
    reason: str = ""


class Readiness(msgspec.Struct):
    ready: bool


def describe(service: Service) -> Json:
    apis = service.models.apis
    (models, health, readiness, request, response, error), components = msgspec.json.schema_components(
        [Models, Health, Readiness, Request, Response, Error],
        ref_template="#/components/schemas/{name}",
        schema_hook=lambda _: {"type": _ANY_TYPE},  # called for `object`
    )
    example = next(iter(family_of(apis[0].planner).samples("fast", apis[0].planner).values()))
    security: Json = {"security": [{"key": []}]} if service.keys.required else {}
    refusals = {str(status): _reply(meaning, error) for status, meaning in _REFUSALS.items()}
    answer = {
        "summary": "Answer questions about a state",
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {"schema": request, "example": example | {"model": apis[0].name}}
            },
        },
        "responses": {"200": _reply("The answers.", response), **refusals},
    }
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
            "/v1/systemone": {"post": answer | security},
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
