"""Cua-S1 over HTTP, as clients of its reference workers expect it."""

from collections.abc import Mapping

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.api import Api, Schemas, media_type
from s1rt.runtime.families.cua import schemas
from s1rt.runtime.families.cua.planner import CuaPlanner
from s1rt.runtime.families.cua.samples import samples
from s1rt.runtime.families.schemas import Error
from s1rt.runtime.files.text import Json


class CuaApi(Api[CuaPlanner]):
    def __init__(self, planner: CuaPlanner, name: str | None) -> None:
        super().__init__(planner, name)
        self.max_body_bytes = planner.max_body_bytes

    @property
    def health(self) -> Json:
        return {"status": "ready", "model": self.name, "modality": self.planner.config.mode}

    @property
    def schemas(self) -> Schemas:
        request = schemas.ImageRequest if self.planner.config.vision else schemas.TextRequest
        [example] = samples("fast", self.planner).values()
        return Schemas(request, schemas.Response, Error, example | {"model": self.name})

    def check_headers(self, headers: Mapping[str, str]) -> None:
        if self.planner.config.vision:
            if "content-length" not in headers:
                raise RequestError(411, "Send the body with a Content-Length.")
            if media_type(headers) != "application/json":
                raise RequestError(415, "Send the body with Content-Type: application/json.")

    def parse(self, raw: bytes) -> Json:
        return self.planner.parse_body(raw)
