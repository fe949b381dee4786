"""The model object for Cua-S1 bundles."""

from collections.abc import Mapping

from s1rt.runtime.cua.planner import CuaPlanner
from s1rt.runtime.documents import Json
from s1rt.runtime.model import Model


class CuaModel(Model[CuaPlanner]):
    def system_one(self, state: object, questions: Mapping[str, object], model: str | None = None) -> Json:
        """Answer questions about `state`: text or JSON, or `{"image": data_url}` in multimodal mode."""
        name = self.planner.name if model is None else model
        return self.system_one_request({"model": name, "state": state, "questions": questions})
