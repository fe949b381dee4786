"""The model that a batch runs on, in a form that can be sent to another machine."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.bundle.bundle import MODEL, Bundle
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.loading import open_planner, start_model
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Planner


@dataclass(frozen=True)
class ModelIdentity:
    """The model that a choice turned out to load."""

    digest: str
    precision: Precision

    @classmethod
    def of(cls, model: Model[Planner]) -> "ModelIdentity":
        return cls(model.digest, model.precision)


@dataclass(frozen=True)
class ModelChoice:
    bundle: str | Path
    """A folder or a reference."""
    backend: BackendChoice = "auto"
    options: dict[str, object] = field(default_factory=dict)
    """Options of the model's family, as for `s1rt.load`."""
    device: int = 0
    precision: Precision | None = None
    threads: int | None = None
    legacy: bool = False
    """For a run that began under the publisher's rules; see `Planner.open`."""

    def load(self, max_queue: int) -> Model[Planner]:
        bundle = Bundle.open(self.bundle)
        planner = open_planner(bundle, self.legacy, **self.options)
        return start_model(
            bundle, planner, self.backend, max_queue, self.device, self.precision, self.threads
        )

    def resuming(self, digest: str, legacy: bool) -> "ModelChoice":
        """Take the rules that a run began with. It may have spelt out their `overflow`, or left it out."""
        default = {"overflow": "truncate" if legacy else "error"}
        bare = {name: value for name, value in self.options.items() if (name, value) not in default.items()}
        choices = [replace(self, options=options, legacy=legacy) for options in (bare, default | bare)]
        return next((choice for choice in choices if choice.digest() == digest), self)

    def answer_variables(self) -> tuple[str, ...]:
        """Name the environment variables that change this model's answers."""
        return tuple(family_named(Bundle.open(self.bundle).manifest.family).variables)

    def digest(self) -> str:
        """Hash the bundle and the settings, without loading. Moving, slimming or building changes nothing."""
        opened = Bundle.open(self.bundle)
        files = {name: opened.manifest.files[name] for name in opened.files_under(MODEL)}
        settings = [os.environ.get(name, "") for name in self.answer_variables()]
        return digest_of(opened.manifest.source.digest, files, self.options, settings)
