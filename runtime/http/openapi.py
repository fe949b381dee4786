"""Describes the API in OpenAPI, with the family's own schemas."""

from importlib import metadata

import msgspec

from s1rt.runtime.files.text import Json
from s1rt.runtime.http.service import Service
from s1rt.runtime.plan import ModelCard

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
}


class Models(msgspec.Struct):
    models: list[ModelCard]


class Health(msgspec.Struct):
    status: str


class Readiness(msgspec.Struct):
    ready: bool


def describe(service: Service) -> Json:
    schemas = service.api.schemas
    (request, response, error, models, health, readiness), components = msgspec.json.schema_components(
        [schemas.request, schemas.response, schemas.error, Models, Health, Readiness],
        ref_template="#/components/schemas/{name}",
        schema_hook=lambda _: {"type": _ANY_TYPE},  # called for `object`
    )
    security: Json = {"security": [{"key": []}]} if service.needs_key else {}
    refusals = {str(status): _reply(meaning, error) for status, meaning in _REFUSALS.items()}
    answer = {
        "summary": "Answer questions about a state",
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": request, "example": schemas.example}},
        },
        "responses": {"200": _reply("The answers.", response), **refusals},
    }
    listing = {
        "summary": "Name the served model",
        "responses": {"200": _reply("The one model.", models), "401": refusals["401"]},
    }
    metrics = {"summary": "Prometheus metrics", "responses": {"200": {"description": "The text format."}}}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": service.api.name,
            "description": service.card.description,
            "version": metadata.version("s1rt"),
        },
        "paths": {
            "/v1/systemone": {"post": answer | security},
            "/v1/models": {"get": listing | security},
            "/health": _probe("Whether the process should be kept", health),
            "/ready": _probe("Whether the model is loaded, warm and has given its known answer", readiness),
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
