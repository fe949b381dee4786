"""Cua-S1 over HTTP, as clients of its reference workers expect it."""

from collections.abc import Mapping

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.api import ALIAS, Schemas, media_type
from s1rt.runtime.families.cua import schemas
from s1rt.runtime.families.cua.planner import CuaPlanner
from s1rt.runtime.families.cua.samples import samples
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Plan


class CuaApi:
    port = 8000
    api_key = None

    def __init__(self, planner: CuaPlanner, name: str | None) -> None:
        self._planner = planner
        self.name = planner.name if name is None else name
        self.max_body_bytes = planner.max_body_bytes
        self.health: Json = {"status": "ready", "model": self.name, "modality": planner.config.mode}

    @property
    def schemas(self) -> Schemas:
        request = schemas.ImageRequest if self._planner.config.vision else schemas.TextRequest
        [example] = samples("fast", self._planner).values()
        return Schemas(request, schemas.Response, schemas.Error, example | {"model": self.name})

    def check_headers(self, headers: Mapping[str, str]) -> None:
        if self._planner.config.vision:
            if "content-length" not in headers:
                raise RequestError(411, "Send the body with a Content-Length.")
            if media_type(headers) != "application/json":
                raise RequestError(415, "Send the body with Content-Type: application/json.")

    def plan(self, raw: bytes) -> Plan:
        body = self._planner.parse_body(raw)
        if body.get("model") in (ALIAS, self.name):
            body["model"] = self._planner.name
        return self._planner.plan(body)

    def error_body(self, error: RequestError) -> Json:
        return {"detail": str(error)}
