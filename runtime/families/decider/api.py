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

_OPTION_VARIABLES = {"DECIDER_TEMPERATURE": "temperature", "DECIDER_MAX_STATE_TOKENS": "max_state_tokens"}


class DeciderApi(FastApiDialect[DeciderPlanner]):
    def __init__(self, planner: DeciderPlanner, name: str | None) -> None:
        super().__init__(_as_the_environment_says(planner), name)

    @property
    def health(self) -> Json:
        return {"status": "ok", "model": self.name, "layout": self.planner.config.layout}

    @property
    def schemas(self) -> Schemas:
        return Schemas(schemas.Request, schemas.Response, Error, example(self.name))

    def plan(self, raw: bytes) -> Plan:
        """Plan a request, whichever model it names. Its response gives the served name."""
        return replace(self.planner.plan(self.parse(raw)), model=self.name)


def _as_the_environment_says(planner: DeciderPlanner) -> DeciderPlanner:
    """Obey or refuse each variable that changes the answers of the published server."""
    for variable, implemented in (("DECIDER_LAYOUT", planner.config.layout), ("DECIDER_SCHEMA_CACHE", "0")):
        if (value := os.environ.get(variable)) and value != implemented:
            raise S1rtError(
                f"{variable} is {value!r}, but this bundle serves only {implemented!r}. Unset it."
            )
    for variable, option in _OPTION_VARIABLES.items():
        try:
            planner = planner.with_options(**{option: os.environ.get(variable) or None})
        except S1rtError as error:
            raise S1rtError(f"Cannot use {variable}. {error}") from error
    return planner
