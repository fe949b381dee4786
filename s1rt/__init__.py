"""Runs System One decision models from compiled bundles, without PyTorch.

with s1rt.load("bundle") as model:
    response = model.system_one_request(body)
"""

import pkgutil
from typing import TYPE_CHECKING

from s1rt.runtime.errors import (
    BackendError,
    BuildError,
    BundleError,
    CheckpointError,
    DeviceLostError,
    RequestError,
    S1rtError,
)
from s1rt.runtime.errors import require as _require

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import ParamSpec

    from s1rt.compiler import compile
    from s1rt.runtime import loading
    from s1rt.runtime.api.results import Redaction, Screening
    from s1rt.runtime.api.types import Answer, Question, Request, Response, Span, as_text
    from s1rt.runtime.families.classifier.model import ClassifierModel
    from s1rt.runtime.families.decider.model import DeciderModel
    from s1rt.runtime.families.vela.model import VelaModel
    from s1rt.runtime.http.app import create_app
    from s1rt.runtime.model import Model

    _Arguments = ParamSpec("_Arguments")

    class _AnyModel(DeciderModel, VelaModel):
        """Only the bundle knows its family, so type checkers are told of every family's methods."""

    def _with_all_methods(load: Callable[_Arguments, object]) -> Callable[_Arguments, _AnyModel]: ...

    load = _with_all_methods(loading.load)

__all__ = [
    "Answer",
    "BackendError",
    "BuildError",
    "BundleError",
    "CheckpointError",
    "ClassifierModel",
    "DeciderModel",
    "DeviceLostError",
    "Model",
    "Question",
    "Redaction",
    "Request",
    "RequestError",
    "Response",
    "S1rtError",
    "Screening",
    "Span",
    "VelaModel",
    "as_text",
    "compile",
    "create_app",
    "load",
]

_LAZY = {
    **dict.fromkeys(("Answer", "Question", "Request", "Response", "Span"), "s1rt.runtime.api.types"),
    **dict.fromkeys(("Redaction", "Screening"), "s1rt.runtime.api.results"),
    "as_text": "s1rt.runtime.api.types",
    "Model": "s1rt.runtime.model",
    "ClassifierModel": "s1rt.runtime.families.classifier.model",
    "DeciderModel": "s1rt.runtime.families.decider.model",
    "VelaModel": "s1rt.runtime.families.vela.model",
    "compile": "s1rt.compiler",
    "create_app": "s1rt.runtime.http.app",
    "load": "s1rt.runtime.loading",
}
_EXTRAS = {"compile": "export,verify", "create_app": "serve"}

if not TYPE_CHECKING:  # type checkers would take it to allow any name

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 's1rt' has no attribute {name!r}")
        if name in _EXTRAS:
            _require(_LAZY[name], _EXTRAS[name])
        return pkgutil.resolve_name(f"{_LAZY[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
