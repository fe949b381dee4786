"""The model families. This is the one place that names them; each part is imported when it is needed."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, cast

from s1rt.runtime.documents import Json
from s1rt.runtime.errors import BundleError, S1rtError
from s1rt.runtime.http.api import Api
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Planner
from s1rt.runtime.scheduler import Scheduler

Mode = Literal["fast", "standard", "audit"]
"""How much is frozen and verified."""


@dataclass(frozen=True)
class ForeignFormat:
    """Another project's format for frozen tensors."""

    option: str
    """Its name after `freeze --format`."""
    reader: str
    writer: str


@dataclass(frozen=True)
class Family:
    """Strings with a colon name an object by module and attribute."""

    name: str
    planner: str
    sampler: str
    api: str
    model: str = "s1rt.runtime.model:Model"
    """A subclass, if the family has methods of its own."""
    options: tuple[str, ...] = ()
    """What `s1rt.load` passes on to the planner."""
    frozen_options: Mapping[str, object] = field(default_factory=dict)
    """The planner's options for freezing and verifying, where it would otherwise ask the environment."""
    foreign_formats: Mapping[str, ForeignFormat] = field(default_factory=dict)
    """By the format that their manifests declare."""

    def open_planner(self, folder: Path, graphs: list[str], **options: object) -> Planner:
        if unknown := options.keys() - set(self.options):
            known = ", ".join(self.options) or "none"
            raise S1rtError(f"A {self.name} model has no option {min(unknown)!r}. Its options: {known}.")
        return cast(Planner, pkgutil.resolve_name(self.planner).open(folder, graphs, **options))

    def make_model(self, planner: Planner, scheduler: Scheduler) -> Model[Planner]:
        return cast(Model[Planner], pkgutil.resolve_name(self.model)(planner, scheduler))

    def make_api(self, planner: Planner, served_name: str | None) -> Api:
        return cast(Api, pkgutil.resolve_name(self.api)(planner, served_name))

    def samples(self, mode: Mode, planner: Planner) -> dict[str, Json]:
        """The built-in requests, by name. The first is short, and becomes the known answer."""
        sampler: Callable[[Mode, Planner], dict[str, Json]] = pkgutil.resolve_name(self.sampler)
        return sampler(mode, planner)


FAMILIES = (
    Family(
        name="vela",
        planner="s1rt.runtime.vela.planner:VelaPlanner",
        model="s1rt.runtime.vela.model:VelaModel",
        sampler="s1rt.runtime.vela.samples:samples",
        api="s1rt.runtime.vela.api:VelaApi",
        options=("noul_calibration", "overflow"),
        frozen_options={"noul_calibration": False},
    ),
    Family(
        name="cua-s1",
        planner="s1rt.runtime.cua.planner:CuaPlanner",
        sampler="s1rt.runtime.cua.samples:samples",
        api="s1rt.runtime.cua.api:CuaApi",
        foreign_formats={
            "cua-s1-multimodal-reference-v1": ForeignFormat(
                option="boundary",
                reader="s1rt.runtime.cua.boundary.cases:read_cases",
                writer="s1rt.export.cua.boundary:freeze_boundary",
            )
        },
    ),
)


def family_named(name: str) -> Family:
    for family in FAMILIES:
        if family.name == name:
            return family
    raise BundleError(f"This s1rt does not know the model family {name!r}. Upgrade s1rt.")
