"""The model that a batch runs on, in a form that can be sent to another machine."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.bundle.bundle import MODEL, Bundle
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.loading import load
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Planner

ANSWER_SETTINGS = ("VELA2_NOUL_CALIBRATION",)
"""The environment variables that change a model's answers."""


@dataclass(frozen=True)
class ModelChoice:
    bundle: Path
    backend: BackendChoice = "auto"
    options: dict[str, str] = field(default_factory=dict)
    """The family's own."""

    def load(self, max_queue: int) -> Model[Planner]:
        return load(self.bundle, self.backend, max_queue=max_queue, **self.options)

    def digest(self) -> str:
        """The same on every backend, and for a bundle that was moved, slimmed or given engines."""
        opened = Bundle.open(self.bundle)
        files = {name: opened.manifest.files[name] for name in opened.files_under(MODEL)}
        settings = [os.environ.get(name, "") for name in ANSWER_SETTINGS]
        return digest_of(opened.manifest.source.digest, files, self.options, settings)
