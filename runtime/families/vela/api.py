"""Vela over HTTP, as clients of its published server expect it."""

import os

from s1rt.runtime.families.api import ALIAS, Schemas
from s1rt.runtime.families.fastapi_dialect import Error, FastApiDialect
from s1rt.runtime.families.schemas import example
from s1rt.runtime.families.vela import schemas
from s1rt.runtime.families.vela.planner import VelaPlanner
from s1rt.runtime.plan import Plan


class VelaApi(FastApiDialect[VelaPlanner]):
    port = 8001

    def __init__(self, planner: VelaPlanner, name: str | None) -> None:
        super().__init__(planner, (os.environ.get("VELA2_MODEL_NAME") or None) if name is None else name)
        self.api_key = os.environ.get("VELA2_API_KEY")

    @property
    def schemas(self) -> Schemas:
        return Schemas(schemas.Request, schemas.Response, Error, example(self.name))

    def plan(self, raw: bytes) -> Plan:
        """Plan a request that names the served model."""
        body = self.parse(raw)
        if body.get("model") in (None, ALIAS):
            body["model"] = self.name
        return self.planner.plan(body, self.name, self.max_tokens)
