"""Loads a server's bundles, at its start and again while it serves."""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from s1rt.runtime.backends.host import available_bytes, release_freed_memory
from s1rt.runtime.backends.names import BackendChoice
from s1rt.runtime.backends.selection import backend_class, precision_for
from s1rt.runtime.backends.tensorrt.sharing import working_bytes
from s1rt.runtime.backends.tensorrt.warm_up import CONTEXT_HOST_BYTES, context_count
from s1rt.runtime.bundle.bundle import MODEL, Bundle
from s1rt.runtime.bundle.reference import Reference
from s1rt.runtime.errors import S1rtError
from s1rt.runtime.execution.scheduler import MAX_QUEUE
from s1rt.runtime.families.api import Api
from s1rt.runtime.families.registry import family_named
from s1rt.runtime.http.models import ServedModels
from s1rt.runtime.loading import open_planner, start_model
from s1rt.runtime.model import Model
from s1rt.runtime.plan import Planner

_TOKENIZER_GROWTH = 10
"""An allowance, not a measurement: the memory of a family's own files, over their size."""
_log = logging.getLogger("s1rt")


@dataclass(frozen=True)
class Opened:
    bundle: Bundle
    planner: Planner


@dataclass(frozen=True)
class Deployment:
    """The bundles to serve, and how to run them."""

    paths: Sequence[str | Path]
    """Looked up at each load: a link may be switched, a folder replaced, or a file's reference changed."""
    names: Sequence[str] = ()
    """One for each bundle, or none."""
    backend: BackendChoice = "auto"
    device: int = 0
    precision: str | None = None
    threads: int | None = None
    max_queue: int = MAX_QUEUE
    options: Mapping[str, object] = field(default_factory=dict)
    """Each goes to the families that have it."""

    def __post_init__(self) -> None:
        if self.names and len(self.names) != len(self.paths):
            raise S1rtError(
                f"There are {len(self.names)} names for {len(self.paths)} bundles. "
                "Give --name once for each bundle, in their order."
            )

    def open(self) -> list[Opened]:
        """Read the manifests and open the planners. This is the quick part of a load."""
        return self._with_planners(self._bundles())

    def apis(self, opened: Sequence[Opened]) -> list[Api[Planner]]:
        return [
            family_named(each.bundle.manifest.family).make_api(
                each.planner, self.names[n] if self.names else None
            )
            for n, each in enumerate(opened)
        ]

    def start(self, opened: Sequence[Opened], like: Sequence[Model[Planner]] = ()) -> list[Model[Planner]]:
        """Start all the models and check their known answers, or leave none running.

        Each gets the backend of its counterpart in `like`, as `auto` might now fall back to a slower one.
        """
        models: dict[int, Model[Planner]] = {}
        with contextlib.ExitStack() as started:
            for n in sorted(range(len(opened)), key=lambda n: -_working_bytes(opened[n].bundle)):
                backend = cast(BackendChoice, like[n].backend) if like else self.backend
                bundle, planner = opened[n].bundle, opened[n].planner
                models[n] = started.enter_context(
                    start_model(
                        bundle, planner, backend, self.max_queue, self.device, self.precision, self.threads
                    )
                )
            started.pop_all()
        return [models[n] for n in range(len(opened))]

    def reload(self, served_models: ServedModels) -> None:
        """Load every bundle again and swap the models. If any fails, the old ones all keep serving."""
        served_models.note_reload("running")
        try:
            models = self._load_beside([each.model for each in served_models.served])
        except Exception as error:
            expected = isinstance(error, S1rtError | OSError)
            served_models.note_reload("failed", str(error) if expected else "The server's log says why.")
            _log.error("The reload failed, and the old models keep serving: %s", error, exc_info=not expected)
        else:
            served_models.replace(models)
            served_models.note_reload("done")
            _log.info("Reloaded.")
        release_freed_memory()

    def _load_beside(self, old: Sequence[Model[Planner]]) -> list[Model[Planner]]:
        bundles = self._bundles()
        _log.info("Reloading %s.", ", ".join(str(bundle.folder) for bundle in bundles))
        for bundle, model in zip(bundles, old, strict=True):
            if (family := bundle.manifest.family) != model.family:
                raise S1rtError(
                    f"{bundle.folder} holds a {family} model in place of a {model.family} one, and would "
                    "refuse that one's requests. Restart the server to change the family."
                )
        _require_host_memory(bundles, old, self.precision)
        return self.start(self._with_planners(bundles), old)

    def _bundles(self) -> list[Bundle]:
        # Links are followed once, so that a model keeps to its own files when one is switched.
        return [Bundle.open(path if Reference.parse(path) else os.path.realpath(path)) for path in self.paths]

    def _with_planners(self, bundles: Sequence[Bundle]) -> list[Opened]:
        known = [family_named(bundle.manifest.family).options.types() for bundle in bundles]
        unknown = self.options.keys() - {name for own in known for name in own}  # for a planner to refuse
        return [
            Opened(
                bundle,
                open_planner(bundle, **{k: v for k, v in self.options.items() if k in {*own, *unknown}}),
            )
            for bundle, own in zip(bundles, known, strict=True)
        ]


def _working_bytes(bundle: Bundle) -> int:
    return working_bytes(build) if (build := bundle.manifest.build) else 0


def _require_host_memory(
    bundles: Sequence[Bundle], old: Sequence[Model[Planner]], precision: str | None
) -> None:
    """Estimate what stays in memory, and add the largest file, which is there once more while it loads."""
    kept = largest = 0
    for bundle, model in zip(bundles, old, strict=True):
        files, on_cpu = bundle.manifest.files, model.backend == "cpu"
        backend = backend_class(model.backend, precision_for(bundle, precision) if on_cpu else precision)
        sizes = [files[name].size for name in backend.files(bundle) if name in files]
        kept += sum(sizes) if on_cpu else 0
        if model.backend == "tensorrt" and (build := bundle.manifest.build):
            kept += CONTEXT_HOST_BYTES * context_count(bundle.manifest, build)
        kept += _TOKENIZER_GROWTH * sum(files[name].size for name in bundle.files_under(MODEL))
        largest = max([largest, *sizes])
    if (available := available_bytes()) is not None and available < kept + largest:
        raise S1rtError(
            f"A second copy needs about {(kept + largest) / 1e6:,.0f} MB of the host's memory, and "
            f"{available / 1e6:,.0f} MB are available. Give the server more, or restart it instead."
        )
