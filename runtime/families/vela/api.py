"""Vela over HTTP, as clients of its published server expect it."""

import json
import os

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.api import ALIAS, Api, Schemas
from s1rt.runtime.families.schemas import example
from s1rt.runtime.families.vela import schemas
from s1rt.runtime.families.vela.planner import VelaPlanner
from s1rt.runtime.families.vela.refusals import invalid, too_long
from s1rt.runtime.families.vela.system_one_request import BODY_KEYS
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Plan
from s1rt.runtime.requests.json_checks import MAX_DEPTH


class VelaApi(Api[VelaPlanner]):
    port = 8001

    def __init__(self, planner: VelaPlanner, name: str | None) -> None:
        super().__init__(planner, (os.environ.get("VELA2_MODEL_NAME") or None) if name is None else name)
        self.api_key = os.environ.get("VELA2_API_KEY") or None

    @property
    def schemas(self) -> Schemas:
        return Schemas(schemas.Request, schemas.Response, schemas.Error, example(self.name))

    def parse(self, raw: bytes) -> Json:
        """Read a body, and refuse a bad one in the words of FastAPI, as the published server does."""
        try:
            body = json.loads(raw) if raw else None
        except json.JSONDecodeError as error:
            raise invalid((error.pos,), "JSON decode error", "json_invalid") from error
        except ValueError as error:  # not Unicode, or an integer of thousands of digits
            raise invalid((), "JSON decode error", "json_invalid") from error
        except RecursionError as error:
            raise invalid((), f"objects and arrays may be nested at most {MAX_DEPTH} deep") from error
        if body is None:
            raise invalid((), "Field required", "missing")
        if not isinstance(body, dict):
            raise invalid((), "Input should be a valid dictionary", "dict_type")
        return {key: value for key, value in body.items() if key in BODY_KEYS}

    def plan(self, raw: bytes) -> Plan:
        """Plan a request that names the served model. Its response repeats that name."""
        body = self.parse(raw)
        if body.get("model") == ALIAS:
            body["model"] = self.name
        return self.planner.plan(body, self.name)

    def error_body(self, error: RequestError) -> Json:
        if error.status == 413 and isinstance(error.detail, str):
            error = too_long((), error.detail)
        return {"detail": error.detail}
