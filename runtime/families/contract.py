"""What a model family provides to the runtime."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from s1rt.runtime.api.types import Overflow
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.execution.scheduler import Scheduler
from s1rt.runtime.families.api import Api
from s1rt.runtime.files.text import Json
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Mode, Planner

P = TypeVar("P", bound=Planner)

_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


@dataclass(frozen=True)
class Options:
    """What `s1rt.load` takes for every family."""

    overflow: Overflow = "error"
    """For questions that do not say."""

    @classmethod
    def types(cls) -> dict[str, Any]:
        return get_type_hints(cls, include_extras=True)

    def updated(self, name: str, value: object, variable: str | None = None) -> Self:
        """Check and set one option. A `value` from an environment `variable` is text, and is parsed."""
        kind = self.types()[name]
        try:
            return replace(self, **{name: msgspec.convert(value, kind, strict=variable is None)})
        except msgspec.ValidationError as error:
            remedy = f" Give one of {', '.join(get_args(kind))}." if get_origin(kind) is Literal else ""
            remedy = " Give true or false." if bool in (kind, *get_args(kind)) else remedy
            subject = variable or f"The option {name}"
            raise S1rtError(f"{subject} cannot be {value!r}: {error}.{remedy}") from error


@dataclass(frozen=True)
class FittedSettings:
    """New values for a model's calibration, under the names that its decisions give them."""

    temperatures: dict[str, float] = field(default_factory=dict)
    thresholds: dict[str, float] = field(default_factory=dict)
    """On probabilities at the new temperatures."""
    lengths: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For a threshold that depends on a text's tokens, the fewest and the most that it was fitted on."""


@dataclass(frozen=True)
class Family(Generic[P]):
    """A kind of model with its own prompt. It needs a name, a planner and samples; the rest has defaults."""

    name: str
    planner: type[P]
    samples: Callable[[Mode, P], dict[str, Json]]
    """The built-in requests, by name. The first is short, and becomes the known answer."""
    make_api: Callable[[P, str | None], Api[P]] = Api
    """A subclass, if the family's clients expect more than the plain System One API."""
    make_model: Callable[[P, Scheduler], Model[P]] = Model
    """A subclass, if the family has methods of its own."""
    options: type[Options] = Options
    """A subclass, if `s1rt.load` takes more than `overflow` for it."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The publisher's environment variables, and the options whose defaults they give. A batch resumes only
    if they are as they were."""
    frozen_options: Mapping[str, object] = field(default_factory=dict)
    """The planner's options for freezing and verifying, which must not depend on the environment."""
    write_settings: Callable[[Path, FittedSettings], None] | None = None
    """Edits a copy of a bundle's model folder so that it answers with these settings."""

    def open_planner(
        self,
        folder: Path,
        graphs: Collection[str],
        legacy: bool = False,
        /,
        environment: object = True,
        **given: object,
    ) -> P:
        """Check the options, and open a planner. `Planner.open` explains `legacy`.

        With `environment`, the publisher's variables give the options that are left out or None.
        """
        known = self.options.types()
        if unknown := given.keys() - known.keys():
            names = ", ".join(known)
            raise S1rtError(f"A {self.name} model has no option {min(unknown)!r}. Its options: {names}.")
        options = self.options(overflow="truncate" if legacy else "error")
        for name, value in given.items():
            options = options.updated(name, value)
        for variable, name in self.variables.items() if environment else ():
            if (
                name in known
                and given.get(name) is None
                and (text := os.getenv(variable, "").strip().lower())
            ):
                options = options.updated(name, _BOOLEANS.get(text, text), variable)
        return self.planner.open(folder, graphs, options, legacy)
