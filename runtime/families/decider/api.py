"""Decider over HTTP, as clients of its published server expect it."""

import os
from dataclasses import replace

from s1rt.runtime.errors import S1rtError
from s1rt.runtime.families.api import Schemas
from s1rt.runtime.families.decider import schemas
from s1rt.runtime.families.decider.planner import DeciderPlanner
from s1rt.runtime.families.fastapi_dialect import Error, FastApiDialect
from s1rt.runtime.families.schemas import example
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Plan


class DeciderApi(FastApiDialect[DeciderPlanner]):
    def __init__(self, planner: DeciderPlanner, name: str | None) -> None:
        super().__init__(planner, name)
        # With these the published server changes its prompt, which a bundle cannot.
        for variable, own in (("DECIDER_LAYOUT", planner.config.layout), ("DECIDER_SCHEMA_CACHE", "0")):
            if (value := os.environ.get(variable)) and value != own:
                raise S1rtError(f"{variable} is {value!r}, but this bundle serves only {own!r}. Unset it.")

    @property
    def health(self) -> Json:
        return {"status": "ok", "model": self.name, "layout": self.planner.config.layout}

    @property
    def schemas(self) -> Schemas:
        return Schemas(schemas.Request, schemas.Response, Error, example(self.name))

    def plan(self, raw: bytes) -> Plan:
        """Plan a request, whichever model it names. Its response gives the served name."""
        return replace(self.planner.plan(self.parse(raw)), model=self.name)
