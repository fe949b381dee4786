"""What a model family provides to the runtime."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin

import msgspec

from s1rt.runtime.errors import S1rtError
from s1rt.runtime.execution.scheduler import Scheduler
from s1rt.runtime.families.api import Api
from s1rt.runtime.files.text import Json
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Planner
from s1rt.runtime.requests.samples import Mode

P = TypeVar("P", bound=Planner)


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
    options: Mapping[str, Any] = field(default_factory=dict)
    """The options that `s1rt.load` passes on to the planner, each with the type of its value."""
    answer_variables: tuple[str, ...] = ()
    """The environment variables that change answers. A batch resumes only if they are as they were."""
    frozen_options: Mapping[str, object] = field(default_factory=dict)
    """The planner's options for freezing and verifying, where it would otherwise ask the environment."""
    write_settings: Callable[[Path, FittedSettings], None] | None = None
    """Edits a copy of a bundle's model folder so that it answers with these settings."""

    def open_planner(self, folder: Path, graphs: list[str], legacy: bool = False, /, **options: object) -> P:
        """Check the options, and open a planner. `Planner.open` explains `legacy`."""
        if unknown := options.keys() - self.options.keys():
            known = ", ".join(self.options) or "none"
            raise S1rtError(f"A {self.name} model has no option {min(unknown)!r}. Its options: {known}.")
        checked = {name: self._checked(name, value) for name, value in options.items()}
        return self.planner.open(folder, graphs, legacy, **checked)

    def _checked(self, name: str, value: object) -> object:
        try:
            return msgspec.convert(value, self.options[name])
        except msgspec.ValidationError as error:
            kind = self.options[name]
            remedy = f" Give one of {', '.join(get_args(kind))}." if get_origin(kind) is Literal else ""
            raise S1rtError(f"The option {name} cannot be {value!r}: {error}.{remedy}") from error
