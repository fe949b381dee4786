"""Cua-S1 over HTTP, as clients of its reference workers expect it."""

import codecs
from collections.abc import Mapping

from s1rt.runtime.api.refusals import require_json
from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.api import Api, media_type
from s1rt.runtime.families.cua.config import PUBLISHED_NAME
from s1rt.runtime.families.cua.planner import CuaPlanner
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Plan


class CuaApi(Api[CuaPlanner]):
    def __init__(self, planner: CuaPlanner, name: str | None) -> None:
        super().__init__(planner, name)
        self.max_body_bytes = planner.config.max_body_bytes

    @property
    def health(self) -> Json:
        return {"status": "ready", "model": self.name, "modality": self.planner.config.mode}

    def check_headers(self, headers: Mapping[str, str]) -> None:
        if self.planner.config.vision:
            if "content-length" not in headers:
                raise RequestError(411, "Send the body with a Content-Length.")
            if media_type(headers) != "application/json":
                raise RequestError(415, "Send the body with Content-Type: application/json.")

    def parse(self, raw: bytes, parsed: Json | None = None) -> Json:
        if raw.startswith(codecs.BOM_UTF8):
            raise RequestError(400, "The body starts with a byte order mark. Leave it out.")
        try:
            require_json(body := super().parse(raw, parsed))
        except RequestError as error:
            raise RequestError(400, str(error)) from error
        return body

    def plan(self, body: Json) -> Plan:
        """Plan a request, which may also give the model's own name. Its response gives the version."""
        own = body.get("model") in (PUBLISHED_NAME, self.planner.name)
        return self.planner.plan(body if own else self._addressed(body))

    def error_body(self, error: RequestError) -> Json:
        return {"detail": str(error)}
